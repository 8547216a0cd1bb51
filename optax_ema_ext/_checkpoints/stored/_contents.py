"""What an output is to hold, and the fate of each file of the input that it is like."""

import abc
import dataclasses
import enum
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from optax_ema_ext._checkpoints.storage._concurrency import once
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.storage._team import Team
from optax_ema_ext._checkpoints.stored import _leaves
from optax_ema_ext._checkpoints.stored._leaves import Spec, Stored
from optax_ema_ext._checkpoints.stored._regions import Box, Shape
from optax_ema_ext._util._keys import Key, Tree

PROVENANCE = "optax_ema_ext"  # The key under which an output's metadata describes it.


class FileKind(enum.Enum):
    """What a file in a checkpoint's folder is. Each value describes its kind."""

    STORE = "Holds or lists the leaves. An output writes or copies those that it needs."
    COMPANION = "A config, a tokenizer or the like. Every folder gets it."
    TRAINER = "The trainer's state. A drop-in output gets it."
    OPTIMIZER = "The optimizer's state. A drop-in output with an optimizer gets it."
    SMALL_PICKLE = "The trainer's state, or a few weights. A drop-in output gets it."
    WEIGHTS = "Weights that are not averaged. No output gets them."
    UNRELATED = (
        "Hidden files, logs, metrics and other checkpoints. No output gets them."
    )


class File(NamedTuple):
    """A file in a checkpoint's folder, or a subfolder that is unrelated as a whole."""

    entry: Entry
    kind: FileKind


class Fate(enum.Enum):
    """What becomes of a file of the template in the output."""

    WRITTEN = enum.auto()
    COPIED = enum.auto()
    LEFT_OUT = enum.auto()


@dataclasses.dataclass(frozen=True)
class Contents:
    """What an output is to hold. It is modelled on one input, called its template.

    Leaves and files go by the paths that they have in the template.

    Attributes:
      tree: The output's structure. Each leaf is the template's `Stored` for it.
      specs: The shape and dtype of each array.
      unchanged: The arrays that are exactly the template's.
      provenance: What made the output, as JSON data.
      memory: The bytes that the sink may hold.
      root: The subtree of the template that `tree` is, unless `drop_in` is set.
      is_file: Whether the output is one file, and so has no companions.
      drop_in: Whether the output is to be a full copy of the template.
      optimizer: Whether such a copy includes the optimizer's files.
      dtype: The dtype that the user asked for, if any.
      overruled: The files whose fate the user has chosen.
      team: The processes that write the output. Each has a sink of its own.
    """

    tree: Tree
    specs: Mapping[Key, Spec]
    unchanged: Collection[Key]
    provenance: Mapping[str, Any]
    memory: int
    root: str | None = None
    is_file: bool = False
    drop_in: bool = False
    optimizer: bool = True
    dtype: np.dtype | None = None
    overruled: Mapping[str, Fate] = dataclasses.field(default_factory=dict)
    team: Team = dataclasses.field(default_factory=Team)

    @once
    def leaves(self) -> dict[Key, Stored]:
        """The output's leaves, by the paths that they have in the template."""
        return {leaf.key: leaf for leaf in _leaves.leaves_of(self.tree).values()}

    @once
    def texts(self) -> dict[Key, str]:
        """The leaves that are strings."""
        return {
            key: leaf.value
            for key, leaf in self.leaves.items()
            if isinstance(leaf.value, str)
        }

    def names(self, separator: str) -> dict[Key, str]:
        """The name under which the output stores each leaf. Two may not share one."""
        key_by_name: dict[str, Key] = {}
        for path, leaf in _leaves.leaves_of(self.tree).items():
            name = separator.join(path) or "params"
            if key_by_name.setdefault(name, leaf.key) != leaf.key:
                raise ValueError(
                    f"Two weights would be stored under the one name {name!r}. Use "
                    "Run.reconstruct from Python."
                )
        return {key: name for name, key in key_by_name.items()}

    def fate(self, name: str, kind: FileKind) -> Fate:
        """What becomes of a file of the template. Every format starts from this."""
        if kind is FileKind.STORE:
            return Fate.WRITTEN
        if self.is_file:
            return Fate.LEFT_OUT
        is_copied = {
            FileKind.COMPANION: True,
            FileKind.TRAINER: self.drop_in,
            FileKind.SMALL_PICKLE: self.drop_in,
            FileKind.OPTIMIZER: self.drop_in and self.optimizer,
        }
        default = Fate.COPIED if is_copied.get(kind) else Fate.LEFT_OUT
        return self.overruled.get(name, default)


class Sink(abc.ABC):
    """Takes the arrays of one result, in parts and in any order, from many threads.

    Attributes:
      wanted: The arrays to `write`, in the best order. The sink copies the others.
      chunks: The chunk shapes of the arrays that a team's processes share out. Any
        other array is wanted in one process only.
    """

    wanted: Sequence[Key]
    chunks: Mapping[Key, Shape] = MappingProxyType({})

    @abc.abstractmethod
    def write(self, key: Key, box: Box, array: np.ndarray) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """Stores the rest of this process's part."""

    def commit(self) -> None:  # noqa: B027
        """In process 0, joins the parts. No loader opens the result before this."""
