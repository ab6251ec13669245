"""Faults that stop progress. The fleet's simulation must catch each by itself."""

from .fault import Fault

FAULTS = [
    Fault(f"fleet: {name}", file, right, wrong, "tests/proof/fleet")
    for name, file, right, wrong in [
        (
            "start calls that cannot finish",
            "_routing/calls/lane.py",
            "if not self._is_late(call := calls[place], now):",
            "if call := calls[place]:",
        ),
        (
            "eject no replica",
            "_routing/replicas/ejection.py",
            "    if member.kept_until is not None:\n",
            "    if member.kept_until is None:\n        return\n    else:\n",
        ),
        (
            "never end an ejection",
            "_routing/replicas/ejection.py",
            "member.health.ejected_until <= now",
            "False",
        ),
        (
            "never end an outage",
            "_routing/replicas/outages.py",
            "member.health.outage, member.health.draining = None, False",
            "pass",
        ),
        (
            "retry a call that may not run twice",
            "_routing/calls/door.py",
            " or (maybe_ran and not spec.idempotent)",
            "",
        ),
        (
            "never try again for the slots that were refused",
            "_routing/replicas/slots.py",
            "self.limit + self._step)",
            "self.limit)",
        ),
        (
            "drop the replicas whose leases a paused server ends",
            "_routing/discovery/membership.py",
            "(expired or batch.reset)",
            "batch.reset",
        ),
        (
            "drop the replicas that a reset loses",
            "_routing/discovery/membership.py",
            "(expired or batch.reset)",
            "expired",
        ),
        (
            "never list a replica again",
            "_routing/discovery/registration.py",
            "if not superseded and not intact:",
            "if False:",
        ),
        (
            "ignore a drain",
            "_routing/replicas/table.py",
            "replica.id in self.drained",
            "False",
        ),
        (
            "ignore a split",
            "_routing/calls/placement.py",
            "if table.split is None or spec.only is not None:",
            "if True:",
        ),
    ]
]
