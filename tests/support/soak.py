"""The soak (``nox -s soak``) runs the long variants of tests, and some that run nowhere else."""

import os

import pytest

SOAK = bool(os.environ.get("TRIO_LONGPOLL_SOAK"))

in_the_soak = pytest.mark.skipif(not SOAK, reason="only in the soak")
