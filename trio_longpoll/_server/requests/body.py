"""Reading a request's body, within the limits on its length, its time and its memory."""

import trio

from ..._http.messages.refusal import Refusal
from ..._wire.limits import Limits, past_limit
from .budget import FREE_BYTES, Claim, MemoryBudget
from .exchange import AnyExchange


async def read_body(
    exchange: AnyExchange, limits: Limits, budget: MemoryBudget, claim: Claim
) -> bytes:
    """Read a body of any length, charging it to a claim."""
    chunks = []
    size = 0
    with trio.move_on_after(limits.request_timeout) as timer:
        while chunk := await exchange.receive_chunk():
            chunks.append(chunk)
            size += len(chunk)
            if size > limits.max_request_bytes:
                raise past_limit(f"the body has {size} bytes or more", "max_request_bytes", limits)
            if size > FREE_BYTES:
                # The wait for room is not the caller's fault, so its clock stops meanwhile.
                left = timer.deadline - trio.current_time()
                timer.deadline = float("inf")
                await budget.grow(claim, size - claim.held)
                timer.deadline = trio.current_time() + left
        return b"".join(chunks)
    raise Refusal(408, f"the body took longer than {limits.request_timeout:g} s (request_timeout)")
