from .fault import Fault

PROCESSES = "tests/cli/test_register.py"
PARTS = "tests/cli/test_register_parts.py"

FAULTS = [
    Fault(
        "let a registered command's orphans escape",
        "_cli/sidecar/reaper.py",
        "        prctl(PR_SET_CHILD_SUBREAPER, 1)\n",
        "",
        f"{PROCESSES} -k descendant",
    ),
    Fault(
        "let the reaper be killed along with register's process group",
        "_cli/sidecar/child.py",
        "start_new_session=True",
        "start_new_session=False",
        f"{PROCESSES} -k descendant",
    ),
    Fault(
        "stop a registered server before routers hear of its removal",
        "_cli/registering.py",
        "listing.unlisted_at + options.drain_delay\n",
        "listing.unlisted_at\n",
        f"{PROCESSES} -k whole_delay",
    ),
    Fault(
        "stop a registered server under a call that a router reports",
        "_cli/registering.py",
        "if listing.snapshot_id is None or not options.drain_timeout:",
        "if True:",
        "tests/cli/test_register_defaults.py -k under_way",
    ),
    Fault(
        "take a lost report for a router that is done",
        "_cli/sidecar/routers.py",
        "if batch.reset or key in batch.expired:",
        "if False:",
        "tests/cli/test_register_stopping.py",
    ),
    Fault(
        "unlist a registered server for failed checks that are not in a row",
        "_cli/sidecar/listing.py",
        "failures = 0 if trouble is None",
        "failures = failures if trouble is None",
        PARTS,
    ),
    Fault(
        "give up registering on a source that is not up yet",
        "_routing/discovery/registration.py",
        "if not entered and not wait_for_source:",
        "if not entered:",
        "tests/routing/test_registration.py",
    ),
]
