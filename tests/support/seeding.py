"""Makes a run repeatable."""

import random
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def seeded(seed):
    """Seed ``random``, and the order in which trio runs the tasks of each turn."""
    state = random.getstate()
    random.seed(seed)
    try:
        with (
            patch("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True),
            patch("trio._core._run._r", random.Random(seed)),
        ):
            yield
    finally:
        random.setstate(state)
