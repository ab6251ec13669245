"""For tests on the virtual clock, which would run on while a thread reads a file or prints."""

import trio


def run_threads_inline(monkeypatch):
    async def on_this_thread(function, *arguments, **_):
        await trio.lowlevel.checkpoint()
        return function(*arguments)

    monkeypatch.setattr(trio.to_thread, "run_sync", on_this_thread)
