"""Compiles functions with Numba, and caches their machine code beside the source.

Numba's own cache must be writable even to be read, and loads the whole compiler before it reads anything.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching
from numba.core.runtime import rtsys


class _ReadOnlyLocator(caching.InTreeCacheLocator):
    """The folder beside the source, whether or not it can be written."""

    def ensure_cache_path(self) -> None:
        pass


class _WarmLocator(caching.InTreeCacheLocator):
    """The folder beside the source if it holds compiled code, as it does after a warm-up in an image's build."""

    def ensure_cache_path(self) -> None:
        if not any(Path(self.get_cache_path()).glob("*.nbi")):
            raise FileNotFoundError(self.get_cache_path())


class _Locators(caching.CompileResultCacheImpl):
    _locator_classes = (
        caching.UserProvidedCacheLocator,
        caching.InTreeCacheLocator,
        _WarmLocator,
        caching.UserWideCacheLocator,
        _ReadOnlyLocator,
    )


class _Cache(caching.FunctionCache):
    _impl_class = _Locators

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Compiled code needs only the runtime. If there is none, compiling loads the rest.
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Returns the function compiled on its first call, to run without the GIL. `options` are Numba's."""
    compiled = numba.njit(nogil=True, **options)(function)
    compiled._cache = _Cache(function)
    return compiled
