"""Generated logs shaped like Criteo's: 13 counts, 26 long-tailed ids, and six pairs that interact."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import reduce
from itertools import combinations, pairwise

import numpy as np
import pyarrow as pa

COUNTS = [f"I{number}" for number in range(1, 14)]
IDS = [f"C{number}" for number in range(1, 27)]
# How many values each id has, in the proportions of the Display Advertising Challenge.
CARDINALITIES = [
    *(1_500, 600, 10_000_000, 2_000_000, 300, 24, 12_000, 600, 3, 90_000, 5_600, 8_000_000, 3_200),
    *(27, 15_000, 5_000_000, 10, 5_600, 2_200, 4, 7_000_000, 18, 15, 280_000, 100, 140_000),
]
CROSSES = [("C2", "C14"), ("C6", "C17"), ("C1", "C9"), ("C5", "C23"), ("C20", "C25"), ("C22", "I1")]
CROSS_BUCKETS = 100_000
MIN_COUNT = 5
BUCKETS = 32
CHUNK_ROWS = 250_000
FIRST_DAY = datetime(2025, 1, 6, tzinfo=UTC)


def chunks(
    rows: int, days: int, seed: int, crosses: Sequence[tuple[str, ...]] = CROSSES
) -> Iterator[pa.Table]:
    """Yields the logs in order of time. No chunk spans two days."""
    rng = np.random.default_rng(seed)
    midnights = [-(-rows * day // days) for day in range(days + 1)]
    for start, stop in pairwise(sorted({*midnights, *range(0, rows, CHUNK_ROWS)})):
        size = stop - start
        columns = {}
        keys = {}
        logit = np.full(size, -1.45)
        for salt, name in enumerate(COUNTS):
            counts = rng.lognormal(0.5 + salt / 3, 1.5, size).astype(np.int64)
            missing = rng.random(size) < salt % 4 * 0.15
            keys[name] = np.where(missing, 99, np.log2(1 + counts).astype(np.int64))
            columns[name] = pa.array(counts, mask=missing)
            logit += 0.12 * _effect(keys[name], salt)
        for salt, (name, values) in enumerate(zip(IDS, CARDINALITIES, strict=True), 100):
            # A log-uniform rank is Zipf's law with exponent 1.
            ranks = (values + 1.0) ** rng.random(size)
            missing = rng.random(size) < (salt % 5 == 0) * 0.2
            keys[name] = np.where(missing, 0, ranks.astype(np.int64))
            columns[name] = _hex(_scramble(keys[name], salt), missing)
            logit += 0.14 * _effect(keys[name], salt)
        for salt, cross in enumerate(crosses, 200):
            # A triple has some signal in its pairs too.
            for members, size_of_effect in (
                dict.fromkeys(combinations(cross, 2), 0.06) | {cross: 0.25}
            ).items():
                logit += size_of_effect * _effect(
                    reduce(lambda a, b: a * 1_000_003 + b, map(keys.get, members)), salt
                )
        millis = int(FIRST_DAY.timestamp() * 1000) + (start + np.arange(size)) * (days * 86_400_000) // rows
        labels = (rng.random(size) < 1 / (1 + np.exp(-logit))).astype(np.int32)
        yield pa.table({"label": labels, "time_ms": millis, **columns})


def _scramble(keys: np.ndarray, salt: int) -> np.ndarray:
    mixed = (keys.astype(np.uint64) + np.uint64(salt << 44)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return (mixed >> np.uint64(32)).astype(np.uint32)


def _effect(keys: np.ndarray, salt: int) -> np.ndarray:
    """A fixed effect for each key, with mean 0 and variance 1."""
    return (_scramble(keys, salt + 1000) / 2**32 - 0.5) * 12**0.5


def _hex(numbers: np.ndarray, missing: np.ndarray) -> pa.Array:
    return pa.array(np.frombuffer(numbers.tobytes().hex().encode(), "S8"), mask=missing).cast(pa.string())
