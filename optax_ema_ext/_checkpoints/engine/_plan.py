"""What to compute, as plain data."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.stored._checkpoint import View
from optax_ema_ext._checkpoints.stored._leaves import Spec
from optax_ema_ext._checkpoints.stored._regions import Box
from optax_ema_ext._util._keys import Key

# The default bytes for a pass. Remote inputs, or several results, get the larger limit.
_SMALL_MEMORY = 2**28
_LARGE_MEMORY = 2**30


class Mix(NamedTuple):
    """How one leaf of one result is made.

    Attributes:
      base: The index of the last input that the result uses.
      weights: The weight of each input, by index. With none, the base is copied.
    """

    base: int
    weights: Mapping[int, float]


class Plan(NamedTuple):
    """One pass over some inputs, which gives one or more results.

    Attributes:
      inputs: The inputs, oldest first, by the paths that the last one stores.
      specs: The shape and dtype of each leaf of a result.
      results: For each result, the `Mix` of each leaf.
      compared: The inputs that may be of another model or run, by index, with
        their largest share in any result. They are compared with the last input.
      memory: The bytes that the user allows, or None for the default.
      constants: The leaves that must be equal in those inputs, and what each is.
      strict: Whether inputs that must not be averaged are an error, or a warning.
      observer: Sees each piece of a result as it is written, from any thread.
    """

    inputs: Sequence[View]
    specs: Mapping[Key, Spec]
    results: Sequence[Mapping[Key, Mix]]
    compared: Mapping[int, float]
    memory: int | None = None
    constants: Mapping[Key, str] = MappingProxyType({})
    strict: bool = True
    observer: Callable[[Key, Box, np.ndarray], object] | None = None

    @property
    def is_remote(self) -> bool:
        return any(_storage.is_remote(view.checkpoint.path) for view in self.inputs)

    @property
    def room(self) -> int:
        """The bytes for the tasks that are under way. A sink may hold as many again."""
        needs_more = self.is_remote or len(self.results) > 1
        default = _LARGE_MEMORY if needs_more else _SMALL_MEMORY
        return (self.memory or default) // 2


def copying(view: View, specs: Mapping[Key, Spec]) -> Plan:
    """The plan that copies the arrays of one input."""
    copies = dict.fromkeys(specs, Mix(base=0, weights={}))
    return Plan(inputs=[view], specs=specs, results=[copies], compared={})
