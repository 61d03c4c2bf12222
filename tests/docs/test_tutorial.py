"""Runs the blocks of docs/tutorial.md as they stand."""

import gzip
import json
import os
import subprocess
import sys
from contextlib import ExitStack

import polars as pl
import pytest
from clusters import free_port, is_listening, running, wait_until
from sklearn.metrics import roc_auc_score
from support import BIN, code_blocks

pytestmark = pytest.mark.slow

FILES = {"log": "log", "user_features": "users", "video_features": "videos"}
# 2022-05-08 begins in Asia/Shanghai.
LAST_DAY_MS = 1651939200000


def test_the_tutorial_goes_from_raw_files_to_a_request(real_logs, tmp_path):
    for source, name in FILES.items():
        (tmp_path / f"{name}.csv").write_bytes(
            gzip.decompress((real_logs / f"kuairand/{source}.csv.gz").read_bytes())
        )
    printed = []
    port = free_port()
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}}
    with ExitStack() as stack:
        for language, code in code_blocks("docs/tutorial.md"):
            if language == "yaml":
                (tmp_path / "clickcross.yaml").write_text(code)
            elif code.startswith("clickcross serve"):
                # The tutorial's port may be another program's.
                command = ["sh", "-ec", f"{code.strip()} --port {port}"]
                stack.enter_context(running(command, tmp_path / "serve.log", **options))
                wait_until(lambda: is_listening(port))
            else:
                command = {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"]}[language]
                code = code.replace(":8000/", f":{port}/")
                done = subprocess.run([*command, code], capture_output=True, text=True, **options)
                assert done.returncode == 0, done.stderr
                printed.append(done.stdout)

    init, run, status, crosses, _, prediction, answer = printed
    assert "long_view" in init and "play_time_ms" in init
    assert "champion" in run and "has not learned 2022-05-08" in status
    assert "lift" in crosses and "ctr" in crosses
    assert 0 < float(prediction.strip("[]\n")) < 1
    served = json.loads(answer)
    assert served["model"] in run and len(set(served["p_click"])) == 2
    assert served["p_click"][0] == pytest.approx(float(prediction.strip("[]\n")), abs=1e-6)
    unseen = pl.read_csv(tmp_path / "scored.csv").filter(pl.col("time_ms") >= LAST_DAY_MS)
    assert len(unseen) == 15_581 and roc_auc_score(unseen["is_click"], unseen["p_click"]) > 0.725
