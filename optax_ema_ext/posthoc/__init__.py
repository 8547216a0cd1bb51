"""Choose the averaging window after training.

`load` opens the checkpoints that a run saved, and gives a `Run` that averages them. For
any window to come out nearly exact, train with `track`, which keeps a few power
averages; `SnapshotWriter` saves those without the rest of a checkpoint.
"""

from optax_ema_ext.posthoc._run import Run, Sweep, load
from optax_ema_ext.posthoc._search import Search
from optax_ema_ext.posthoc._snapshots._writer import SnapshotWriter
from optax_ema_ext.posthoc._solver import Fit
from optax_ema_ext.posthoc._tracker import track

__all__ = ["Fit", "Run", "Search", "SnapshotWriter", "Sweep", "load", "track"]
