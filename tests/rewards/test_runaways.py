"""Rewards that never return. They run in a child process with limits on memory and time."""

import json
import subprocess
import sys
from math import nan

import numpy as np
import pytest

from support.jobs import child_environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the limits need Linux")

LATE = "ran past --reward-timeout"


@pytest.fixture(scope="module")
def results():
    command = [sys.executable, "-m", "support.runaways"]
    environment = child_environment(OMP_NUM_THREADS="1")
    child = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("loops", LATE),
        ("retries", LATE),
        ("waits for a worker", LATE),
        ("sleeps", LATE),
        ("raises to a power", LATE),
        ("backtracks", LATE),
        ("awaits", LATE),
        ("blocks the loop", LATE),
        ("hoards", "raised MemoryError"),
    ],
)
def test_a_reward_that_runs_away_on_one_row_and_raises_on_another(results, name, cause):
    rewards, (runaway, raised), seconds = results[name]
    np.testing.assert_equal(rewards, [1, nan, 0.5, nan])
    assert f"{cause} on a completion of row 2" in runaway
    assert "ZeroDivisionError" in raised and "row 4" in raised
    assert seconds < 10


@pytest.mark.slow
def test_the_maths_checker_survives_a_tower_of_exponents(results):
    if "tower" not in results:
        pytest.skip("needs math-verify")
    rewards, (warning,), seconds = results["tower"]
    np.testing.assert_equal(rewards, [1, nan, 0])
    assert f"math {LATE} on a completion of row 2" in warning
    assert seconds < 20
