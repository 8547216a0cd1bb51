"""NNX's graph functions, in the mode that allows tied weights whatever the default."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

from flax import nnx

_P = ParamSpec("_P")
_T = TypeVar("_T")
# Flax 0.12.0 has no other mode.
_set_mode = getattr(nnx, "set_graph_mode", contextlib.nullcontext)


def in_graph_mode(fn: Callable[_P, _T]) -> Callable[_P, _T]:
    @functools.wraps(fn)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with _set_mode(True):
            return fn(*args, **kwargs)

    return call


state = in_graph_mode(nnx.state)
split = in_graph_mode(nnx.split)
clone = in_graph_mode(nnx.clone)


@in_graph_mode
def nodes(module: nnx.Module) -> list[tuple[tuple[Hashable, ...], object]]:
    """Each node once, with the path under which a State has it."""
    return list(nnx.iter_graph(module))
