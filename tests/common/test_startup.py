"""The start of a process that only serves."""

import subprocess
import sys

import pytest

SCRIPT = """
import gc, sys
from clickcross.common.startup import quick_imports

with quick_imports():
    import pyarrow as pa
assert pa.array([1.5, float("nan")], from_pandas=True).tolist() == [1.5, None]
assert "pandas" not in sys.modules and gc.isenabled()
import pandas
"""


@pytest.mark.slow
def test_arrow_does_without_pandas_and_others_can_still_import_it():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
