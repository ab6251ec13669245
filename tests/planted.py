"""Shows that the tests can fail: plants one fault at a time in a copy, and runs them on it.

python -m tests.planted [WORD...]    # Only the faults whose names have one of the words.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support.programs import ROOT

STATE = "tests/conformance tests/core tests/test_follow.py"
WIRE = "tests/server tests/client"
ROUTING = "tests/routing"


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    tests: str


FAULTS = [
    Fault(
        "drain one key only",
        "_core/topics.py",
        "for mark in marks for",
        "for mark in marks[:1] for",
        STATE,
    ),
    Fault(
        "drop the removals owed to a stalled listener",
        "_core/topics.py",
        "keys.extend(self.owed or ())",
        "pass",
        STATE,
    ),
    Fault(
        "serve a cursor from before the horizon",
        "_core/catch_up.py",
        "if position < changes.horizon:",
        "if False:",
        STATE,
    ),
    Fault(
        "leave a key with its old lease",
        "_core/host.py",
        "self._leases.assign(updates, lease)",
        "self._leases.assign(updates if lease else (), lease)",
        STATE,
    ),
    Fault(
        "leave other streams unwritten when their writer is cancelled",
        "_server/stream.py",
        "finally:\n            self._idle = None",
        "except (): pass\n        else:\n            self._idle = None",
        WIRE,
    ),
    Fault(
        "drop the removals that a resync finds",
        "_core/mirror.py",
        "for prefix in batch.complete:",
        "for prefix in ():",
        WIRE,
    ),
    Fault(
        "take 0 for False in a resync",
        "_core/mirror.py",
        "same_json(held.value, update.value)",
        "held.value == update.value",
        WIRE,
    ),
    Fault(
        "take another life's cursor for our own",
        "_core/changes.py",
        "self._earlier_lives.get(life, -1)",
        "self._earlier_lives.get(life, self.position)",
        WIRE,
    ),
    Fault(
        "send a publish of unknown outcome again",
        "_client/servers.py",
        "if error.maybe_applied and not repeatable:",
        "if False:",
        WIRE,
    ),
    Fault(
        "retry with no jitter",
        "_core/backoff.py",
        "random.uniform(0.25, 1)",
        "1",
        WIRE,
    ),
    Fault(
        "let the read token write",
        "_server/access.py",
        "if right is Right.WRITE and not writes:",
        "if False:",
        WIRE,
    ),
    Fault(
        "reuse a connection that the peer has closed",
        "_http/pool.py",
        " and connection.link.is_quiet()",
        "",
        "tests/http",
    ),
    Fault(
        "skip the invalidation",
        "_routing/health.py",
        "    member.epoch += 1\n    member.forget_length()",
        "    member.epoch += 1",
        ROUTING,
    ),
    Fault(
        "let an old probe undo an invalidation",
        "_routing/health.py",
        "elif epoch == member.epoch:",
        "else:",
        ROUTING,
    ),
    Fault(
        "run a callback on the wrong task",
        "_routing/pending.py",
        "            for callback in self._callbacks:\n                self._owner.post(",
        "            for callback in self._callbacks:\n                self._owner._call(",
        ROUTING,
    ),
    Fault(
        "go one past capacity",
        "_routing/table.py",
        "        member.in_flight += 1\n",
        "        member.in_flight += 1\n        member.limit = member.replica.max_ongoing_requests + 1\n",  # noqa: E501
        ROUTING,
    ),
    Fault(
        "send a refused call to the back of the queue",
        "_routing/queue.py",
        "        ticket.since = self.table.now\n",
        "        ticket.since, ticket.number = self.table.now, ticket.number + 10**6\n",
        ROUTING,
    ),
    Fault(
        "repeat a call that may have run",
        "_routing/attempts.py",
        " or (maybe_ran and not twice)",
        "",
        ROUTING,
    ),
    Fault(
        "register over a successor",
        "_routing/registration.py",
        "if not superseded and not intact",
        "if not intact",
        ROUTING,
    ),
    Fault(
        "check expect against memory, not the commit under way",
        "_stores/sqlite/group.py",
        "check_expectations(publish.expect, self._get)",
        "check_expectations(publish.expect, self._hub.changes.get)",
        "tests/stores/sqlite",
    ),
    Fault(
        "leave expect out of etcd's transaction",
        "_stores/etcd/source.py",
        '{"compare": compare, ',
        '{"compare": compare[:1], ',
        "tests/stores/etcd",
    ),
]


def first_failure(fault):
    """The first test that fails with the fault planted, or None."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for part in ("trio_longpoll", "tests", "docs"):
            shutil.copytree(ROOT / part, copy / part, ignore=shutil.ignore_patterns("_build"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        file = copy / "trio_longpoll" / fault.file
        file.write_text(file.read_text().replace(fault.right, fault.wrong))
        # A fault can make a test wait for ever, which counts as catching it.
        options = ["-xq", "--tb=no", "-n1", "--timeout=60", "--timeout-method=thread"]
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *options, *fault.tests.split()],
            cwd=copy,
            env={**os.environ, "PYTHONPATH": folder},
            capture_output=True,
            text=True,
        )
    if failed := re.search(r"^FAILED (\S+)", done.stdout, re.MULTILINE):
        return failed[1]
    if done.returncode:
        raise RuntimeError(f"the tests did not run:\n{done.stdout}{done.stderr}")
    return None


def main(words):
    survivors = 0
    for fault in FAULTS:
        if not words or any(word in fault.name for word in words):
            caught = first_failure(fault)
            survivors += caught is None
            print(f"{fault.name}: {caught or 'SURVIVED'}", flush=True)
    return survivors != 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
