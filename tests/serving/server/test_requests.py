"""What one worker answers, over real sockets."""

import gzip
import io
import json
import random
import threading
import zlib

import jsonschema
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import tritonclient.http as triton
from bundles import stored_registry
from servers import answer_on, server_thread
from support import logs_of
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from clickcross import jobs
from clickcross.jobs import Scorer
from clickcross.serving.server.batching import ScoringQueue

pytestmark = pytest.mark.slow

FRAME = logs_of(9, 3000).with_columns(pl.col("time").cast(str))
ROWS = FRAME.to_dicts()
SHARED = ["time", "user_id", "age", "device"]
CONTEXT = {name: ROWS[0][name] for name in SHARED}
ARROW = "application/vnd.apache.arrow.stream"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return stored_registry(tmp_path_factory.mktemp("served"))[1].folder()


@pytest.fixture(scope="module")
def scorer(bundle):
    return Scorer(bundle)


@pytest.fixture(scope="module")
def server(bundle):
    with server_thread(bundle, max_body_bytes=4 << 20, max_rows=20_000) as client:
        yield client


def close_to(probabilities):
    return pytest.approx(list(probabilities), abs=1e-6)


def ipc(table, new=pa.ipc.new_stream, **options):
    with new(sink := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue()


@pytest.mark.parametrize("count", [0, 1, 200, 9000])
def test_rows_and_candidates_get_the_scorers_probabilities(server, scorer, count):
    rows = (ROWS * 3)[:count]
    assert server.predict(rows=rows) == {
        "model": scorer.manifest.id,
        "p_click": close_to(scorer.predict(rows)),
    }
    candidates = [{name: row[name] for name in row if name not in SHARED} for row in rows]
    ranked = server.predict(context=CONTEXT, candidates=candidates)
    assert ranked["p_click"] == close_to(scorer.predict([row | CONTEXT for row in rows]))


def test_json_is_read_as_score_reads_json_lines(server, bundle, tmp_path):
    odd = [
        "12345678901234567890123",
        "9007199254740993",
        "1.50",
        "7.0",
        "1e1",
        '"\\ud83d"',
        "true",
        "NaN",
        "[1]",
        '{"a": 1}',
        "null",
    ]
    lines = [
        json.dumps(row | {column: "@"}).replace('"@"', value)
        for value in odd
        for row, column in zip(ROWS, ["ad_id", "user_id", "price"], strict=False)
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    scored = pl.read_parquet(jobs.score(tmp_path / "in.jsonl", tmp_path / "out.parquet", model=bundle).out)
    together = server.request("/predict", "\ufeff".encode() + f'{{"rows": [{",".join(lines)}]}}'.encode())
    assert together.json["p_click"] == close_to(scored["p_click"])
    alone = [server.request("/predict", f'{{"rows": [{line}]}}').json["p_click"][0] for line in lines]
    assert alone == close_to(scored["p_click"])


@pytest.mark.parametrize("key", ["rows", "candidates"])
def test_a_bad_row_gets_its_own_error_and_the_others_their_scores(server, scorer, key):
    bad = {
        0: (7, "must map names"),
        5: ({"\ud83d": 1}, "no column"),
        1030: (ROWS[0] | {"time": "soon"}, "'soon'"),
    }
    rows = [bad[index][0] if index in bad else row for index, row in enumerate(ROWS[:1100])]
    answer = server.predict(**{key: rows}, **({"context": {"age": "x"}} if key == "candidates" else {}))
    assert [error["index"] for error in answer["errors"]] == list(bad)
    assert all(bad[error["index"]][1] in error["message"] for error in answer["errors"])
    expected = scorer.predict(ROWS[:1100])
    assert answer["p_click"] == close_to(None if index in bad else p for index, p in enumerate(expected))


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/predict", "", 400, "The body must be"),
        ("/predict", '{"rows": [{"a": 1}', 400, "line 1"),
        ("/predict", b"\xff\xfe{", 400, "The body must be"),
        ("/predict", '{"rows": ' + "[" * 200_000, 400, "The body must be"),
        ("/predict", {"row": []}, 400, "unknown field `row`"),
        ("/predict", {"rows": {}}, 400, "Expected `array"),
        ("/predict", {"rows": [], "context": {}}, 400, "The body must be"),
        ("/predict", {"context": {"time": "soon"}, "candidates": [{"ad_id": 1}]}, 422, "'soon'"),
        ("/predict", {"rows": [1] * 20_000}, 422, "Over 1,000 rows are bad. The first is row 0"),
        ("/predict", {"rows": [{}] * 20_001}, 413, "20,001 rows, and the limit is 20,000"),
        ("/predict", " " * (5 << 20), 413, "over 4 MiB"),
        ("/predict", iter([b" " * (1 << 20)] * 5), 413, "over 4 MiB"),
        ("/predict", ipc(FRAME.drop("slot").to_arrow()), 422, "no column 'slot'"),
        ("/predict", ipc(FRAME.to_arrow())[:9000], 400, "not valid Arrow"),
        ("/predict", ipc(pa.table({"a": ["abc"]})).replace(b"abc", b"\xff\xff\xff"), 400, "not valid Arrow"),
        ("/predict", ipc(pa.table({"a": pa.nulls(10**6)})), 413, "1,000,000 rows"),
        ("/predict", ipc(pa.table({"a": ["x" * (5 << 20)]}), compression="zstd"), 413, "decompressed table"),
        (
            "/predict",
            ipc(pa.table({"a": pa.DictionaryArray.from_arrays([0] * 5000, ["x" * 1000])})),
            413,
            "decoded",
        ),
        ("/predict", None, 405, "takes POST"),
        ("/other", None, 404, "no such path"),
        ("/v2/models/clickcross/infer", {"inputs": [{"name": "a"}]}, 400, "missing required field `shape`"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str | int) else "",
)
def test_a_refusal_is_json_with_its_cause(server, path, body, status, cause):
    before = sum(server.metrics()["errors_total"].values())
    answer = server.request(path, body)
    assert (answer.status, answer.headers["content-type"]) == (status, "application/json")
    assert cause in answer.json["error"]
    assert sum(server.metrics()["errors_total"].values()) == before + 1


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(server):
    with server.connect() as connection:
        connection.request("POST", "/predict", headers={"Content-Length": 10**10})
        assert answer_on(connection).status == 413


def test_a_compressed_body_is_taken_up_to_the_limit(server):
    body = json.dumps({"rows": ROWS[:3]}).encode()
    for name, compress in (("gzip", gzip.compress), ("deflate", zlib.compress)):
        assert server.request("/predict", compress(body), Content_Encoding=name).json == server.predict(
            rows=ROWS[:3]
        )
        assert server.request("/predict", compress(body)[:-9], Content_Encoding=name).status == 400
        assert server.request("/predict", compress(b" " * (5 << 20)), Content_Encoding=name).status == 413
    assert server.request("/predict", body, Content_Encoding="br").status == 415


def test_a_full_queue_refuses_at_once_while_the_probes_answer(bundle, monkeypatch):
    probed = threading.Event()
    score = ScoringQueue._score_by_halving

    def score_once_probed(queue, scorer, query):
        """Otherwise a busy machine could finish the long request before the probes are sent."""
        while len(query.rows) == 999 and not probed.is_set():
            yield
        return (yield from score(queue, scorer, query))

    monkeypatch.setattr(ScoringQueue, "_score_by_halving", score_once_probed)
    with server_thread(bundle, max_queue=1) as server, server.connect() as busy:
        busy.request("POST", "/predict", json.dumps({"rows": [7] * 999}))
        refused = next(
            answer for _ in range(200) if (answer := server.request("/predict", {"rows": []})).status != 200
        )
        assert (refused.status, refused.headers["retry-after"]) == (503, "1")
        assert server.request("/health/live").status == 200
        assert server.metrics()["requests_in_flight"] == {("0",): 1}
        probed.set()
        assert len(answer_on(busy).json["errors"]) == 999
        server.predict(rows=ROWS[:1])


def test_arrow_is_taken_as_its_writers_write_it(server, scorer):
    frame = FRAME.with_columns(pl.col("device").cast(pl.Categorical))
    bodies = [
        frame.write_ipc_stream(None).getvalue(),
        frame.write_ipc(None, compression="zstd").getvalue(),
        ipc(frame.to_arrow(), pa.ipc.new_file, compression="lz4"),
        ipc(logs_of(9, 3000).to_arrow()),
    ]
    for body in bodies:
        assert server.request("/predict", body, Content_Type=ARROW).json["p_click"] == close_to(
            scorer.predict(FRAME)
        )


def test_arrow_takes_a_context_and_comes_back_with_errors(server, scorer):
    context = {name: value for name, value in CONTEXT.items() if name != "time"}
    candidates = (
        FRAME[:3].drop(context).with_columns(time=pl.Series([ROWS[0]["time"], "soon", ROWS[2]["time"]]))
    )
    body = ipc(candidates.to_arrow().replace_schema_metadata({"context": json.dumps(context)}))
    table = pa.ipc.open_stream(server.request("/predict", body, Accept=ARROW).body).read_all()
    first, _, last = scorer.predict([row | context for row in ROWS[:3]])
    assert table["p_click"].to_pylist() == close_to([first, None, last])
    assert [error and "'soon'" in error for error in table["error"].to_pylist()] == [None, True, None]
    assert table.schema.metadata == {b"model": scorer.manifest.id.encode()}


def test_damaged_arrow_never_fails_the_server(server):
    rng = random.Random(0)
    table = FRAME[:4].with_columns(pl.col("device").cast(pl.Categorical)).to_arrow()
    for intact in (ipc(table), ipc(table, pa.ipc.new_file, compression="lz4")):
        for _ in range(100):
            body = bytearray(intact)
            body[rng.randrange(len(body))] = rng.choice([0, 1, 127, 255])
            assert server.request("/predict", bytes(body)).status < 500


def tensors(columns, binary=True):
    return [
        triton.InferInput(name, list(values.shape), np_to_triton_dtype(values.dtype)).set_data_from_numpy(
            values, binary
        )
        for name, values in columns.items()
    ]


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def test_tritons_client_finds_the_model(client, scorer):
    version = scorer.manifest.id
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("clickcross") and client.is_model_ready("clickcross", version)
    assert not client.is_model_ready("other") and not client.is_model_ready("clickcross", "1")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = client.get_model_metadata("clickcross", version)
    assert (metadata["versions"], [tensor["name"] for tensor in metadata["inputs"]]) == (
        [version],
        scorer.columns,
    )


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client_scores_rows_and_candidates(client, scorer, binary):
    frame = FRAME[:70].select(scorer.columns).cast({"price": pl.Float32})
    filled = frame.with_columns(pl.col(pl.String).fill_null(""))
    columns = {column.name: column.to_numpy() for column in filled}
    outputs = None if binary else [triton.InferRequestedOutput("p_click", binary_data=False)]

    def infer(columns, **options):
        return client.infer("clickcross", tensors(columns, binary), outputs=outputs, **options)

    result = infer(columns, request_id="r\n1", model_version=scorer.manifest.id)
    assert list(result.as_numpy("p_click")) == close_to(scorer.predict(frame))
    assert (result.get_response()["id"], result.get_response()["model_version"]) == (
        "r\n1",
        scorer.manifest.id,
    )
    batched = infer(
        {name: values[:, None] for name, values in columns.items()}, request_compression_algorithm="gzip"
    )
    assert list(batched.as_numpy("p_click")) == close_to(scorer.predict(frame))
    ranked = infer(columns | {name: columns[name][:1] for name in SHARED})
    assert list(ranked.as_numpy("p_click")) == close_to(scorer.rank(CONTEXT, frame.drop(SHARED)))


def test_tritons_client_learns_of_bad_rows_and_requests(client):
    columns = {"time": np.array([ROWS[0]["time"], "soon"], object), "ad_id": np.array([1, 2])}
    result = client.infer("clickcross", tensors(columns))
    assert np.isnan(result.as_numpy("p_click")).tolist() == [False, True]
    assert [b"'soon'" in error for error in result.as_numpy("error")] == [False, True]
    wrong_shape = tensors(columns)
    wrong_shape[0].set_shape([3])
    for name, inputs, cause in (
        ("other", tensors(columns), "no model 'other'"),
        ("clickcross", tensors(columns | {"slot": np.arange(3)}), "same number of rows"),
        ("clickcross", wrong_shape, r"the shape \[3\], but 2 values"),
    ):
        with pytest.raises(InferenceServerException, match=cause):
            client.infer(name, inputs)


def test_the_openapi_document_describes_real_requests_and_answers(server, scorer):
    document = server.request("/openapi.json").json
    assert list(document["components"]["schemas"]["Row"]["properties"]) == scorer.columns
    operation = document["paths"]["/predict"]["post"]

    def validate(value, part):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": document["components"]})

    for body in ({"rows": [ROWS[0], {"time": "soon"}]}, {"context": CONTEXT, "candidates": [{"ad_id": 1}]}):
        validate(body, operation["requestBody"])
        validate(server.predict(**body), operation["responses"]["200"])
    with pytest.raises(jsonschema.ValidationError):
        validate({"rows": [{"device": []}]}, operation["requestBody"])
    assert {server.request(path).status for path, item in document["paths"].items() if "get" in item} == {200}


def test_the_metrics_count_rows_and_show_drift(bundle):
    with server_thread(bundle) as server:
        assert not server.metrics()["feature_share"]
        server.predict(rows=[row | {"ad_id": f"ad-{row['ad_id']}"} for row in ROWS] + [5])
        metrics = server.metrics()
    assert (metrics["rows_total"], metrics["bad_rows_total"]) == ({(): 3000}, {(): 1})
    assert metrics["request_duration_seconds_count"] == {("predict",): 1, ("infer",): 0}
    assert metrics["model_info"] == {(bundle.name, "0"): 1} and metrics["model_age_seconds"]["0",] > 0
    assert metrics["feature_share"]["ad_id", "unseen", "0"] == 1


def test_without_a_token_only_this_machine_may_call(server):
    for host in ("localhost:8000", "127.0.0.1", "[::1]:8000"):
        assert server.request("/predict", {"rows": []}, Host=host, Origin=f"http://{host}").status == 200
    for headers in ({"Host": "page.example"}, {"Origin": "https://localhost.example"}, {"Origin": "null"}):
        assert server.request("/predict", {"rows": []}, **headers).status == 403
        assert server.request("/health/ready", **headers).status == 200


def test_a_token_is_needed_for_all_but_the_probes(bundle):
    with server_thread(bundle, token="secret") as server:
        for wrong in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Basic secret"}):
            for path in ("/predict", "/metrics", "/openapi.json", "/v2", "/v2/models/ready"):
                refused = server.request(path, **wrong)
                assert (refused.status, refused.headers["www-authenticate"]) == (401, "Bearer")
        assert (
            server.request("/predict", {"rows": []}, Authorization="bearer secret", Host="a.example").status
            == 200
        )
        for path in ("/health/live", "/health/ready", "/v2/health/ready", "/v2/models/clickcross/ready"):
            assert server.request(path).status == 200
    with server_thread(bundle, no_auth=True) as server:
        assert server.request("/predict", {"rows": []}, Host="a.example").status == 200
