"""The failures that end a command with one message and no traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path


class ClickcrossError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1


class InputError(ClickcrossError):
    """The user's files, config or arguments are wrong; a retry cannot help."""

    exit_code = 2


class DamagedFile(InputError):
    """A stored file no longer holds what was written to it."""

    def __init__(self, path: Path, remedy: str = "Restore it from a backup.") -> None:
        super().__init__(path, remedy)
        self.path = path
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.path} is damaged or missing. {self.remedy}"


class NeedsAttention(ClickcrossError):
    """The pipeline stopped itself, and a person must decide how to continue."""

    exit_code = 3


def is_storage_fault(error: BaseException) -> bool:
    """Returns whether the disk or the network failed, so that a retry may help.

    Arrow also raises OSError for bytes that it cannot decode, but a plain one with no error number.
    """
    return isinstance(error, OSError) and bool(type(error) is not OSError or error.errno or error.__cause__)


@contextmanager
def reading_stored(path: Path, *remedy: str) -> Iterator[None]:
    """Wraps the reading of a file that clickcross wrote. Raises `DamagedFile` if it is missing or unreadable."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        if is_storage_fault(error) and not isinstance(error, FileNotFoundError):
            raise
        raise DamagedFile(path, *remedy) from error


@contextmanager
def needing_full_install() -> Iterator[None]:
    """Raises `InputError` if the block fails to import a module because only the light install is there."""
    try:
        yield
    except ModuleNotFoundError as error:
        if find_spec("pyspark") or not error.name:
            raise
        raise InputError(
            f"This needs the package {error.name.partition('.')[0]}, and the light install only runs "
            "`serve --model EXPORT`. For the rest, install clickcross whole: in a clone, pip install ."
        ) from None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence to follow an unknown name: the nearest choice, or else the list of choices."""
    known = list(choices)
    if close := get_close_matches(word, known, n=1):
        return f"Did you mean {close[0]!r}?"
    more = f" and {len(known) - 12} more" if len(known) > 12 else ""
    return f"Choose from: {', '.join(known[:12])}{more}."


def require_format(what: str, found: int, supported: int) -> None:
    """Raises `InputError` if a stored format's version is newer than this release supports."""
    if found > supported:
        raise InputError(
            f"{what} has format version {found}, but this clickcross reads up to {supported}. "
            "Upgrade clickcross."
        )
