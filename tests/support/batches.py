"""Reading batches in tests."""

import trio


def values(batch):
    return {key: update.value for key, update in batch.changed.items()}


def apply(state, batch):
    """Bring a dict of values up to date, as a program would."""
    for key in [*batch.removed, *(k for k in state if k.startswith(batch.complete))]:
        state.pop(key, None)
    state.update(values(batch))
    return state


def is_idle(listener):
    try:
        listener.receive_nowait()
    except trio.WouldBlock:
        return True
    return False


async def until(condition):
    """Wait for what gives no signal of its own, such as a count on the other side of a socket."""
    with trio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)
