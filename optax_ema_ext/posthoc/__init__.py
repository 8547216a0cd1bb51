"""Choose the averaging window after training.

`load` opens the checkpoints that a run saved, and gives a `Run` that averages them. For
any window to come out nearly exact, train with `track`, which keeps a few power
averages; `SnapshotWriter` saves those without the rest of a checkpoint.
"""

import importlib
from typing import TYPE_CHECKING

from optax_ema_ext.posthoc._exporting import Export
from optax_ema_ext.posthoc._history._following import follow
from optax_ema_ext.posthoc._history._updating import update_history
from optax_ema_ext.posthoc._run import Run, Sweep, load
from optax_ema_ext.posthoc._searching._trials import Search
from optax_ema_ext.posthoc._solver import Fit

if TYPE_CHECKING:
    from optax_ema_ext.posthoc._snapshots._writer import SnapshotWriter
    from optax_ema_ext.posthoc._tracker import track
else:
    # These are loaded on first use, because they import JAX and reading does not.
    _MODULES = {"SnapshotWriter": "_snapshots._writer", "track": "_tracker"}

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


__all__ = [
    "Export",
    "Fit",
    "Run",
    "Search",
    "SnapshotWriter",
    "Sweep",
    "follow",
    "load",
    "track",
    "update_history",
]
