"""The profile as `init` writes it to a config."""

import gzip

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from sample_support import (
    CITIES,
    ID,
    clicks,
    lists_of,
)

from clickcross import jobs


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_the_options_load_from_the_config(rng, tmp_path):
    lists = lists_of(rng, range(60))
    log = {
        "seen": ["\x02".join(f"{item}\x030.5" for item in items) for items in lists],
        "city": rng.choice(CITIES, len(lists)),
        "app": rng.choice(["t", "f"], len(lists)),
        "click": clicks(rng, rows=len(lists)),
    }
    pl.DataFrame(log).write_csv(tmp_path / "log.csv")
    jobs.init(tmp_path / "log.csv", "click", config=tmp_path / "clickcross.yaml")
    seen, city, app = jobs.load_config(tmp_path / "clickcross.yaml").spec.features.values()
    assert (seen.separator, seen.weight_separator) == ("\x02", "\x03")
    assert city.canonical(pa.array(["Paris", "PARIS"])).tolist() == ["paris"] * 2
    assert app.canonical(pa.array(["t", "True"])).tolist() == ["true"] * 2


def test_kuairands_rare_outcomes_show_in_a_quarter_of_its_log(real_logs, tmp_path):
    header, *lines = gzip.decompress((real_logs / "kuairand/log.csv.gz").read_bytes()).splitlines(True)
    (tmp_path / "log.csv").write_bytes(b"".join([header, *lines[::4]]))
    decided = jobs.init(tmp_path / "log.csv", "is_click", time="time_ms", config=tmp_path / "clickcross.yaml")
    assert {"is_like", "is_follow", "is_comment", "is_forward"} <= decided.left_out.keys()
    assert {"user_id", "video_id", "tab", "duration_ms", "hourmin"} <= decided.features.keys()


def test_taobao_has_no_names_to_go_by(real_logs, tmp_path):
    decided = jobs.init(real_logs / "taobao", "c0", header=False, config=tmp_path / "clickcross.yaml")
    purchase, user, category, brand, categories, brands = "c1", "c8", "c4", "c7", "c17", "c18"
    assert list(decided.left_out) == [purchase]
    assert decided.features[user] == ID
    assert decided.features[brands] == {"type": "sequence", "separator": "|", "shares": brand}
    assert decided.features[categories] == {"type": "sequence", "beside": brands, "shares": category}
