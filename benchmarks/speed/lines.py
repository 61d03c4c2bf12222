"""A line of the table of comparisons."""

from typing import NamedTuple

HEADER = "| work | clickcross | peer | ratio | target |\n|---|---|---|---|---|"


class Line(NamedTuple):
    """One comparison. A ratio above 1 means that clickcross is faster."""

    work: str
    ours: str
    peer: str
    ratio: float | None
    target: float | None

    def __str__(self) -> str:
        ratio = "" if self.ratio is None else f"{self.ratio:.2f}x"
        missed = self.ratio and self.target and self.ratio < self.target
        target = "" if self.target is None else f"{self.target:g}x"
        if missed:
            target += ", **missed**"
        return f"| {self.work} | {self.ours} | {self.peer} | {ratio} | {target} |"


def timed(
    work: str,
    ours: float,
    peer: str,
    peer_seconds: float,
    target: float | None,
    notes: tuple[str, str] = ("", ""),
) -> Line:
    """Returns the line for two times in seconds."""

    def formatted(seconds: float) -> str:
        return f"{seconds:.1f} s" if seconds > 0.1 else f"{seconds * 1000:.2f} ms"

    return Line(
        work,
        formatted(ours) + notes[0],
        f"{peer}: {formatted(peer_seconds)}{notes[1]}",
        peer_seconds / ours,
        target,
    )


def rated(work: str, ours: float, peer: str, peer_rate: float, target: float | None, note: str = "") -> Line:
    """Returns the line for two rates in rows a second."""
    return Line(work, f"{ours:,.0f} rows/s{note}", f"{peer}: {peer_rate:,.0f}", ours / peer_rate, target)
