"""The options with which a run is opened."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

Globs = str | Sequence[str] | None


class Options(NamedTuple):
    """The arguments of `posthoc.load`."""

    root: str | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    strict: bool = True
    memory: int | None = None


def checked(
    root: str | None, include: Globs, exclude: Globs, strict: bool, memory: int | None
) -> Options:
    """Checks the arguments of `load`."""
    if root is not None and not isinstance(root, str):
        raise TypeError(f"`root` must be a path such as 'state/params'; got {root!r}.")
    if memory is not None and not (
        isinstance(memory, numbers.Real) and 1 <= memory < 2**63
    ):
        raise ValueError(
            f"`memory` must be a number of bytes, such as 2 * 10**9; got {memory!r}."
        )
    globs = _globs("include", include), _globs("exclude", exclude)
    return Options(root, *globs, strict, memory and int(memory))


def _globs(name: str, given: Any) -> Sequence[str]:
    globs = given if isinstance(given, list | tuple) else [given] * (given is not None)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(
            f"`{name}` must be a glob such as 'params/head', or a list of globs; got "
            f"{given!r}."
        )
    return tuple(globs)
