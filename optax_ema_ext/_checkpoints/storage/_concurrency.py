"""Helpers for work that mostly waits for storage."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")
_U = TypeVar("_U")
REQUESTS = 64  # The most requests that are under way at once.
_PATIENCE_AFTER_INTERRUPT = 2  # The seconds that a pool waits for its threads.


@contextlib.contextmanager
def threads(most: int) -> Iterator[concurrent.futures.Executor]:
    """A pool. After Ctrl-C it waits only briefly, since a request may have stalled."""
    pool = concurrent.futures.ThreadPoolExecutor(most)
    patience = None
    try:
        yield pool
    except KeyboardInterrupt:
        patience = _PATIENCE_AFTER_INTERRUPT
        raise
    finally:
        # `shutdown` has no timeout, but joining a thread does.
        closing = threading.Thread(target=lambda: pool.shutdown(cancel_futures=True))
        closing.start()
        closing.join(patience)


def each(fn: Callable[[_T], _U], items: Iterable[_T], most: int = 32) -> list[_U]:
    """Calls `fn` on the items in up to `most` threads. The results keep their order."""
    items = list(items)
    if len(items) < 2:
        return list(map(fn, items))
    with threads(most) as pool:
        return list(pool.map(fn, items))


class once(Generic[_T]):
    """A cached property with a lock for each object, so that it is computed once.

    In Python 3.11, `functools.cached_property` holds one lock for the whole class, so
    checkpoints would be opened one after another. In later versions it holds none.
    """

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _T:
        if instance is None:
            return self  # pyright: ignore[reportReturnType]
        name = self._compute.__name__
        lock_name = f"lock of {name}"
        attributes = vars(instance)
        with attributes.setdefault(lock_name, threading.Lock()):
            if name not in attributes:
                attributes[name] = self._compute(instance)
        attributes.pop(lock_name, None)  # A lock cannot be copied or pickled.
        return attributes[name]
