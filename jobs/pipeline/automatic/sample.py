"""The rows that the searches for crosses and counts work on."""

from collections.abc import Collection, Sequence
from datetime import date
from math import ceil
from pathlib import Path

import numpy as np
import pyarrow as pa

from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import Events
from clickcross.etl.stages.history import HistoryTables
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.cross_hash import Tokens, crossed
from clickcross.features.encoding.encoded import Vectors, joined_field
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.history_table import fold_of, load_history_tables
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds import History
from clickcross.features.ragged import Bag
from clickcross.features.stats.collisions import collisions
from clickcross.jobs.config.schema import Config
from clickcross.jobs.pipeline.holdout_scores import as_ids
from clickcross.train.data.collate import collate
from clickcross.train.data.fields import Fields
from clickcross.train.evaluation.breakdowns import user_numbers
from clickcross.train.optim.logistic_fit import FieldTerm, field_terms
from clickcross.train.search.counts import Blocks
from clickcross.train.search.crosses import CrossSearch, Member, SearchRows

MIN_ROWS = 200
# A row group is read whole, so the sample takes no more of them than its spread needs.
MIN_GROUPS = 8
# With long vectors, the sample has fewer rows.
MAX_VECTOR_NUMBERS = 1 << 26
# New cells keep coming.
MIN_BUCKETS = 1 << 10


class TooFewRows(Exception):
    """The sample has under `MIN_ROWS` rows."""


class SearchSample:
    """About `rows` rows of some days before a row order, oldest first, encoded.

    Args:
        spec: What to encode. The encoding in `folder` has these features and perhaps more.
        keyed: The features whose key hashes to keep.

    Raises:
        TooFewRows: No search would be of use.
    """

    def __init__(
        self,
        config: Config,
        warehouse: Warehouse,
        events: Events,
        spec: Spec,
        folder: Path,
        days: list[str],
        rows: int,
        before: int,
        keyed: Collection[str] = (),
    ) -> None:
        self._encoding = encoding = Encoding(spec, Encoding.load(folder).vocabularies)
        user = config.metrics.user
        rows = min(rows, MAX_VECTOR_NUMBERS // max(sum(spec.vector_dims.values()), 1))
        share = min(1, rows / max(sum(events.days[day].rows for day in days), 1))
        history = HistoryTables(warehouse, events, DayChecks(warehouse, events), spec).files(folder, days)
        columns = [*spec.columns, *config.metrics.columns]
        encoded = []
        metadata = []
        users = []
        for day in days:
            history_tables = load_history_tables(encoding, history[day])
            for part in events.sample(
                day, ceil(share * events.days[day].rows), columns, ceil(MIN_GROUPS / len(days))
            ):
                part = part.taken(np.flatnonzero(part.orders < before))
                ordinals = np.full(len(part.labels), date.fromisoformat(day).toordinal())
                metadata.append((part.labels, part.weights, part.orders, ordinals))
                users += [as_ids(user, part.raw.columns[user])] if user else []
                raw = part.raw._replace(history=history_tables)
                encoded += [encoding.encode(some, spec.features, keyed) for some in encoding.in_slices(raw)]
        if sum(len(labels) for labels, *_ in metadata) < MIN_ROWS:
            raise TooFewRows
        labels, weights, orders, ordinals = map(np.concatenate, zip(*metadata, strict=True))
        by_time = np.argsort(orders, kind="stable")
        self._orders = orders[by_time]
        self._ordinals = ordinals[by_time]
        self.rows = SearchRows(
            labels[by_time],
            weights[by_time],
            user_numbers(pa.concat_arrays(users))[by_time] if user else None,
        )
        self.key_hashes = {
            name: np.concatenate([chunk.key_hashes[name].hashes for chunk in encoded])[by_time]
            for name in keyed
        }
        self._fields = {
            name: joined_field([chunk.fields[name] for chunk in encoded]).take(by_time)
            for name in spec.fields
        }
        self._groups = self._fields | {
            name: np.concatenate([chunk.bucket_ids[name] for chunk in encoded])[by_time]
            for name in encoded[0].bucket_ids
        }

    def terms(self, skip: Collection[str] = ()) -> list[FieldTerm]:
        """Returns a term that has not been fitted for each field."""
        layout = Fields.of(self._encoding).layout
        features = collate(layout, [list(self._fields.values())], [0, len(self._orders)])
        return [term for _, term in field_terms(features, skip)]

    def cross_search(self) -> CrossSearch:
        """Returns the search over all features but dense ones and vectors."""
        encoding = self._encoding
        dense = Fields.of(encoding).dense
        members = {}
        for name, feature in encoding.spec.features.items():
            if name not in dense and not isinstance(ids := self._groups[name], Vectors):
                size = int((ids.ids if isinstance(ids, Bag) else ids).max()) + 1
                kept = len(encoding.vocabularies[name]) if feature.refreshed_daily else 0
                members[name] = Member(ids, size, feature.width, kept or size)
        return CrossSearch(self.terms(), members, self.rows)

    def blocks(self, history: History) -> Blocks:
        """Returns which of these rows such a history feature counts for which."""
        days, day_of_row = np.unique(self._ordinals, return_inverse=True)
        age = days[:, None] - days
        is_earlier = (age >= history.lag) & (age < history.lag + history.days)
        has_folds = ~is_earlier.any(1) & bool(history.folds)
        folds = np.where(has_folds[day_of_row], fold_of(self._orders, history.folds or 1), 0)
        blocks, of_rows = np.unique(day_of_row * (history.folds or 1) + folds, return_inverse=True)
        day, fold = np.divmod(blocks, history.folds or 1)
        is_other_fold = (day[:, None] == day) & (fold[:, None] != fold)
        return Blocks(of_rows, is_earlier[day[:, None], day] | is_other_fold)

    def table_size(self, name: str, members: Sequence[str], max_buckets: int) -> tuple[int, int]:
        """Returns a cross's number of cells in these rows, and a number of buckets for them."""
        hashes = crossed(name, list(map(self._tokens, members))).hashes
        sized = collisions(hashes, np.ones(len(hashes)), MIN_BUCKETS)
        return sized.cells, min(max(sized.buckets_needed, MIN_BUCKETS), max_buckets)

    def _tokens(self, feature: str) -> Tokens:
        ids = self._groups[feature]
        assert not isinstance(ids, Vectors)
        tokens_of = self._encoding.encoders[feature].tokens_of
        if isinstance(ids, Bag):
            return Tokens(tokens_of(ids.ids), ids.offsets, ids.weights)
        return Tokens(tokens_of(ids))
