"""The roles that the leaves of a checkpoint can have."""

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    WEIGHT = "weight"
    OPTIMIZER = "optimizer's state"
    STATE = "other state"
    UNCLEAR = "unclear"


class Role(NamedTuple):
    """What a leaf is, and the reason that `info` prints."""

    kind: Kind
    reason: str


MODEL = Role(Kind.WEIGHT, "part of a model")
TRAINED = Role(Kind.WEIGHT, "the optimizer keeps state for it")
SCHEDULE_FREE = Role(Kind.WEIGHT, "schedule-free's evaluation weights depend on it")
# These describe the model, so they must be the same in every input.
CODES = Role(Kind.STATE, "quantized codes")
LORA_SCALE = Role(Kind.STATE, "a LoRA's scale")
NORMALIZATION = Role(Kind.STATE, "statistics that normalize the data")
