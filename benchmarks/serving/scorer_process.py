"""A script that times the `Scorer` of whichever clickcross is first on the import path, be it an earlier commit's.

Its arguments are a model, the scorer's options and a record. It prints that record's probability. Then it answers each
line of its input, a file of bodies and a number of seconds, with the times of the calls that it made in that while.
"""

import gc
import json
import sys
from collections.abc import Iterator
from functools import cache
from itertools import cycle
from pathlib import Path
from time import perf_counter

from clickcross.jobs import Scorer


@cache
def bodies_in(file: str) -> Iterator[dict]:
    bodies = json.loads(Path(file).read_bytes())
    # They are the benchmark's, so the collector's time on them is not the scorer's.
    gc.freeze()
    return cycle(bodies)


def time_calls(scorer: Scorer, file: str, seconds: float) -> list[float]:
    bodies = bodies_in(file)
    times = []
    deadline = perf_counter() + seconds
    while perf_counter() < deadline:
        body = next(bodies)
        started = perf_counter()
        if "rows" in body:
            scorer.predict(body["rows"])
        else:
            scorer.rank(body["context"], body["candidates"])
        times.append(perf_counter() - started)
    return times


def main(model: str, options: str, record: str) -> None:
    scorer = Scorer(model, **json.loads(options))
    print(scorer.predict([json.loads(record)]).tolist(), flush=True)
    for line in sys.stdin:
        print(time_calls(scorer, *json.loads(line)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
