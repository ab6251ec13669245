"""The ``trio-longpoll`` command."""

from .program import main

__all__ = ["main"]
