"""Whether the status tells the truth about what callers get."""

from collections import defaultdict
from contextlib import suppress

import attrs
import httpx
import trio

from .fleet import open_http

#: The seconds within which the status must turn sick, and well again.
SICK_WITHIN, WELL_WITHIN = 5, 15
#: Callers are failing in a second in which this share of a model's calls end badly.
FAILING = 0.2
#: They are well while none fails, or waits for this many seconds.
PROMPT = 1.5


@attrs.frozen
class Look:
    """What one server's status said."""

    #: When it was asked for, and when it came.
    at: float
    until: float
    routers: int
    is_sick: bool
    #: Whether it says that callers have a problem, and not only a replica or a router.
    blames_calls: bool
    why: str = ""


async def keep_looking(server, looks):
    """A server that is silent or stale makes no claim: the page and the command say just that."""
    async with open_http(2) as http:
        while True:
            await trio.sleep(0.5)
            with suppress(httpx.TransportError, httpx.HTTPStatusError):
                asked_at = trio.current_time()
                status = (await http.get(f"{server.url}/v1/status")).raise_for_status().json()
                for service in status["services"] if status["stale_seconds"] is None else []:
                    looks.append(_look_at(service, asked_at))


def _look_at(service, at):
    sick = [each for each in service["replicas"] if each["severity"] == "sick"]
    why = [*service["problems"], *("{id} is {state}: {reason}".format(**each) for each in sick)]
    blames_calls = any(each["problem"] for each in service["models"])
    return Look(
        at,
        trio.current_time(),
        service["routers"],
        service["severity"] == "sick",
        blames_calls,
        "; ".join(why),
    )


def have_suffered(calls, at):
    """Whether a caller has waited, or a model's calls have failed, for all the last seconds."""
    seconds = defaultdict(list)
    for call in calls:
        if call.began <= at - SICK_WITHIN and at < min(call.answered, call.ended):
            return True
        if 0 <= at - call.ended < SICK_WITHIN:
            seconds[call.model, int(at - call.ended)].append(bool(call.error))
    bad = [model for (model, _), errors in seconds.items() if sum(errors) >= FAILING * len(errors)]
    return any(bad.count(model) == SICK_WITHIN for model in bad)


def judge_status(looks, calls, faults, say):
    troubled = [c for c in calls if c.error or min(c.answered, c.ended) - c.began > PROMPT]
    counts, wrong = defaultdict(int), {}
    for look in looks:
        since = look.at - WELL_WITHIN
        if not any(each.began <= look.until and since < each.ended for each in troubled):
            counts["were well"] += 1
            is_calm = not any(each.began <= look.until and since < each.ended for each in faults)
            if look.blames_calls or (is_calm and look.is_sick):
                wrong.setdefault((look.at // 10, "well"), look)
        elif have_suffered(calls, look.at) and have_suffered(calls, look.until):
            counts["suffered"] += 1
            # A gateway that wakes from a pause reports before it has read what has waited for it.
            woken = (f for f in faults if f.action == "pause" and f.name.startswith("gateway"))
            if not look.is_sick and not any(look.at - 2 < f.ended < look.until for f in woken):
                wrong.setdefault((look.at // 10, "suffering"), look)
    say(f"{len(looks)} looks at the status; callers {dict(counts)}")
    for (_, how), look in wrong.items():
        said = look.why or f"no problem, with {look.routers} routers"
        yield f"{look.at - looks[0].at:.1f} s into the drill callers were {how}; the status: {said}"
    yield from (f"callers never {how}" for how in ("suffered", "were well") if not counts[how])
