"""A copy of the state serves the cursors that callers bring from other servers."""

from trio_longpoll._core.listening.hub import Hub
from trio_longpoll._core.listening.mirror import mirror
from trio_longpoll._core.listening.subscription import Subscription
from trio_longpoll._core.listening.topics import Name
from trio_longpoll._core.state.batch import Batch
from trio_longpoll._core.state.changes import RemovalHistory
from trio_longpoll._core.tasks.guard import Guard


async def test_a_key_that_came_and_went_again_unseen_is_removed_for_a_cursor_in_between():
    hub = Hub(Guard("source"))
    for now, removed_at in ("e-20", "e-13"), ("e-28", "e-25"):
        batch = Batch({}, frozenset(), now, complete=("a/",))
        await mirror(hub, batch, RemovalHistory("e-0", {"a/x": removed_at}))

    subscription = Subscription(hub, lambda _: None, False)
    subscription.add({Name("a/", is_prefix=True): "e-22"})
    assert subscription.take().removed == {"a/x"}
