"""The names of a model's outputs, which are the same in the scorer, the server, scored files and ONNX."""

from collections.abc import Iterable

CLICK_OUTPUT = "p_click"


def output_names(labels: Iterable[str]) -> list[str]:
    """Returns the output of the click, and then that of each of these further labels."""
    return [CLICK_OUTPUT, *(f"p_{label}" for label in labels)]
