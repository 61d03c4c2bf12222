"""Rows that come again with other values of a further label count once, and take the new values."""

import polars as pl
import pytest
from support import CONFIG, Project, logs_of

from clickcross import jobs
from clickcross.jobs import NeedsAttention

pytestmark = pytest.mark.slow

LABELS = {"bought": {"after": "click"}}
EARLY = logs_of(0, 300).with_row_index("id").with_columns(bought=0)
LATE = EARLY.with_columns(bought=pl.col("clicked") * (pl.col("id") % 2))
PENDING = EARLY.with_columns(bought=None)


def purchases(project):
    events = project.table("events").select(pl.col("id", "bought").cast(int)).sort("id")
    return events["bought"].to_list()


@pytest.mark.parametrize(
    ("early", "source"),
    [(EARLY, {}), (EARLY, {"unique": "id"}), (EARLY, {"sql": "SELECT * FROM logs"}), (PENDING, {})],
)
def test_late_purchases_under_a_new_name_replace_the_old_rows(tmp_path, early, source):
    # The label is added after the first delivery.
    project = Project(tmp_path, source=CONFIG["source"] | source)
    first = project.deliver("a.csv", early)
    jobs.ingest(project.config)
    project.configure(source=CONFIG["source"] | source, labels=LABELS)
    assert not jobs.ingest(project.config).files
    first.unlink()
    project.deliver("a-final.csv", LATE.tail(-10))
    jobs.ingest(project.config)
    assert purchases(project) == [*early["bought"][:10], *LATE["bought"][10:]]


def test_a_copy_with_other_labels_in_every_row_is_held(tmp_path):
    project = Project(tmp_path, labels=LABELS)
    project.deliver("a.csv", PENDING)
    project.deliver("other.csv", logs_of(0, 299).with_columns(bought=0))
    project.deliver("b.csv", LATE)
    with pytest.raises(NeedsAttention, match=r"b\.csv holds the same rows as logs/a\.csv"):
        jobs.ingest(project.config)
    assert len(project.table("events")) == 599
