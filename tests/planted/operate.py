from .fault import Fault

STATUS = "tests/operating/test_status.py"
VERDICTS = "_routing/operating/verdicts.py"

FAULTS = [
    Fault(
        "let a leader publish on its own word that it leads",
        "_lead.py",
        "expect = {**expect, term.key: term.snapshot_id}",
        "pass",
        "tests/test_lead.py -k never_both",
    ),
    Fault(
        "leave a leader running after its key is taken",
        "_lead.py",
        "if held is None or held.snapshot_id != self.snapshot_id:",
        "if False:",
        "tests/test_lead.py -k stops_at_once",
    ),
    Fault(
        "write a service's settings over another's edit",
        "_cli/edits.py",
        "change, ids | expect",
        "change, expect",
        "tests/cli/test_steering.py",
    ),
    Fault(
        "take one router's word for the state of a replica",
        VERDICTS,
        "if 2 * sum(counts.values()) > seen.routers:",
        "if sum(counts.values()):",
        STATUS,
    ),
    Fault(
        "print a router's reason as it is",
        "_cli/status.py",
        "        printable(text),",
        "        text,",
        "tests/cli/test_status.py",
    ),
]
