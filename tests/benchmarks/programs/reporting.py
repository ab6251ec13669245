"""A worker's end of the pipes to the benchmark."""

import json
import os
import sys

import trio


def arguments():
    return json.loads(sys.argv[1])


def report(**fields):
    print(json.dumps(fields), flush=True)


async def asked():
    """Wait for the benchmark's next question. False once it has gone, so that no worker stays."""
    await trio.lowlevel.wait_readable(0)
    return bool(os.read(0, 1))
