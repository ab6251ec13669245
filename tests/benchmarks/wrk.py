"""Load from wrk. Ray's interpreter runs this too, so it needs only the standard library."""

import json
import re
import subprocess
import tempfile

KEY = "sk-benchmark"
TEXT = "Say hello to everyone who is here."
SMALL = "/v1/completions", {"model": "m", "prompt": TEXT, "max_tokens": 1}


def chat(size=0):
    messages = [{"role": "user", "content": TEXT * (size // len(TEXT) or 1)}]
    return "/v1/chat/completions", {"model": "m", "messages": messages, "max_tokens": 1}


def post(url, wrk, seconds, request=SMALL, reconnects=False, varies=False):
    """How many requests 50 connections get through. Any error is an error of the benchmark."""
    path, body = request
    lines = ['wrk.method = "POST"', f"wrk.body = '{json.dumps(body)}'"]
    lines += ['wrk.headers["Content-Type"] = "application/json"']
    lines += ['wrk.headers["Connection"] = "close"'] * reconnects
    lines += [f'wrk.headers["Authorization"] = "Bearer {KEY}"']
    if varies:  # No two heads are alike.
        lines += ['count = 0; function request() count = count + 1; wrk.headers["X-Count"] = count']
        lines += ["return wrk.format() end"]
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        print(*lines, sep="\n", file=script, flush=True)
        command = [wrk, "-t1", "-c50", f"-d{seconds}s", "--timeout=30s", "-s", script.name]
        run = subprocess.run([*command, url + path], check=True, capture_output=True, text=True)
    if "Non-2xx" in run.stdout or "Socket errors" in run.stdout:
        raise RuntimeError(run.stdout)
    return int(re.search(r"(\d+) requests in", run.stdout)[1])


def small_posts(port, wrk, seconds):
    """Requests a second, after a second's warm-up."""
    counts = [post(f"http://127.0.0.1:{port}", wrk, each) for each in (1, seconds) if each]
    return counts[-1] / (seconds or 1)
