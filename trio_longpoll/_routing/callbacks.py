"""The check of every function that a user gives a router."""

import inspect


def check_callback(callback: object, argument: str) -> None:
    if not callable(callback):
        raise TypeError(f"{argument} must be a function, not {callback!r}")
    if any(map(inspect.iscoroutinefunction, (callback, type(callback).__call__))):
        raise not_synchronous(argument, callback)


def not_synchronous(argument: str, callback: object) -> TypeError:
    return TypeError(
        f"{argument} must be synchronous, but {callback!r} is async; "
        "have a plain function call nursery.start_soon"
    )
