"""Splits free text into words or characters, in one spelling for any letter case or width."""

import re
import sys
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.hashing import slices_of
from clickcross.features import ragged
from clickcross.features.parsing.values import bytes_of, rewrite_matching

# Beside letters and marks, Unicode's \w (UTS #18) takes these categories, the joiners and the enclosed letters.
WORD_CATEGORIES = ("L", "M", "Nd", "Nl", "Pc")
OTHER_WORD_CHARACTERS = {
    *(0x200C, 0x200D),
    *range(0x1F130, 0x1F14A),
    *range(0x1F150, 0x1F16A),
    *range(0x1F170, 0x1F18A),
}
UNKNOWN, IN_WORD, BETWEEN_WORDS = range(3)
# The role of each code point, filled in as they are met.
ROLES = np.zeros(sys.maxunicode + 1, np.uint8)
# Lowers the ASCII letters, and turns the ASCII that is not part of a word into spaces.
SPACED_ASCII = re.sub(rb"[^\w\x80-\xff]", b" ", bytes(range(256))).lower()


def words_of(texts: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Returns the offsets of each text's words, and the words in lower case. A null has none."""
    if not (raw := bytes_of(texts)).isascii():
        # Arrow lowers letters one to one, which is wrong for a dotted I and a final sigma.
        texts = pc.utf8_lower(rewrite_matching(pc.utf8_normalize(texts, "NFKC"), "[İΣ]", str.lower))
        raw = _spaced(bytes_of(texts))
    buffers = [*texts.buffers()[:2], pa.py_buffer(raw.translate(SPACED_ASCII))]
    spaced = pa.Array.from_buffers(texts.type, len(texts), buffers, offset=texts.offset)
    parts = pc.ascii_split_whitespace(spaced)
    words = parts.flatten()
    is_word = pc.binary_length(words).to_numpy() > 0
    return ragged.offsets_of(is_word)[ragged.offsets_in(parts)], words.filter(is_word)


def _spaced(raw: bytes) -> bytes:
    """Returns the UTF-8 with a space for each byte of a character that is not part of a word."""
    codes = np.frombuffer(raw.decode().encode("utf-32-le"), "<u4")
    for code in np.unique(codes[ROLES[codes] == UNKNOWN]).tolist():
        in_word = unicodedata.category(chr(code)).startswith(WORD_CATEGORIES) or code in OTHER_WORD_CHARACTERS
        ROLES[code] = IN_WORD if in_word else BETWEEN_WORDS
    data = np.frombuffer(raw, np.uint8)
    roles = np.repeat(ROLES[codes], np.diff(_character_offsets(data)))
    return np.where(roles == IN_WORD, data, ord(" ")).tobytes()


def _character_offsets(data: np.ndarray) -> np.ndarray:
    # In UTF-8, only the later bytes of a character are 10xxxxxx.
    return np.append(np.flatnonzero(data >> 6 != 0b10), len(data)).astype(np.int32)


def characters_of(texts: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Returns the same as `words_of`, for the characters of each text's words with one space between them."""
    joined = pc.binary_join(pa.LargeListArray.from_arrays(*words_of(texts)), " ")
    offsets, data = slices_of(joined)
    starts = _character_offsets(data[: offsets[-1]])
    characters = pa.StringArray.from_buffers(len(starts) - 1, pa.py_buffer(starts), pa.py_buffer(data))
    return np.searchsorted(starts, offsets), characters
