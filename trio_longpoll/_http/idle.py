"""Closing the connections that have waited too long for a request."""

from collections import OrderedDict
from typing import NoReturn

import trio

from .links import Link


class IdleLinks:
    """One timer for them all: a cancel scope for each wait adds a tenth to a small request."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deadlines: OrderedDict[Link, float] = OrderedDict()
        self._some = trio.Event()

    def add(self, link: Link) -> None:
        self._deadlines[link] = trio.current_time() + self._timeout
        self._some.set()

    def discard(self, link: Link) -> None:
        self._deadlines.pop(link, None)

    def close_all(self) -> None:
        while self._deadlines:
            self._deadlines.popitem()[0].close()

    async def close_expired(self) -> NoReturn:
        while True:
            if not self._deadlines:
                self._some = trio.Event()
                await self._some.wait()
            elif (soonest := next(iter(self._deadlines.values()))) > trio.current_time():
                await trio.sleep_until(soonest)
            else:
                self._deadlines.popitem(last=False)[0].close()
