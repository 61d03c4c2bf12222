"""The failures that end a command with one message and no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class ClickcrossError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1


class InputError(ClickcrossError):
    """The user's files, config or arguments are wrong; a retry cannot help."""

    exit_code = 2


class NeedsAttention(ClickcrossError):
    """The pipeline stopped itself, and a person must decide how it goes on."""

    exit_code = 3


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows an unknown name: the nearest choice, or else the choices."""
    known = list(choices)
    if close := get_close_matches(word, known, n=1):
        return f"Did you mean {close[0]!r}?"
    more = f" and {len(known) - 12} more" if len(known) > 12 else ""
    return f"Choose from: {', '.join(known[:12])}{more}."


def require_format(what: str, found: int, supported: int) -> None:
    if found > supported:
        raise InputError(
            f"{what} has format version {found}, but this clickcross reads up to {supported}. "
            "Upgrade clickcross."
        )
