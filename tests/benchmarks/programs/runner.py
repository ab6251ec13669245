"""Runs the async functions that the benchmark names, each in a ``trio.run`` of its own."""

import gc
import importlib
import json
import sys
from functools import partial

import trio

from .reporting import report

if __name__ == "__main__":
    report()
    for line in sys.stdin:
        module, name, arguments = json.loads(line)
        function = getattr(importlib.import_module(module), name)
        result = trio.run(partial(function, **arguments))
        gc.collect()  # Before the answer, so that it cannot fall in another subject's turn.
        print(json.dumps(result), flush=True)
