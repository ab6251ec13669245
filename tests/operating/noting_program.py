"""``noting_program.py PORT FILE`` is a plain HTTP server that adds a byte to FILE for each POST."""

import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(204)
        self.end_headers()

    def do_POST(self):
        ledger.write(b".")
        time.sleep(0.02)  # The work, so that calls are in flight whenever something restarts.
        self.do_GET()

    def log_message(self, *_):
        pass


with open(sys.argv[2], "ab", buffering=0) as ledger:
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
