"""The Arrow IPC of /predict. A small body can stand for a vast table, so its size is checked before each expansion."""

import struct

import pyarrow as pa
import pyarrow.compute as pc

from clickcross.serving.server.formats.json_rows import decode_context
from clickcross.serving.server.messages import Query, Refusal, Response, Scores, require_few_rows, too_large

STREAM_TYPE = b"application/vnd.apache.arrow.stream"
FILE_MAGIC = b"ARROW1\0\0"
# What a stream and a file begin with. No JSON does.
MAGICS = (b"\xff\xff\xff\xff", FILE_MAGIC)

# Positions of fields in the tables of Arrow's Message.fbs.
MESSAGE_HEADER = 2
DICTIONARY_DATA = 1
BATCH_BUFFERS = 2
BATCH_COMPRESSION = 3


def read_query(body: bytes, max_rows: int, max_bytes: int) -> Query:
    """Returns the rows of a stream or a file, and the context in its schema's metadata.

    Raises:
        Refusal: It is malformed, has too many rows, or expands past `max_bytes`.
    """
    # A file is a stream between a magic number and a footer.
    stream = pa.py_buffer(body)[len(FILE_MAGIC) if body.startswith(FILE_MAGIC) else 0 :]
    try:
        if sum(map(_decompressed_bytes, pa.ipc.MessageReader.open_stream(stream))) > max_bytes:
            raise too_large("The decompressed table", max_bytes)
        table = pa.ipc.open_stream(stream).read_all()
        require_few_rows(table.num_rows, max_rows)
        table.validate(full=True)
        if sum(_decoded_bytes(chunk) for column in table.columns for chunk in column.chunks) > max_bytes:
            raise too_large("The decoded table", max_bytes)
    except (pa.ArrowException, OSError, ValueError, struct.error) as error:
        raise Refusal("malformed", f"The body is not valid Arrow IPC: {error}") from None
    context = (table.schema.metadata or {}).get(b"context")
    return Query(table, decode_context(context) if context else None)


def write_scores(model_id: str, scores: Scores) -> Response:
    """Returns a stream with the columns `p_click` and `error`, and the model's id in its metadata."""
    errors = [scores.errors.get(index) for index in range(len(scores.p_click))]
    columns = {"p_click": pa.array(scores.p_click, pa.float32()), "error": pa.array(errors, pa.string())}
    batch = pa.record_batch(columns, metadata={"model": model_id})
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
        writer.write_batch(batch)
    return Response(sink.getvalue().to_pybytes(), ((b"content-type", STREAM_TYPE),))


def _decompressed_bytes(message: pa.ipc.Message) -> int:
    """Returns what a message's buffers take once decompressed. pyarrow has no call that tells before it allocates."""
    if message.type not in ("record batch", "dictionary") or not (body := message.body):
        return 0
    flatbuffer = message.metadata.to_pybytes()
    batch = _child(flatbuffer, struct.unpack_from("<I", flatbuffer)[0], MESSAGE_HEADER)
    if message.type == "dictionary":
        batch = _child(flatbuffer, batch, DICTIONARY_DATA)
    if not _child(flatbuffer, batch, BATCH_COMPRESSION):
        return body.size
    vector = _child(flatbuffer, batch, BATCH_BUFFERS)
    (count,) = struct.unpack_from("<I", flatbuffer, vector)
    buffers = struct.iter_unpack("<qq", flatbuffer[vector + 4 : vector + 4 + 16 * count])
    # A compressed buffer begins with its plain length, or with -1 if it is stored plain.
    return sum(max(struct.unpack_from("<q", body, offset)[0], length) for offset, length in buffers if length)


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
