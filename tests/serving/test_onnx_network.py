"""Scoring from an export."""

import os
import subprocess
import sys

import numpy as np
import pytest
from bundles import stored_registry
from support import logs_of

from clickcross.jobs import InputError, Scorer

ROWS = logs_of(9, 1100)


@pytest.fixture
def export(tmp_path):
    return stored_registry(tmp_path)[0].folder / "export"


def test_an_export_scores_and_ranks_as_its_bundle_even_once_it_is_overwritten(export):
    scorer, bundle = Scorer(export), Scorer(export.parent / "warehouse/models/champion")
    for file in export.glob("model.onnx*"):
        file.write_bytes(bytes(file.stat().st_size))
    np.testing.assert_allclose(scorer.predict(ROWS), bundle.predict(ROWS), atol=1e-5)
    request = ROWS.drop("ad_id").to_dicts()[0], ROWS.select("ad_id")
    np.testing.assert_allclose(scorer.rank(*request), bundle.rank(*request), atol=1e-5)
    assert scorer.predict([]).shape == (0,)
    with pytest.raises(InputError, match="is an export"):
        scorer.explain(ROWS)
    with pytest.raises(InputError, match=r"model\.onnx is damaged"):
        Scorer(export)


@pytest.mark.slow
def test_onnx_runtime_is_imported_with_its_telemetry_off(export):
    script = """
import os, sys
from clickcross.jobs import Scorer

def stop(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        sys.exit(os.environ.get("ORT_DISABLE_TELEMETRY"))

sys.addaudithook(stop)
Scorer(sys.argv[1])
"""
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    done = subprocess.run(
        [sys.executable, "-P", "-c", script, export], env=env, capture_output=True, text=True
    )
    assert done.stderr == "1\n"
