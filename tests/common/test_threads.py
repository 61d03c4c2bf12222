"""How the threads of torch and Numba wait, and writing on a thread."""

import os
import subprocess
import sys

import pytest

from clickcross.common.threads import SPIN_COUNT, shorten_spinning, write_behind


@pytest.mark.parametrize("chosen", [{"OMP_WAIT_POLICY": "ACTIVE"}, {"GOMP_SPINCOUNT": "7"}])
def test_a_users_own_setting_stays(chosen, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(chosen))
    shorten_spinning()
    assert os.environ == chosen


@pytest.mark.slow
def test_openmp_has_the_short_spin_once_the_api_has_imported_torch():
    env = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    script = "from clickcross import jobs; jobs.train; import torch"
    shown = subprocess.check_output(
        [sys.executable, "-P", "-c", script],
        env=env | {"OMP_DISPLAY_ENV": "VERBOSE"},
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert f"GOMP_SPINCOUNT = '{SPIN_COUNT}'" in shown


def test_every_item_is_written_in_order_by_the_end():
    written = []
    with write_behind(written.append) as write:
        for item in range(100):
            write(item)
    assert written == list(range(100))


@pytest.mark.parametrize("divisors", [[0, 1], [1, 0]])
def test_a_failed_write_is_raised_even_if_it_is_the_last(divisors):
    with pytest.raises(ZeroDivisionError), write_behind(lambda divisor: 1 / divisor) as write:
        for divisor in divisors:
            write(divisor)
