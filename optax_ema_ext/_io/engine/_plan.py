"""What to compute, as plain data."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from optax_ema_ext._io._checkpoint import Spec, View
from optax_ema_ext._tree._keys import Key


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
      inputs: The inputs, oldest first, with the paths that the results have.
      specs: The shape and dtype of each leaf of a result.
      results: For each result, the `Mix` of each leaf.
      compared: The inputs that may be quantized or of an unrelated run, by index, with
        their largest share in any result. They are compared with the last input.
    """

    inputs: Sequence[View]
    specs: Mapping[Key, Spec]
    results: Sequence[Mapping[Key, Mix]]
    compared: Mapping[int, float]


def copying(view: View, specs: Mapping[Key, Spec]) -> Plan:
    """The plan that copies the arrays of one input."""
    return Plan([view], specs, [dict.fromkeys(specs, Mix(0, {}))], {})
