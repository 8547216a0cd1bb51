"""A stored mean, as a point that an average can read."""

from collections.abc import Mapping
from typing import NoReturn

import numpy as np
from etils import epath

from optax_ema_ext._checkpoints import formats
from optax_ema_ext._checkpoints.formats._unsupported import Unsupported
from optax_ema_ext._checkpoints.history._manifest import Manifest
from optax_ema_ext._checkpoints.rules._options import Options
from optax_ema_ext._checkpoints.rules._roles import Kind, Role
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.storage._concurrency import once
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored._checkpoint import Unreadable
from optax_ema_ext._checkpoints.stored._leaves import Spec
from optax_ema_ext._util._keys import Key

MISSING = (
    "is missing, so the history is damaged. Restore that mean from a copy; windows "
    "that do not need it still work."
)


class _Missing(Unsupported):
    """A mean that the manifest names, and that is not in the folder."""

    def _read_tree(self) -> NoReturn:
        raise Unreadable(self.path, MISSING)


class Mean(Point):
    """A stored mean. It has the roles and the dtypes of the run's checkpoints.

    Attributes:
      steps: The steps that it holds.
      is_missing: Whether its files are gone. Then reading it names the damage.
    """

    is_the_trainers = False
    is_vetted = True  # Its steps were compared as they entered.
    has_known_order = True

    def __init__(
        self, folder: epath.Path, name: str, manifest: Manifest, options: Options
    ) -> None:
        self.steps = manifest.means[name]
        self._dtypes = manifest.dtypes
        checkpoint = formats.identify(Entry(folder / name, is_dir=True))
        self.is_missing = isinstance(checkpoint, Unsupported)
        if self.is_missing:
            checkpoint = _Missing(Entry(folder / name, is_dir=False))
        options = options._replace(include=(), exclude=())
        super().__init__(self.steps[-1], checkpoint, options)

    def check_drop_in(self) -> None:
        raise ValueError(
            "A drop-in output is a copy of the trainer's checkpoint, and step "
            f"{self.step} is left only in the history. Leave out --drop_in, or end at "
            "a step that the run has."
        )

    @once
    def specs(self) -> Mapping[Key, Spec]:
        stored = self.checkpoint.view(self.checkpoint.leaves).specs
        return {
            key: Spec(spec.shape, np.dtype(self._dtypes.get(key, spec.dtype)))
            for key, spec in stored.items()
        }

    @once
    def found_roles(self) -> dict[Key, Role]:
        weight = Role(Kind.WEIGHT, "the history averages it")
        other = Role(Kind.STATE, "the history copies it")
        return {
            key: weight if key in self._dtypes else other
            for key in self.checkpoint.leaves
        }
