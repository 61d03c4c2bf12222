"""Receiving the bodies of requests, and undoing their compression."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from clickcross.serving.server.messages import Headers, Refusal, too_large

# How long a body may pause between two of its parts.
STALL_SECONDS = 30
# Makes zlib accept both a gzip and a zlib header.
ANY_HEADER = 32 + zlib.MAX_WBITS


async def body_parts(first: Message, receive: Receive) -> AsyncIterator[bytes]:
    """Yields the parts of a body, from its first ASGI message on."""
    message = first
    while message["type"] == "http.request":
        yield message["body"]
        if not message["more_body"]:
            return
        try:
            async with asyncio.timeout(STALL_SECONDS):
                message = await receive()
        except TimeoutError:
            raise Refusal("timeout", f"The body stalled for {STALL_SECONDS} seconds.") from None
    raise ClientDisconnect


def decompressed(body: bytes, headers: Headers, limit: int) -> bytes:
    """Undoes the body's Content-Encoding. Raises `Refusal` if it is damaged, or expands past the limit."""
    encoding = headers[b"content-encoding"].lower()
    if encoding == b"identity":
        return body
    if encoding not in (b"gzip", b"deflate"):
        raise Refusal("unsupported", "The Content-Encoding must be gzip or deflate.")
    stream = zlib.decompressobj(ANY_HEADER)
    try:
        plain = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise Refusal("malformed", f"The body cannot be decompressed: {error}") from None
    if len(plain) > limit:
        raise too_large("The decompressed body", limit)
    if not stream.eof or stream.unused_data:
        raise Refusal("malformed", "The compressed body is cut short, or has something after its end.")
    return plain
