"""Measuring what a block of code leaves allocated."""

import gc
import tracemalloc
from contextlib import contextmanager

import trio

from trio_longpoll._routing.replicas.attempt import Attempt


@contextmanager
def allocations():
    """Give a function that returns the bytes allocated since the block began, and still live."""

    def grown():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    gc.collect()
    tracemalloc.start()
    try:
        yield grown
    finally:
        tracemalloc.stop()


def living_tasks():
    return trio.lowlevel.current_statistics().tasks_living


def living_objects():
    """How many instances of the package's own classes there are.

    Attempts are left out, since a router keeps its last few hundred.
    """
    gc.collect()
    modules = (
        type(each).__dict__.get("__module__")
        for each in gc.get_objects()
        if type(each) is not Attempt
    )
    return sum(isinstance(name, str) and name.startswith("trio_longpoll") for name in modules)
