"""Finding the newest rows in Spark tasks."""

from collections import Counter, defaultdict

import pytest
from support import CONFIG, Project, logs_of

from clickcross import jobs
from clickcross.common import row_groups
from clickcross.etl.stages import newest_rows
from clickcross.etl.stages.events import Events
from clickcross.jobs.pipeline import distributions

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("timed", [True, False])
def test_in_logs_with_no_order_tasks_find_the_holdout(timed, tmp_path, monkeypatch):
    source = CONFIG["source"] | {"label_delay": "3h"} if timed else {"path": "logs", "label": "clicked"}
    results, read_here = [], Counter()

    is_sampling, sampled = [], defaultdict(set)

    def sampling(*arguments, sample=distributions._sample):
        is_sampling.append(True)
        samples = sample(*arguments)
        is_sampling.clear()
        return samples

    def counted(group, columns, *arguments, read=row_groups.RowGroup.read, **options):
        # This process is also the rank that trains, whose reading of `features` does not count.
        is_drivers = group.path.parent.parent.name == "events" or columns == ["_order"]
        if is_sampling:
            sampled[len(results)].add(group.path)
        else:
            read_here[len(results)] += group.rows * is_drivers
        return read(group, columns, *arguments, **options)

    monkeypatch.setattr(row_groups.RowGroup, "read", counted)
    monkeypatch.setattr(distributions, "_sample", sampling)
    monkeypatch.setattr(distributions, "DAY_ROWS", 500)
    monkeypatch.setattr(distributions, "DAY_ROW_GROUPS", 1)
    for name in ("driver", "tasks"):
        project = Project(tmp_path / name, source=source, holdout={"max_share": 0.02})
        for part, rows in enumerate(
            logs_of(0, 8000).sample(fraction=1, shuffle=True, seed=0).iter_slices(2000)
        ):
            project.deliver(f"{part}.csv", rows)
        result = jobs.run(project.config)
        results.append((result.rows, result.metrics, jobs.Scorer(result.path).manifest.split))
        assert not (project.warehouse / "_scratch").exists()
        monkeypatch.setattr("clickcross.etl.spark.tasks.DRIVER_ROWS", 1000)
        monkeypatch.setattr(newest_rows, "BINS", 8)
        monkeypatch.setattr(newest_rows, "SPARE_ROWS", 200)
    assert results[0] == results[1]
    assert read_here[0] > 8000 and read_here[1] == 0
    # The driver reads only the sample for the features' distributions, which is one of the four parts here.
    assert len(sampled[1]) == 1


@pytest.mark.parametrize("later_rows", [0, 1500, 2500])
def test_a_watermark_inside_a_day_sends_the_search_to_earlier_days(trained, later_rows):
    """`tune` sets such a watermark, at the start of the holdout."""
    config = jobs.load_config(trained[0].config)
    events = Events(config.open_warehouse(), config.source)
    orders = trained[0].table("events")["_order"].sort(descending=True).to_list()
    events.label_watermark = orders[later_rows] + 1
    found, _ = newest_rows.newest_rows(events, list(events.days), 1000)
    assert found.tolist() == orders[later_rows : later_rows + 1000]
