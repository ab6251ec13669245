from .fault import WIRE, Fault

STREAMS = "tests/server/test_streams.py tests/server/test_listening.py"
BUDGET = "tests/server/test_budget.py"
STALENESS = "tests/server/test_staleness.py"
LONG_WORK = "tests/server/test_long_work.py"

FAULTS = [
    Fault(
        "write to all streams in one step",
        "_http/sockets/reactor.py",
        "min(len(self._steps), BURST)",
        "len(self._steps)",
        "tests/server/test_streams.py tests/server/test_listening.py",
    ),
    Fault(
        "keep a stream that has stopped reading",
        "_http/sockets/wire.py",
        'self.fail("the peer has stopped reading")',
        "pass",
        "tests/server/test_streams.py tests/server/test_listening.py",
    ),
    Fault(
        "let every request overdraw the budget",
        "_http/budget.py",
        "if len(self._overdrawn) >= self._overdrafts:",
        "if False:",
        BUDGET,
    ),
    Fault(
        "let one slow upload hold up the others",
        "_server/requests/body.py",
        "OVERDRAFTS = 2",
        "OVERDRAFTS = 1",
        BUDGET,
    ),
    Fault(
        "make small requests wait for the budget",
        "_http/budget.py",
        "if size <= FREE_BYTES:",
        "if False:",
        BUDGET,
    ),
    Fault(
        "count the wait for the budget against the caller",
        "_server/requests/body.py",
        'timer.deadline = float("inf")',
        "pass",
        BUDGET,
    ),
    Fault(
        "forget the publishes under way when sizing the state",
        "_server/routes/publishing.py",
        "hub.changes.size + self._growing + growth",
        "hub.changes.size + growth",
        BUDGET,
    ),
    Fault(
        "tell no feed that the server is stale",
        "_server/routes/listening.py",
        "            feed.force_batch()",
        "            pass",
        STALENESS,
    ),
    Fault(
        "answer a round of which only some slices are made",
        "_server/feeds/feed.py",
        "if self._changing and self.subscription.error is None:",
        "if False:",
        LONG_WORK,
    ),
    Fault(
        "give an EventSource a status that stops it",
        "_server/api.py",
        "if refusal.status == 503 and is_listen and asks_for_stream(call):",
        "if False:",
        STALENESS,
    ),
    Fault(
        "work on a first sync with no sign of life, and so with no notice of a departure",
        "_server/feeds/response.py",
        "PROGRESS_INTERVAL = 0.25",
        "PROGRESS_INTERVAL = 1e9",
        LONG_WORK,
    ),
    Fault(
        "let the read token write",
        "_server/requests/authorizer.py",
        'raise Refusal(403, "the token is read-only")',
        "return self._writer",
        WIRE,
    ),
]
