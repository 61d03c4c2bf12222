"""The cache of compiled kernels, in an install that cannot be written."""

import errno
import sys
import tempfile
from importlib import import_module

import pytest
from numba.core import caching, config

SOURCE = """
from clickcross.common.kernels import kernel

@kernel
def double(value):
    return 2 * value
"""


@pytest.fixture
def cache_hits(tmp_path, monkeypatch):
    """Imports and calls a kernel afresh, and returns whether it came from a cache."""
    (tmp_path / "doubling.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(config, "CACHE_DIR", "")

    def call():
        double = import_module("doubling").double
        assert double(21) == 42
        del sys.modules["doubling"]
        return bool(double.stats.cache_hits)

    return call


def make_read_only(monkeypatch):
    """Permissions would not stop root."""

    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    monkeypatch.setattr(caching.IndexDataCacheFile, "save", refuse)
    monkeypatch.setattr(caching.UserWideCacheLocator, "ensure_cache_path", refuse)


def test_a_warm_cache_is_read_where_nothing_can_be_written(cache_hits, monkeypatch):
    assert not cache_hits()
    make_read_only(monkeypatch)
    assert cache_hits()


def test_with_no_cache_and_nowhere_to_write_a_kernel_still_compiles(cache_hits, monkeypatch):
    make_read_only(monkeypatch)
    assert [cache_hits(), cache_hits()] == [False, False]
