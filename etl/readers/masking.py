"""Rewrites any dialect into the one that Arrow parses, and the values back.

Arrow's options are fixed before the first row, its separator is one byte, and its escape also eats the backslash
of \\N and C:\\logs. So characters that must not act are masked as noncharacters, which Unicode keeps for such use.
"""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from clickcross.common.kernels import kernel
from clickcross.etl.readers.dialect import Dialect
from clickcross.features.parsing.values import texts_of
from clickcross.features.source import NONE

FIRST_MASK = 0xFDD0
ONE_BYTE_SEPARATOR = "\x1f"
LF, CR = b"\n\r"


class MaskerState(NamedTuple):
    """All that a `Masker` carries from one block to the next."""

    dialect: Dialect
    has_masked: bool = False
    # Whether the last block ended within a quoted value.
    in_quotes: bool = False
    # The masked start of the row that the last block ended within.
    rest: bytes = b""


class Masker:
    """Masks the blocks of one file, in order, and learns its dialect from them. `width` is the number of columns."""

    def __init__(self, state: MaskerState, width: int) -> None:
        dialect, self._has_masked, self._in_quotes, self.rest = state
        self.dialect = replace(dialect)
        self._width = width
        separator = dialect.separator
        self.delimiter = separator if len(separator.encode()) == 1 else ONE_BYTE_SEPARATOR
        self.quote = dialect.quote if dialect.quote not in (None, NONE) else '"'
        special = dict.fromkeys(
            [separator, self.quote, "\n", "\r", ONE_BYTE_SEPARATOR, "\\", dialect.escape or "\\"]
        )
        special.pop(NONE, None)
        self._masks = {text.encode(): chr(FIRST_MASK + index).encode() for index, text in enumerate(special)}
        self._originals = {mask.decode(): text.decode() for text, mask in self._masks.items()}
        self._originals[self.delimiter] = separator

    @property
    def state(self) -> MaskerState:
        return MaskerState(replace(self.dialect), self._has_masked, self._in_quotes, self.rest)

    def whole_rows(self, block: bytes) -> bytes:
        """Masks a block, and returns the rows that end in it. What follows them becomes `rest`."""
        block = self.rest + self.mask(block)
        end = self._end_of_rows(block)
        self.rest = block[end:]
        return block[:end]

    def mask(self, block: bytes) -> bytes:
        """Returns a block of whole lines in the dialect that Arrow parses."""
        dialect = self.dialect
        original = block
        dialect.learn(block, self._width)
        separator = dialect.separator.encode()
        quote = self.quote.encode()
        if dialect.escape and dialect.escape not in (NONE, self.quote):
            block = self._without_escapes(block, re.escape(dialect.escape.encode()))
        if dialect.quote == NONE:
            block = block.replace(quote, self._masks[quote])
        if self.delimiter != dialect.separator:
            block = block.replace(ONE_BYTE_SEPARATOR.encode(), self._masks[ONE_BYTE_SEPARATOR.encode()])
            block = block.replace(separator, ONE_BYTE_SEPARATOR.encode())
        self._has_masked |= block is not original
        return block

    def _without_escapes(self, block: bytes, escape: bytes) -> bytes:
        escaped = re.compile(rb"%s(%s)" % (escape, b"|".join(map(re.escape, self._masks))))

        def mask_escaped(text: bytes) -> bytes:
            return escaped.sub(lambda match: self._masks[match[1]], text)

        if self.dialect.quote in (None, NONE):
            return mask_escaped(block)

        def mask_value(match: re.Match[bytes]) -> bytes:
            self._in_quotes = not match["end"]
            return match["start"] + mask_escaped(match["value"]) + match["end"]

        # Spark escapes within quotes alone.
        quote = self.quote.encode()
        separator = self.dialect.separator.encode()
        value = (
            rb"(?P<start>(?:^|%(s)s)%(q)s)(?P<value>(?:[^%(q)s%(e)s]++|%(e)s.|%(q)s%(q)s)*+)(?P<end>%(q)s?)"
        )
        value %= {b"s": re.escape(separator), b"q": re.escape(quote), b"e": escape}
        reopened = quote if self._in_quotes else b""
        return re.sub(value, mask_value, reopened + block, flags=re.MULTILINE | re.DOTALL)[len(reopened) :]

    def _end_of_rows(self, block: bytes) -> int:
        """Returns where the whole rows of a masked block end. Its last lines may lie within a quoted value."""
        if self.quote.encode() not in block:
            return block.rfind(b"\n") + 1 or block.rfind(b"\r") + 1
        return int(_end_of_rows(np.frombuffer(block, np.uint8), ord(self.delimiter), ord(self.quote)))

    def unmask(self, texts: pa.Array) -> pa.Array:
        """Returns parsed values with their original characters."""
        return texts_of(pl.Series(texts).str.replace_many(self._originals)) if self._has_masked else texts


@kernel
def _end_of_rows(data: np.ndarray, delimiter: int, quote: int) -> int:
    """As in Arrow, a quote opens a value only at its start. A doubled one closes it and opens it again."""
    end = 0
    is_quoted = False
    may_open = True
    for index in range(len(data)):
        byte = data[index]
        if byte == quote:
            is_quoted = may_open and not is_quoted
        elif not is_quoted:
            is_break = (byte == LF) | (byte == CR)
            may_open = is_break | (byte == delimiter)
            end = index + 1 if is_break else end
    return end
