"""Reading a request's body, within the limits on its length, its time and its memory."""

import math

import trio

from ..._core.tasks.timers import STALL_SECONDS
from ..._http.budget import BodyBudget, Claim
from ..._http.messages.refusal import Refusal
from ..._wire.limits import MIB, Limits, past_limit
from .exchange import AnyExchange

#: How many requests may read on when the budget is spent. If only one could, a slow sender in that
#: place would hold up every other.
OVERDRAFTS = 2

#: Shorter bodies go first, but a body lets others overtake it for only a second per this many
#: bytes of its length, so none starves.
BYTES_PER_SECOND_OF_YIELDING = 4 * MIB

#: A request that reads on past the budget keeps others waiting. It is refused if it sends fewer
#: bytes than this in a second, and under half of what one of those others has been sending.
SLOW_BYTES = MIB


async def read_body(
    exchange: AnyExchange, limits: Limits, budget: BodyBudget, claim: Claim
) -> bytes:
    """Read a body of any length, charging it to a claim."""
    chunks = []
    size = 0
    with trio.CancelScope() as claim.reading, trio.move_on_after(limits.request_timeout) as timer:
        while chunk := await exchange.receive_chunk():
            chunks.append(chunk)
            size += len(chunk)
            if size > limits.max_request_bytes:
                raise past_limit(f"the body has {size} bytes or more", "max_request_bytes", limits)
            if not budget.grow(claim, size):
                most = limits.max_queued_requests
                # A request that has been let into the queue once is never refused.
                if claim.granted is None and most is not None and len(budget.waiting) >= most:
                    raise _queue_is_full(limits)
                # The wait for room is not the caller's fault, so its clock stops meanwhile.
                left = timer.deadline - trio.current_time()
                timer.deadline = math.inf
                rate = size / max(limits.request_timeout - left, 1e-3)
                await _wait_for_room(budget, claim, size, rate)
                timer.deadline = trio.current_time() + left
        return b"".join(chunks)
    if claim.reading.cancel_called:
        raise Refusal(
            408,
            "the body came too slowly while others waited for its memory (max_buffered_bytes); "
            "send it again later, or in smaller publishes",
        )
    raise Refusal(408, f"the body took longer than {limits.request_timeout:g} s (request_timeout)")


async def _wait_for_room(budget: BodyBudget, claim: Claim, size: int, rate: float) -> None:
    """``rate`` is the bytes a second at which this request's body has been coming."""
    granted = budget.enqueue(claim, size)
    while not granted.is_set():
        before = {each: each.held for each in budget.overdrawn}
        with trio.move_on_after(1) as second:
            await granted.wait()
        if not granted.is_set() and trio.current_time() < second.deadline + STALL_SECONDS:
            for each, held in before.items():
                if each.reading and each.held - held < min(SLOW_BYTES, rate / 2):
                    each.reading.cancel()


def _queue_is_full(limits: Limits) -> Refusal:
    what = (
        f"large requests fill the {limits.max_buffered_bytes} bytes of max_buffered_bytes, "
        "and one more would have to wait"
    )
    error = past_limit(what, "max_queued_requests", limits)
    return Refusal(503, f"{error}; try again later", [(b"retry-after", b"1")], code="limit")
