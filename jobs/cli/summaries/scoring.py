"""Summaries of `score`, `evaluate`, `drift`, `embeddings` and `export`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from clickcross.jobs.formatting import (
    format_count,
    format_duration,
    format_metric,
    format_table,
    printable,
)

if TYPE_CHECKING:
    from clickcross.jobs.scoring.drift import DriftResult
    from clickcross.jobs.scoring.embeddings import EmbeddingsResult
    from clickcross.jobs.scoring.evaluate import Evaluation
    from clickcross.jobs.scoring.export import ExportResult
    from clickcross.jobs.scoring.score import ScoreResult
    from clickcross.train.evaluation.intervals import Estimates


def format_score(result: ScoreResult) -> str:
    """Says how many rows were scored, and where they were written."""
    rows = format_count(result.rows, "row")
    return f"Scored {rows} with {result.model_id} into {result.out} ({format_duration(result.seconds)})."


def format_evaluation(result: Evaluation) -> str:
    """Shows the metrics of all rows, and then a table for each column that they are broken down by."""

    def table(title: str, segments: dict[str, Estimates], positives: str = "clicks") -> str:
        rows = [[title, "rows", positives, *(name.replace("_", " ") for name in result.metrics)]]
        for value, found in segments.items():
            figures = [
                format_metric(metric)
                + ("" if found.margins[name] is None else f" ± {found.margins[name]:.4f}")
                for name, metric in found.metrics.items()
            ]
            rows.append([value, f"{found.rows:,}", f"{found.clicks:,}", *figures])
        return format_table(rows)

    unit = f", in which the rows of one {printable(result.user)} count as one" if result.user else ""
    return "\n\n".join(
        [
            table("", {"all": result}),
            *([table("label", result.labels, "positives")] if result.labels else []),
            *(table(column, segments) for column, segments in result.segments.items()),
            f"Scored with {result.model_id} ({format_duration(result.seconds)}). The intervals are at 95%{unit}.",
        ]
    )


def format_drift(result: DriftResult) -> str:
    """Shows each feature's shares and distance, the farthest first, and then what is wrong."""
    kinds = ("unseen", "missing", "unreadable")
    table = [["feature", "unseen", "expected", "missing", "expected", "unreadable", "distance", ""]]
    ranked = sorted(result.features.items(), key=lambda item: (not item[1].flagged, -(item[1].distance or 0)))
    for name, feature in ranked:
        # None is expected to be unreadable, so that needs no column.
        shares = [shares.get(kind) for kind in kinds for shares in (feature.live, feature.expected)][:-1]
        figures = ["" if share is None else f"{share:.1%}" for share in shares]
        distance = "" if feature.distance is None else f"{feature.distance:.2f}"
        unflagged = "may be chance" if (feature.distance or 0) > result.threshold else ""
        table.append([name, *figures, distance, "flagged" if feature.flagged else unflagged])
    problems = [printable(feature.problem) for _, feature in ranked if feature.problem]
    verdict = (
        f"Compared {format_count(result.rows, 'row')} with {result.model_id} ({format_duration(result.seconds)}). "
        f"Flagged {format_count(len(problems), 'feature')}, at a threshold of {result.threshold:g}."
    )
    return "\n\n".join(filter(None, [format_table(table), "\n".join(problems), verdict]))


def format_embeddings(result: EmbeddingsResult) -> str:
    """Says how many vectors were written, and where."""
    vectors = format_count(result.rows, "vector")
    return f"Wrote {vectors} of length {result.dim} from {result.model_id} to {result.out}."


def format_export(result: ExportResult) -> str:
    """Says where the model was exported, and how closely it matches torch."""
    return f"Exported {result.model_id} to {result.out}. It scores within {result.difference:.0e} of torch."
