import gc
import signal
import site
import uuid
from functools import partial

import hypothesis
import pytest
import trio

pytest.register_assert_rewrite("tests.conformance", "tests.stores.histories", "tests.support")

from tests.support.network import MemoryNetwork  # noqa: E402
from tests.support.seeding import seeded  # noqa: E402
from tests.support.soak import SOAK  # noqa: E402

pytest_plugins = ["trio_longpoll.testing"]

# The soak makes long runs, from fresh seeds.
ANY_SPEED = {"deadline": None, "suppress_health_check": [hypothesis.HealthCheck.too_slow]}
hypothesis.settings.register_profile("quick", max_examples=100, derandomize=True, **ANY_SPEED)
hypothesis.settings.register_profile("soak", max_examples=3000, derandomize=False, **ANY_SPEED)
hypothesis.settings.load_profile("soak" if SOAK else "quick")

# A script's background jobs ignore SIGINT, and so would every process that a test sends Ctrl-C to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Stands in for the user's home, in the tests and in every process that they start."""
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONUSERBASE", site.getuserbase())  # For packages installed with --user.
        patch.setenv("HOME", str(folder))
        for kind in ("CACHE", "CONFIG", "DATA", "STATE"):
            patch.setenv(f"XDG_{kind}_HOME", str(folder / kind.lower()))
        yield folder


@pytest.fixture(autouse=True)
def state_home(home):
    """Where ``serve`` keeps its state. Each test has its own, since free ports come round again."""
    folder = home / "state" / uuid.uuid4().hex
    with pytest.MonkeyPatch.context() as patch:  # Not the test's own, which it may undo.
        patch.setenv("XDG_STATE_HOME", str(folder))
        yield folder


@pytest.fixture(autouse=True)
def repeatable():
    """Policies and delays draw from ``random``, and so the order of trio's tasks matters too."""
    with seeded(0):
        yield


@pytest.fixture
def network(autojump_clock):
    """A network in memory and a virtual clock, for all that the test opens."""
    with MemoryNetwork().installed() as network:
        yield network


def pytest_collection_finish():
    """Spare each of the tests' garbage collections a walk through all of pytest's own objects."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """pytest-trio takes a clock only from a test's own arguments; take it from fixtures too."""
    for item in items:
        if "autojump_clock" in getattr(item, "fixturenames", ()) and item.get_closest_marker(
            "trio"
        ):
            item.add_marker(
                pytest.mark.trio(run=partial(_run_on_virtual_clock, item)), append=False
            )


def _run_on_virtual_clock(item, test, *, clock, **options):
    return trio.run(test, clock=item.funcargs["autojump_clock"], **options)
