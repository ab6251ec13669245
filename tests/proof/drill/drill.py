"""The course of a drill, and its verdict."""

import time
from collections import Counter
from random import Random

import trio

from tests.support.programs import ROOT
from trio_longpoll._core.tasks.nursery import open_hidden_nursery

from .faults import (
    LONGEST_PAUSE,
    REPLICAS,
    Fault,
    choose_round,
    inflict,
    is_long_lived,
    kind_of,
    lasting,
)
from .fleet import COMMAND, model_of, open_fleet, open_http
from .load import Load
from .truth import WELL_WITHIN, judge_status, keep_looking
from .vitals import SLACK, Vitals

#: Seconds for all to be as before. A replica that failed several times is ejected for a while.
RECOVERY = 90
#: The seconds of a model's outage, of a flood, and between the floods that come among the faults.
OUTAGE, FLOOD, BETWEEN_FLOODS = 8, 15, 45


def say(what):
    print(time.strftime("%H:%M:%S"), what, flush=True)


async def run_drill(directory, seconds, seed, at_once=2):
    """Print what happens, leave the logs in the directory, and return what was wrong."""
    say(f"seed {seed}, {seconds:g} s, logs in {directory}")
    random, faults, vitals, stop = Random(seed), [], Vitals(), trio.Event()
    looks = []
    async with open_fleet(directory) as fleet:
        load = Load([fleet["gateway-0"], fleet["gateway-1"]])

        async def flood():
            with lasting("chat", "flood", FLOOD, faults, say):
                await load.flood(FLOOD)

        async def keep_flooding(end):
            while trio.current_time() + FLOOD < end:
                await flood()
                await trio.sleep_until(min(end, trio.current_time() + BETWEEN_FLOODS))

        async def disturb(duration, *, warming_up):
            end = trio.current_time() + duration
            async with trio.open_nursery() as flooding:
                flooding.start_soon(keep_flooding, end)
                while trio.current_time() < end:
                    names = list(fleet)
                    chosen = choose_round(random, names, warming_up=warming_up, at_once=at_once)
                    async with trio.open_nursery() as nursery:
                        for fault in chosen:
                            faults.append(fault)
                            nursery.start_soon(inflict, fault, fleet[fault.name], say)

        async with trio.open_nursery() as loading, open_hidden_nursery() as looking:
            loading.start_soon(load.run, stop)
            problems = await recover(fleet, load)
            for name in ("server-0", "server-1"):
                looking.start_soon(keep_looking, fleet[name], looks)
            await trio.sleep(5)
            await flood()
            for outage in ("fail", "hang"):
                await trio.sleep(WELL_WITHIN + 3)
                with lasting("embed", outage, OUTAGE, faults, say):
                    await trio.Path(directory / "outage").write_text(outage)
                    await trio.sleep(OUTAGE)
                    await trio.Path(directory / "outage").write_text("")
            await trio.sleep(WELL_WITHIN + 3)
            # So far nothing was tuned. But only this frees a call from a replica that is paused.
            configure = "configure", "drill", "attempt_timeout=2", "--url", fleet["server-0"].url
            await trio.run_process([*COMMAND, *configure], cwd=ROOT, capture_stdout=True)
            await disturb(seconds / 3, warming_up=True)
            # Requests pile up behind a paused gateway, and Python keeps the memory that they took.
            # So let it reach that peak, which a flood doubles, before it is watched.
            faults.append(peak := Fault("gateway-0", "pause", LONGEST_PAUSE, 0, False, False))
            async with trio.open_nursery() as flooding:
                flooding.start_soon(flood)
                await inflict(peak, fleet[peak.name], say)
            await trio.sleep(5)
            async with trio.open_nursery() as watching:
                ours = [name for name in fleet if kind_of(name) != "etcd"]
                watching.start_soon(vitals.watch, [fleet[n] for n in ours if is_long_lived(n)])
                await disturb(seconds * 2 / 3, warming_up=False)
                problems += await recover(fleet, load)
                watching.cancel_scope.cancel()
            stop.set()
        problems += await judge_slots(fleet["server-0"])
        problems += judge_programs(fleet)
    problems += judge_calls(load.calls, faults, (directory / "ledger").read_text().split())
    problems += judge_status(looks, load.calls, faults, say)
    problems += judge_ordinary(load.calls, faults)
    for name, sign, before, after in vitals.lowest():
        say(f"{name}: {before} and then {after} {sign}")
        if after > before + SLACK[sign]:
            problems.append(f"{name} grew from {before} to {after} {sign}")
    return problems


async def recover(fleet, load):
    """Wait until each gateway uses every replica, and each server's status says so."""
    began, seen = trio.current_time(), len(load.calls)
    replicas = [name for name in fleet if kind_of(name) in REPLICAS]
    pairs = {(gateway, name) for gateway in ("gateway-0", "gateway-1") for name in replicas}
    well = {name: ("ok", 2, fleet[name].url) for name in replicas}
    with trio.move_on_after(RECOVERY):
        while unused := pairs - {(call.gateway, call.replica) for call in load.calls[seen:]}:
            lacking = f"no calls go by {sorted(unused)}"
            await trio.sleep(0.5)
        for name in ("server-0", "server-1", "relay-0"):
            lacking = f"{name} gives no status"
            while (status := await read_status(fleet[name])) != well:
                lacking = f"the status at {name} is {status}"
                await trio.sleep(1)
        say(f"all is well, after {trio.current_time() - began:.1f} s")
        return []
    return [f"after {RECOVERY} s without a fault, {lacking}"]


async def read_status(server):
    async with open_http(RECOVERY) as http:
        response = await http.get(f"{server.url}/v1/status")
    services = response.json()["services"] if response.is_success else []
    rows = [row for service in services for row in service["replicas"]]
    return {row["id"]: (row["state"], row["routers"], row["address"]) for row in rows}


async def judge_slots(server):
    """Once the load has ended, the gateways must report that they hold nothing."""
    held = None
    async with open_http(RECOVERY) as http:
        with trio.move_on_after(RECOVERY):
            while held != (0, 0):
                await trio.sleep(1)
                [service] = (await http.get(f"{server.url}/v1/status")).json()["services"]
                held = service["in_flight"], service["queued"]
            return []
    return [f"with no load, the calls in flight and waiting are {held}"]


def judge_programs(fleet):
    for name, program in fleet.items():
        if program.process.poll() is not None:
            yield f"{name} ended by itself, with {program.process.returncode}"
        if "Traceback" in program.log.read_text():
            yield f"{name} logged a traceback, in {program.log}"


def judge_ordinary(calls, faults):
    """Tell how the first flood went, which has the fleet to itself. A stream must have lasted."""
    flood = next(fault for fault in faults if fault.action == "flood")
    during = [call for call in calls if flood.began <= call.began < flood.ended]
    quiet = sorted(
        c.answered - c.began for c in during if c.model == "chat" and c.tenant != "flood"
    )
    ends = Counter(
        call.error.partition(":")[0] or "answered" for call in during if call.tenant == "flood"
    )
    say(
        f"the flood got {dict(ends)}; beside it, its model's quiet tenants waited a median of"
        f" {quiet[len(quiet) // 2]:.2f} s, and at most {quiet[-1]:.2f} s"
    )
    if not any(call.path == "/minute" and not call.error for call in calls):
        yield "no stream lasted its minute"


def may_be_shed(call, during, faults):
    """Whether a flood of the call's model has met a fault on the call's path.

    With a replica out, the rest queue more than they can work off before a router can tell. And a
    gateway that was paused takes the pause for its replicas' time, so it expects too long a wait.
    """
    floods = [each for each in faults if each.action == "flood" and each.name == call.model]
    for fault in during:
        is_its_replica = kind_of(fault.name) in REPLICAS and model_of(fault.name) == call.model
        meets_a_flood = any(f.began < fault.ended and fault.began < f.ended for f in floods)
        if meets_a_flood and (is_its_replica or fault.name == call.gateway):
            return True
    return False


def judge_calls(calls, faults, ledger):
    """A call may fail only if it cannot be repeated, and a fault hit its path while it ran.

    The flood's own calls may fail too, and no others because of it alone.
    """
    calls = [call for call in calls if call.tenant != "flood"]
    failed = [call for call in calls if call.error]
    avoidable = sum(call.avoidable for call in failed)
    times = sorted(min(call.answered, call.ended) - call.began for call in calls)
    say(
        f"{len(faults)} faults, {len(calls)} requests, {len(failed)} failed"
        f" ({len(failed) / len(calls):.2%}), of which {avoidable} could have been retried;"
        f" median {times[len(times) // 2]:.2f} s, longest {times[-1]:.2f} s"
    )
    causes = Counter()
    for call in failed:
        # A process that was paused takes a moment to work off what came meanwhile.
        during = [
            each for each in faults if each.began < call.ended and call.began < each.ended + 2
        ]
        context = " and ".join(map(str, during)) or "no fault"
        causes[
            f"{call.method} {call.error.partition(':')[0]} at {call.gateway}, during {context}"
        ] += 1
        if call.error.startswith("503 overloaded") and may_be_shed(call, during, faults):
            continue
        if call.avoidable or not any(fault.may_break(call) for fault in during):
            yield f"{call} failed during {context}"
    for cause, count in causes.items():
        say(f"{count} failed: {cause}")
    for number, count in Counter(ledger).items():
        if count > 1:
            yield f"POST {number} ran {count} times"
