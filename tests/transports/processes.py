"""Starting replica_program.py."""

import sys

from tests.support.programs import ROOT, open_child


def open_replica_process(kind, server_url="-", replica_id="a", capacity=100, port=0):
    program = "tests.transports.replica_program"
    arguments = (kind, server_url, replica_id, capacity, port)
    return open_child(sys.executable, "-m", program, *arguments, cwd=ROOT)
