"""Helpers for work that mostly waits for storage."""

import concurrent.futures
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")
_U = TypeVar("_U")
REQUESTS = 64  # The most requests that are under way at once.


def each(fn: Callable[[_T], _U], items: Iterable[_T], most: int = 32) -> list[_U]:
    """Calls `fn` on the items in up to `most` threads. The results keep their order."""
    items = list(items)
    if len(items) < 2:
        return list(map(fn, items))
    with concurrent.futures.ThreadPoolExecutor(most) as pool:
        return list(pool.map(fn, items))


class once(Generic[_T]):
    """A cached property that several threads can compute for different objects.

    In Python 3.11, `functools.cached_property` holds one lock for the whole class, so
    checkpoints would be opened one after another.
    """

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _T:
        if instance is None:
            return self  # pyright: ignore[reportReturnType]
        return vars(instance).setdefault(
            self._compute.__name__, self._compute(instance)
        )
