"""The ordinary case: real servers that know nothing of us, and callers who simply give up."""

import sys
from contextlib import ExitStack, contextmanager
from itertools import product

from ..support.programs import free_port
from .lean import Caller, http_request
from .overload import SHEDDING
from .peers import open_haproxy, wait_until_up
from .processes import open_process, open_runner, open_worker
from .programs import impatient, plain_apps
from .programs.plain_apps import SECONDS, WORKERS
from .run import OURS
from .tables import TIMES
from .timing import percentile

STATED, HAPROXY = "ours, capacity stated", "HAProxy, tuned"
APPS = plain_apps.__name__
SERVERS = {
    "gunicorn": f"gunicorn {APPS}:wsgi --workers={WORKERS} --bind=127.0.0.1:{{}}",
    "uvicorn": f"uvicorn {APPS}:asgi --lifespan=off --no-access-log --port={{}}",
}
#: Calls a second that two servers can answer.
CAPACITY = 2 * WORKERS / SECONDS


@contextmanager
def open_server(name):
    def check():
        with Caller(port) as caller:
            caller.call(http_request("POST", "/", b"{}"))

    port = free_port()
    with open_process(sys.executable, "-m", *SERVERS[name].format(port).split()) as process:
        wait_until_up(process, check)
        yield f"http://127.0.0.1:{port}"


def through(run, subject, server, traffic, seed, models=([], []), **options):
    """Offer traffic to new servers behind a new proxy, which so has learned nothing."""
    with ExitStack() as stack:
        stated = {} if subject == OURS else {"max_ongoing_requests": WORKERS}
        records = [
            {"address": stack.enter_context(open_server(server)), "models": each, **stated}
            for each in models
        ]
        if subject == HAPROXY:
            url = stack.enter_context(open_haproxy(run, records, SHEDDING))
        else:
            gateway = stack.enter_context(open_worker("gateway", records=records, **options))
            url = gateway.ready["url"]
        runner = stack.enter_context(open_runner())
        return runner.run(impatient.offer, url=url, traffic=traffic, seed=seed)


def impatience(run):
    """Callers who give up, at more than gunicorn or uvicorn can take"""
    seconds = run.size(3, 0.2)
    warm_ups = run.size({1.2: 9, 2: 6, 5: 6}, {2: 0})
    subjects = [OURS, *run.size([STATED], []), *run.present(haproxy=HAPROXY)]
    for server, (load, since) in product(SERVERS, warm_ups.items()):
        measure, until = f"{server} at {load}{TIMES}", since + seconds
        for turn, subject in enumerate(run.turns(subjects, 1)):
            traffic = [{"rates": [(until, load * CAPACITY)]}]
            [calls] = through(run, subject, server, traffic, seed=turn // len(subjects))
            answered = sum(since <= at < until for _, at in calls if at is not None)
            run.record(measure, "% of capacity", subject, 100 * answered / seconds / CAPACITY)
        for subject in subjects[:2] if not run.tiny else [OURS]:
            run.target(measure, subject, at_least=90)
            run.target(measure, subject, HAPROXY, at_least=0.95)


def spike(run):
    """Recovery from a spike, with callers who try three times"""
    scale = run.size(1, 0.02)
    rates = [(until * scale, load * CAPACITY) for until, load in [(3, 0.7), (6, 2), (15, 0.7)]]
    subjects = [OURS, *run.present(haproxy=HAPROXY)]
    for turn, subject in enumerate(run.turns(subjects, 1)):
        traffic = [{"rates": rates, "tries": 3}]
        [calls] = through(run, subject, "gunicorn", traffic, seed=turn // len(subjects))
        troubled = [due for due, at in calls if at is None or at > due + 1]
        run.record("recovery", "s", subject, max(6 * scale, *troubled, 0) - 6 * scale)
    run.target("recovery", OURS, at_most=5)


def neighbours(run):
    """A quiet tenant and a quiet model beside a flood"""
    calm, settled, until = run.size((5, 10, 18), (0.3, 0.3, 0.6))
    quiet = {"rates": [(until, run.size(0.1, 0.5) * CAPACITY)], "patience": 5}
    traffic = {
        "a quiet tenant": {**quiet, "tenant": "quiet"},
        "a quiet model": {**quiet, "model": "b"},
        "the flood": {"rates": [(calm, 0), (until, 3 * CAPACITY)]},
    }
    options = {"models": [["a"], ["a"], ["b"]], "openai": True, "tenant_header": "tenant"}
    for seed in range(run.repeats(1)):
        results = through(run, OURS, "uvicorn", list(traffic.values()), seed, **options)
        for subject, calls in zip(list(traffic)[:2], results, strict=False):
            waits = [(due, at - due) for due, at in calls if at is not None]
            usual = percentile([wait for due, wait in waits if due < calm], 99)
            run.record("refused or late", "calls", subject, len(calls) - len(waits))
            for measure, since in ("p99 above usual", settled), ("from the flood's start", calm):
                p99 = percentile([wait for due, wait in waits if due >= since], 99)
                run.record(measure, "requests' time", subject, (p99 - usual) / SECONDS)
    for subject in list(traffic)[:2]:
        run.target("refused or late", subject, at_most=0)
        run.target("p99 above usual", subject, at_most=2)
