"""A long poll, from its first batch to its answer.

A waiting poll keeps its request's task. Waking that task, and cleaning up after the request, cost
several times as much as sending the answer. So on the built-in server the polls that are due are
answered first, and only then woken.
"""

import random

import trio

from ..requests.call import AnyExchange
from .feed import Delivery, Feed, ignore
from .response import BatchResponse


class Poll:
    """One wait of a long poll, and what has come of it."""

    __slots__ = ("_answer", "_feed", "delivery", "error", "is_over", "is_sent", "scope")

    def __init__(self, feed: Feed, answer: BatchResponse, deadline: float) -> None:
        self._feed = feed
        self._answer = answer
        #: Cancelling it wakes the poll's task.
        self.scope = trio.CancelScope(deadline=deadline)
        #: Whether that task has stopped waiting. From then on, no other may serve the poll.
        self.is_over = False
        #: The batch that answers the poll, once it has been taken.
        self.delivery: Delivery | None = None
        self.is_sent = False
        #: What went wrong while another task served the poll, for its own task to raise.
        self.error: Exception | None = None

    def take(self) -> None:
        """Take the batch that is due, if there is one."""
        if (batch := self._feed.take()) is not None:
            self.accept(Delivery(batch, self._feed.fields_for(batch)))

    def accept(self, delivery: Delivery) -> None:
        """Keep a batch as the answer, unless a round waits for it: then the poll goes on."""
        feed = self._feed
        if feed.answer is None:
            feed.is_answered = True
            self.delivery = delivery
        else:
            feed.answer.send_nowait(delivery)
            feed.answer = None

    def serve(self) -> None:
        """Answer the poll as far as needs no waiting, and wake its task if that must now go on."""
        if self.is_over:
            return
        try:
            self.take()
            if self.delivery is None:
                return
            self.is_sent = self._answer.send_json_nowait(self.delivery)
        except Exception as error:
            self.error = error
        self.is_over = True
        self._answer.after_others(self.scope.cancel)


async def wait_and_answer(
    exchange: AnyExchange,
    feed: Feed,
    answer: BatchResponse,
    wait: float,
) -> None:
    """Answer with the next batch, or with an empty one once ``wait`` seconds have passed."""
    # Polls that began together must not keep ending together.
    deadline = trio.current_time() + wait * (1 - random.random() / 16)
    while True:
        poll = Poll(feed, answer, deadline)
        poll.take()
        if poll.delivery is None and trio.current_time() < deadline:
            await _wait(exchange, feed, answer, poll)
        elif poll.delivery is None:
            feed.force_batch()
            poll.accept(await answer.catch_up())
        if poll.is_sent:
            return None
        if poll.delivery is not None:
            return await answer.send_json(poll.delivery)


async def _wait(exchange: AnyExchange, feed: Feed, answer: BatchResponse, poll: Poll) -> None:
    """Wait until the poll is due or has been served, or until its deadline."""
    subscription = feed.subscription
    subscription.on_due = lambda _: answer.after_others(poll.serve, poll.scope.cancel)
    try:
        with poll.scope:
            await exchange.wait_gone()
            if not poll.is_sent:
                raise trio.BrokenResourceError("the caller has gone")
    finally:
        poll.is_over = True
        subscription.on_due = ignore
    if poll.error is not None:
        raise poll.error
