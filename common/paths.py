"""Files on a local disk or on S3. A path on S3 is a `UPath`, which is used wherever a `Path` is."""

import ctypes
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, cast
from uuid import uuid4

from clickcross.common.errors import ClickcrossError, InputError

# Checks that run before this process changes anything on S3. Each raises if the write lock has been lost.
write_checks: list[Callable[[], None]] = []
# The flag of Linux's `sync_file_range` that starts a write and does not wait.
SYNC_FILE_RANGE_WRITE = 2


def cache_folder() -> Path:
    """Returns the folder for downloads and builds, which is outside any checkout or warehouse."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "clickcross"


def is_url(path: object) -> bool:
    """Returns whether a path's text has a scheme, such as s3://."""
    return "://" in str(path)


def is_remote(path: Path) -> bool:
    """Returns whether the path is on S3."""
    return not isinstance(path, Path)


def parse_path(spelled: str | Path, base: Path = Path()) -> Path:
    """Returns the path that a user wrote: a local one, relative to `base`, or one on S3.

    Raises:
        InputError: The scheme is not S3's, or the bucket, the keys or the s3 extra are missing.
        ClickcrossError: S3 cannot be reached.
    """
    if not is_url(spelled):
        return base / Path(spelled).expanduser()
    scheme, _, rest = str(spelled).partition("://")
    if scheme.lower() not in ("s3", "s3a") or not rest.partition("/")[0]:
        raise InputError(f"{spelled} is neither a local path nor one on S3, as in s3://bucket/folder.")
    _require_bucket(rest.partition("/")[0])
    return _on_s3(rest)


def _on_s3(key: str) -> Path:
    from upath import UPath

    # No caches: other machines write here too, and Parquet reads exactly the bytes that it needs.
    url = "s3://" + "/".join(filter(None, key.split("/")))
    return cast(Path, UPath(url, use_listings_cache=False, default_cache_type="none"))


@cache
def _require_bucket(bucket: str) -> None:
    """Checks that the bucket exists. Otherwise a wrong name would look like an empty warehouse."""
    try:
        from botocore import exceptions

        store_of(_on_s3(bucket)).call_s3("head_bucket", Bucket=bucket)
    except ImportError:
        raise InputError(f"s3://{bucket} needs the s3 extra: in a clone, pip install '.[s3]'") from None
    except PermissionError:
        # A role may have access to only some of its folders.
        return
    except (FileNotFoundError, exceptions.ParamValidationError):
        raise InputError(f"There is no bucket s3://{bucket}.") from None
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise InputError(
            f"s3://{bucket} needs keys: set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        ) from None
    except exceptions.BotoCoreError as error:
        raise ClickcrossError(f"s3://{bucket} cannot be reached: {error}") from None


def store_of(path: Path) -> Any:
    """Returns a remote path's fsspec file system."""
    return cast(Any, path).fs


def check_can_write() -> None:
    """Runs the checks in `write_checks`. Call it before changing anything on S3."""
    for check in write_checks:
        check()


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yields a local path at which to write a new file or folder. For S3, it is uploaded when the block ends."""
    if not is_remote(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="clickcross-") as scratch:
        yield (draft := Path(scratch, path.name))
        check_can_write()
        for file in files_under(draft):
            store_of(path).put_file(str(file), str(path.parent / file.relative_to(scratch).as_posix()))


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Like `writing`, but the result appears only if the block succeeds. On S3 a folder appears file by file."""
    with writing(path) as target:
        draft = target.with_name(f".draft-{uuid4().hex[:8]}-{path.name}")
        try:
            yield draft
            sync([] if draft.is_symlink() else [draft, *draft.rglob("*")])
            draft.replace(target)
            sync([target.parent])
        finally:
            remove(draft)


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yields a file to write, which appears only if the block succeeds. To S3 it streams, with no local copy."""
    if not is_remote(path):
        with atomically(path) as draft, draft.open("wb") as file:
            yield file
        return
    upload = store_of(path).open(str(path), "wb", autocommit=False)
    try:
        with upload:
            yield upload
        check_can_write()
    except BaseException:
        with suppress(OSError):
            upload.discard()
        raise
    upload.commit()


def sync(paths: Iterable[Path]) -> None:
    """Flushes files and folders to the disk, so that a power cut cannot undo what a commit relies on."""
    for path in (path for path in paths if not is_remote(path)):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network file systems cannot flush a folder.
            if error.errno != errno.EINVAL:
                raise
        finally:
            os.close(descriptor)


def start_sync(path: Path) -> None:
    """Has Linux begin to flush a file, without waiting for it, so that a later `sync` has little left to do."""
    if sys.platform == "linux" and not is_remote(path):
        with path.open("rb") as file:
            # From byte 0, and with no length to the end. `sync` reports any failure.
            ctypes.CDLL(None).sync_file_range(
                file.fileno(), ctypes.c_int64(0), ctypes.c_int64(0), SYNC_FILE_RANGE_WRITE
            )


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 text file atomically."""
    with atomically(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def local_copy(path: Path) -> Iterator[Path]:
    """Yields the path itself if it is local, and otherwise that of a temporary download."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="clickcross-") as scratch:
        store_of(path).get_file(str(path), str(copy := Path(scratch, path.name)))
        yield copy


def copy_file(source: Path, target: Path) -> None:
    """Copies a file atomically. Either path may be on S3."""
    with local_copy(source) as local, atomically(target) as draft:
        shutil.copyfile(local, draft)


def children(folder: Path, pattern: str = "*") -> list[Path]:
    """Returns the entries of a folder that match the pattern; none if there is no such folder.

    Unlike a glob, it raises if the listing fails.
    """
    with suppress(FileNotFoundError, NotADirectoryError):
        found = map(_on_s3, store_of(folder).ls(str(folder))) if is_remote(folder) else folder.iterdir()
        return [path for path in found if path != folder and fnmatchcase(path.name, pattern)]
    return []


def files_under(path: Path) -> list[Path]:
    """Returns the file itself, or every file below the folder."""
    if is_remote(path):
        return [_on_s3(key) for key in store_of(path).find(str(path))]
    return [entry for entry in [path, *path.rglob("*")] if entry.is_file()]


def move_folder(source: Path, target: Path, last: str) -> None:
    """Moves a folder over the target. S3 cannot rename, so the file named `last` is copied last, to mark the end."""
    remove(target)
    if not is_remote(source):
        sync([source, *source.rglob("*")])
        source.rename(target)
        sync([target.parent])
        return
    for file in sorted(files_under(source), key=lambda file: file.name == last):
        check_can_write()
        store_of(source).cp_file(str(file), str(target) + str(file).removeprefix(str(source)))
    remove(source)


def remove(path: Path) -> None:
    """Deletes a file or a folder, if it exists."""
    if is_remote(path):
        check_can_write()
        # One by one, since the call for several would read a name as a glob.
        for file in files_under(path):
            store_of(path).rm_file(str(file))
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
