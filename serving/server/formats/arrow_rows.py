"""The Arrow IPC of /predict. A small body can stand for a vast table, so its size is checked before each expansion."""

import struct
from collections.abc import Iterator
from itertools import accumulate

import pyarrow as pa
import pyarrow.compute as pc

from clickcross.serving.server.formats.json_rows import decode_context
from clickcross.serving.server.messages import Query, Refusal, Response, Scores, require_few_rows, too_large

STREAM_TYPE = b"application/vnd.apache.arrow.stream"
FILE_MAGIC = b"ARROW1\0\0"
# The length of its footer, and the magic number again.
FILE_TRAILER = struct.Struct("<I6x")
# What a stream and a file begin with. No JSON does.
MAGICS = (b"\xff\xff\xff\xff", FILE_MAGIC)

# Positions of fields in the tables of Arrow's Message.fbs and File.fbs.
FOOTER_BLOCKS = (2, 3)
MESSAGE_HEADER = 2
DICTIONARY_DATA = 1
BATCH_BUFFERS = 2
BATCH_COMPRESSION = 3


def read_query(body: bytes, max_rows: int, max_bytes: int) -> Query:
    """Returns the rows of a stream or a file, and the context in its schema's metadata.

    Raises:
        Refusal: It is malformed, has too many rows, or expands past `max_bytes`.
    """
    is_file = body.startswith(FILE_MAGIC)
    try:
        messages = _file_messages(body) if is_file else pa.ipc.MessageReader.open_stream(body)
        if any(total > max_bytes for total in accumulate(map(_decompressed_bytes, messages))):
            raise too_large("The decompressed table", max_bytes)
        table = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(body).read_all()
        require_few_rows(table.num_rows, max_rows)
        table.validate(full=True)
        if sum(_decoded_bytes(chunk) for column in table.columns for chunk in column.chunks) > max_bytes:
            raise too_large("The decoded table", max_bytes)
    except (pa.ArrowException, OSError, ValueError, EOFError, struct.error) as error:
        raise Refusal("malformed", f"The body is not valid Arrow IPC: {error}") from None
    context = (table.schema.metadata or {}).get(b"context")
    return Query(table, decode_context(context) if context else None)


def write_scores(model_id: str, scores: Scores) -> Response:
    """Returns a stream with a column for each output and `error`, and the model's id in its metadata."""
    errors = [scores.errors.get(index) for index in range(scores.rows)]
    columns = {name: pa.array(values, pa.float32()) for name, values in scores.outputs.items()}
    columns["error"] = pa.array(errors, pa.string())
    batch = pa.record_batch(columns, metadata={"model": model_id})
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
        writer.write_batch(batch)
    return Response(sink.getvalue().to_pybytes(), ((b"content-type", STREAM_TYPE),))


def _file_messages(body: bytes) -> Iterator[pa.ipc.Message]:
    """Yields the dictionaries and batches that a file's footer lists."""
    end = len(body) - FILE_TRAILER.size
    footer = body[end - FILE_TRAILER.unpack_from(body, end)[0] : end]
    for field in FOOTER_BLOCKS:
        for (offset,) in _structs(footer, _child(footer, _root(footer), field), "<q16x"):
            yield pa.ipc.read_message(pa.py_buffer(body)[offset:])


def _decompressed_bytes(message: pa.ipc.Message) -> int:
    """Returns what a message's buffers take once decompressed. pyarrow has no call that tells before it allocates."""
    if message.type not in ("record batch", "dictionary") or not (body := message.body):
        return 0
    flatbuffer = message.metadata.to_pybytes()
    batch = _child(flatbuffer, _root(flatbuffer), MESSAGE_HEADER)
    if message.type == "dictionary":
        batch = _child(flatbuffer, batch, DICTIONARY_DATA)
    if not _child(flatbuffer, batch, BATCH_COMPRESSION):
        return body.size
    buffers = _structs(flatbuffer, _child(flatbuffer, batch, BATCH_BUFFERS), "<qq")
    # A compressed buffer begins with its plain length, or with -1 if it is stored plain.
    return sum(max(struct.unpack_from("<q", body, offset)[0], length) for offset, length in buffers if length)


def _root(flatbuffer: bytes) -> int:
    return struct.unpack_from("<I", flatbuffer)[0]


def _structs(flatbuffer: bytes, vector: int, layout: str) -> Iterator[tuple[int, ...]]:
    """Yields the structs of the vector at a position. An unset one has none."""
    count = vector and struct.unpack_from("<I", flatbuffer, vector)[0]
    return struct.iter_unpack(layout, flatbuffer[vector + 4 : vector + 4 + count * struct.calcsize(layout)])


def _child(flatbuffer: bytes, table: int, field: int) -> int:
    """Returns the position of the table or vector that a flatbuffer table's field points to, or 0 if it is unset."""
    vtable = table - struct.unpack_from("<i", flatbuffer, table)[0]
    entry = 4 + 2 * field
    if entry >= struct.unpack_from("<H", flatbuffer, vtable)[0]:
        return 0
    (offset,) = struct.unpack_from("<H", flatbuffer, vtable + entry)
    return offset and table + offset + struct.unpack_from("<I", flatbuffer, table + offset)[0]


def _decoded_bytes(array: pa.Array) -> int:
    """Returns about what an array takes once no two of its values share their bytes."""
    data_type = array.type
    if isinstance(data_type, pa.BaseExtensionType):
        return _decoded_bytes(array.storage)
    if pa.types.is_dictionary(data_type) and not pa.types.is_nested(data_type.value_type):
        return len(array) + _sum(_lengths(array.dictionary).take(array.indices))
    if pa.types.is_struct(data_type):
        return len(array) + sum(map(_decoded_bytes, array.flatten()))
    if isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return len(array) + _decoded_bytes(array.values)
    if data_type.num_fields or pa.types.is_dictionary(data_type):
        raise Refusal(
            "unsupported", f"A column of the type {data_type} cannot be scored. Cast it to a plain one."
        )
    if pa.types.is_string_view(data_type) or pa.types.is_binary_view(data_type):
        return len(array) + _sum(_lengths(array))
    return max(len(array), array.nbytes)


def _lengths(values: pa.Array) -> pa.Array:
    """Returns the bytes of each value of a flat array. Those of a number do not matter."""
    try:
        return pc.binary_length(values)
    except pa.ArrowNotImplementedError:
        return pa.nulls(len(values), pa.int32())


def _sum(lengths: pa.Array) -> int:
    return pc.sum(lengths, min_count=0).as_py()
