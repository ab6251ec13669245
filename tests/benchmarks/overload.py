"""Routing when things go wrong: more calls than the replicas can take, and a replica that hangs."""

from contextlib import ExitStack, contextmanager

from .peers import open_haproxy
from .processes import open_runner
from .programs.calling import call_in_turn, offer_load
from .routing import HAPROXY, open_replicas
from .run import OURS

IDEMPOTENT, HAPROXY_RETRYING = "ours, idempotent", "HAProxy, retrying"

#: Seconds after which a caller gives up.
DEADLINE = 1

#: HAProxy cannot see a deadline. Its operator, who knows it and the time of a call, has it drop
#: what has waited too long to finish.
SHEDDING = ["timeout queue 800ms"]

#: HAProxy counts its own timeouts against a server, but not a caller's, so its own must come
#: first. Three in a row take the server out, until two health checks have passed. A check that
#: passes also clears the count, so with checks every 2 s, the default, it would never reach three.
EJECTING = [
    "option httpchk GET /healthz",
    "default-server check inter 10s rise 2 observe layer7 error-limit 3 on-error mark-down",
]
RETRYING = ["retries 2", "retry-on all-retryable-errors", "option redispatch 1"]


@contextmanager
def open_route(run, subject, replicas, proxy_settings=None, **router_settings):
    """Start a subject's own replicas and caller. Yields the caller, and its way to the replicas."""
    with open_replicas(replicas) as records, open_runner() as runner:
        if subject in (HAPROXY, HAPROXY_RETRYING):
            with open_haproxy(run, records, proxy_settings) as url:
                yield runner, {"addresses": [url]}
        else:
            yield runner, {"records": records, **router_settings}


def overload(run):
    """Calls with deadlines, at more than the replicas can take"""
    scale, seconds = run.size((1, 3), (0.01, 0.2))
    slots, service_time = 16, 0.1
    capacity = slots / service_time
    replicas = [{"capacity": slots // 2, "seconds": service_time}] * 2
    measures = {load: f"at {load}\N{MULTIPLICATION SIGN}" for load in (1.2, 2, 5)}
    subjects = [OURS, *run.present(haproxy=HAPROXY)]
    for turn, subject in enumerate(run.turns(subjects, 1)):
        lags = []
        with open_route(run, subject, replicas, SHEDDING) as (runner, route):
            for load, measure in measures.items():
                # Counting starts a second after a queue that drops nothing is a deadline long.
                warm_up = (1 + DEADLINE / (load - 1)) * scale
                found = runner.run(
                    offer_load,
                    route=route,
                    rate=load * capacity,
                    patience=DEADLINE,
                    seed=turn // len(subjects),
                    window=(warm_up, warm_up + seconds),
                )
                share = found["in window"] / seconds / capacity
                run.record(measure, "% of capacity", subject, share * 100)
                lags.append(found["lag"])
        run.record("calls start late by, p99", "ms", subject, max(lags) * 1e3)
    for measure in measures.values():
        run.target(measure, OURS, at_least=90)
        run.target(measure, OURS, HAPROXY, at_least=0.9)


def hung(run):
    """One replica of three hangs, while its probes pass"""
    calls, patience, seconds = run.size((1000, DEADLINE, 30), (6, 0.1, 5))
    healthy = {"capacity": 16, "seconds": 0.01}
    replicas = [healthy, healthy, {**healthy, "hangs": True}]
    attempt = patience / 4
    settings = {
        OURS: {},
        IDEMPOTENT: {"idempotent": True, "attempt_timeout": attempt},
        HAPROXY: {"proxy_settings": [*EJECTING, f"timeout server {patience * 900:.0f}ms"]},
        HAPROXY_RETRYING: {
            "proxy_settings": [*EJECTING, *RETRYING, f"timeout server {attempt * 1000:.0f}ms"]
        },
    }
    subjects = [OURS, IDEMPOTENT, *run.present(haproxy=HAPROXY)]
    subjects += run.present(haproxy=HAPROXY_RETRYING)
    for seed in range(run.repeats(1)):
        loads = {
            "one at a time": (call_in_turn, {"seconds": seconds}),
            "100 a second": (offer_load, {"rate": 100, "seed": seed}),
        }
        for load, (job, arguments) in loads.items():
            # The subjects mostly wait, so they run side by side. Each load has new processes,
            # or HAProxy would begin the second knowing which replica hangs.
            with ExitStack() as stack:
                routes = {
                    each: stack.enter_context(open_route(run, each, replicas, **settings[each]))
                    for each in subjects
                }
                for runner, route in routes.values():
                    runner.start(job, route=route, patience=patience, calls=calls, **arguments)
                for subject, (runner, _) in routes.items():
                    found = runner.read()
                    lost = 1000 * found["lost"] / found["made"]
                    run.record(f"{load}: lost", "in 1,000", subject, lost)
                    if job is call_in_turn:
                        run.record(f"{load}: made", "calls", subject, found["made"])
    for load in loads:
        run.target(f"{load}: lost", OURS, at_most=20)
        run.target(f"{load}: lost", IDEMPOTENT, at_most=0)
        run.target(f"{load}: lost", OURS, HAPROXY)
