"""Choose the averaging window after training.

`load` opens the checkpoints that a run saved, and gives a `Run` that averages them. For
any window to come out nearly exact, train with `track`, which keeps a few power
averages; `SnapshotWriter` saves those without the rest of a checkpoint.
"""

import importlib
from typing import TYPE_CHECKING

from optax_ema_ext.posthoc._run import Run, Sweep, load
from optax_ema_ext.posthoc._search import Search
from optax_ema_ext.posthoc._solver import Fit
from optax_ema_ext.posthoc._tracker import track

if TYPE_CHECKING:
    from optax_ema_ext.posthoc._snapshots._writer import SnapshotWriter
else:

    def __getattr__(name: str) -> object:
        # It is loaded on first use, because it imports Orbax and reading does not.
        if name == "SnapshotWriter":
            writer = importlib.import_module(f"{__name__}._snapshots._writer")
            return writer.SnapshotWriter
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["Fit", "Run", "Search", "SnapshotWriter", "Sweep", "load", "track"]
