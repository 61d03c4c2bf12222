"""Reading files of pretrained vectors, and lining them up with a vocabulary."""

import gzip
import json
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from clickcross.common.errors import InputError
from clickcross.etl.stages.pretrained import ids_with_vectors, pretrained_vectors, with_file
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds import Id

IDS = ["7", "ad1", "007", "東京"]
MATRIX = np.random.default_rng(0).normal(size=(len(IDS), 3)).astype(np.float32)
WIDE = pd.DataFrame(MATRIX, pd.Index(IDS, name="item"))
LISTS = pd.DataFrame({"title": "a b", "ad": IDS, "embedding": MATRIX.tolist()})
LINES = "".join(f"{name} {' '.join(map(str, row))} \n" for name, row in zip(IDS, MATRIX, strict=True))

FORMS = {
    "Parquet lists": LISTS.to_parquet,
    "Parquet floats": WIDE.rename(columns=str).to_parquet,
    "CSV lists": LISTS.to_csv,
    "CSV floats": WIDE.to_csv,
    "CSV with an index": lambda path: WIDE.rename_axis("ad").reset_index().to_csv(path),
    "CSV without a header": lambda path: WIDE.to_csv(path, header=False),
    "CSV from Excel": lambda path: WIDE.to_csv(path, sep=";", decimal=",", encoding="utf-8-sig"),
    "TSV": lambda path: WIDE.to_csv(path, sep="\t"),
    "TSV without a header": lambda path: WIDE.to_csv(path, sep="\t", header=False),
    "JSON lines": lambda path: path.write_text("\n".join(map(json.dumps, LISTS.to_dict("records")))),
    "GloVe": lambda path: path.write_text(LINES),
    "word2vec": lambda path: path.write_bytes(f"4 3\n{LINES}".replace("\n", "\r\n").encode()),
    "compressed": lambda path: path.write_bytes(gzip.compress(f"4 3\n{LINES}".encode())),
}


def spec_of(path, **options):
    return Spec(features={"ad": with_file("ad", Id(pretrained=path.name, **options), path.parent)})


def vectors_of(path, vocabulary, **options):
    spec = spec_of(path, **options)
    return pretrained_vectors(Encoding(spec, {"ad": pa.array(vocabulary)}), spec)["ad"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "vectors"


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_each_id_its_very_vector(path, form):
    FORMS[form](path)
    vectors = vectors_of(path, ["other", *IDS[::-1]])
    np.testing.assert_equal(vectors[1:-2], MATRIX[::-1])
    assert np.isnan(vectors[[0, -2, -1]]).all()


def test_ids_are_spelled_as_the_feature_spells_them(path):
    path.write_text(
        "7.0 1.5 0\nParis 2.5 0\nparis 9.5 9\nat  home 3.5 0\n\\(tail) 4.5 0\n(tail) 9.5 9\n, 5.5 0\n"
    )
    vectors = vectors_of(path, ["7", "paris", "at  home", "(tail)", ","], fold=True)
    np.testing.assert_equal(vectors[:, 0], [1.5, 2.5, 3.5, 4.5, 5.5, np.nan, np.nan])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a 0.5 1.5\nb 0.5\n", r"needs 2 finite numbers, but 'b' has \[1 number\]"),
        (b"a 0.5 1.5\nb 0.5 1.5 2.5\n", r"'b' has \[3 numbers\]"),
        (b"a 0.5 1.5\nb 0.5 nan\n", r"'b' has \[..., nan, ...\]"),
        (b"a 0.5 1.5\nb 0.5 1.5\na 2.5 1.5\n", "more than one vector for the id 'a'"),
        (b"3 2\na 0.5 1.5\n", "promises 3 vectors, and 1 follow"),
        (b"1 2\na \x80\xbf\x00\x00\x80\xbf\x00\x00\n", "binary=False"),
        (b"id,x,y\na,0.5,1.5\nb,0.5\nc,1,2\n", "has 2 fields, not 3"),
        (b"id,x,y\na,0.5,1.5\nb,0.5,\n", "'b' has"),
        (b"id,title,x,y\na,Shoes,0.5,1.5\n", "unlike the column 'title'"),
        (b",movie,x,y\n0,31,0.5,1.5\n", "unlike the column 'movie'"),
        (b'id,x,y\na,"[0.5,1]","[1,2.5]"\n', "both 'x' and 'y'"),
        (b"id,x\na,0.5\n", "must have 2 to 4,096 numbers"),
        (b"id,x\na,[0.5 1.5 ... 2.5]\n", "as NumPy prints"),
        (b"id,x,y\n", "holds no vectors"),
        (b"", "holds no vectors"),
        (None, "There is no file .*'ad' names as pretrained"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(path, content, cause):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        ids_with_vectors(spec_of(path), "ad")


def test_only_a_change_of_content_changes_the_spec(path, tmp_path):
    path.write_text(LINES)
    before = spec_of(path)
    assert (
        Spec.of_dump(before.model_dump(mode="json")) == before
        and str(tmp_path) not in before.model_dump_json()
    )
    os.utime(path, (0, 0))
    assert spec_of(path).fingerprint == before.fingerprint
    path.write_text(LINES.replace("ad1", "ad2"))
    assert spec_of(path).fingerprint != before.fingerprint
    with pytest.raises(InputError, match="changed while it was in use"):
        pretrained_vectors(Encoding(before, {"ad": pa.array(IDS)}), before)
