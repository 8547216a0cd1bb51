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
    if memory is not None and not _is_a_size(memory):
        raise ValueError(
            f"`memory` must be a number of bytes, such as 2 * 10**9; got {memory!r}."
        )
    return Options(
        root=root,
        include=_globs("include", include),
        exclude=_globs("exclude", exclude),
        strict=strict,
        memory=None if memory is None else int(memory),
    )


def _is_a_size(memory: int) -> bool:
    return isinstance(memory, numbers.Real) and 1 <= memory < 2**63


def _globs(name: str, given: Any) -> Sequence[str]:
    """The globs in the argument `name`, which may be None, one glob or several."""
    if given is None:
        return ()
    globs = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(
            f"`{name}` must be a glob such as 'params/head', or a list of globs; got "
            f"{given!r}."
        )
    return tuple(globs)
