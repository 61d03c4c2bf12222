"""Fits the numbers that are computed from a sequence from the logs, on a sample of the rows before the holdout.

They are not in `counts`, since a day's values change whenever an earlier day is replaced or quarantined.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import Events
from clickcross.etl.stages.sequences import SequenceTables
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.history_table import PastTables
from clickcross.features.encoding.log_sequences.lookup import load_sequences
from clickcross.features.encoding.spec import Spec
from clickcross.features.stats.counts import count_feature, merged_shards

# The newest days, since the first days of any logs have short sequences.
SAMPLED_DAYS = 3
DAY_ROWS = 50_000


def sampled_features(spec: Spec) -> list[str]:
    """Returns the features that are fitted on a sample."""
    return [name for name in spec.from_log_sequences if spec.features[name].has_boundaries]


def fit_on_sample(
    warehouse: Warehouse, events: Events, spec: Spec, names: Sequence[str], days: Sequence[str], before: int
) -> dict[str, pa.Array]:
    """Returns these features' vocabularies, from the newest of the days' rows before this row order."""
    groups = events.row_groups(days)
    days = [day for day in days if any(group.lowest_order < before for group in groups[day])][-SAMPLED_DAYS:]
    files = SequenceTables(warehouse, DayChecks(warehouse, events), spec).files(days, spec.tables_of(names))
    columns = [column for name in names for column in spec.columns_of(name)]
    counts: dict[str, list[pa.Table]] = {name: [] for name in names}
    for day in days:
        tables = PastTables(None, load_sequences(spec, files[day]))
        for part in events.sample(day, DAY_ROWS, list(dict.fromkeys(columns))):
            _, raw, labels, *_ = part.taken(np.flatnonzero(part.orders < before))
            for name in names:
                counts[name] += count_feature(spec, name, raw._replace(history=tables), labels)
    return {name: spec.features[name].fit(merged_shards(counts[name])) for name in names}
