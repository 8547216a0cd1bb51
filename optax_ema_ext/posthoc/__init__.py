"""Choose the averaging window after training.

`track` keeps a few power averages, `SnapshotWriter` saves them a few dozen times a
run, and `load` gives a `Run` that rebuilds any other average from the snapshots.
"""

from optax_ema_ext.posthoc._run import Run, Sweep, load
from optax_ema_ext.posthoc._solver import Fit
from optax_ema_ext.posthoc._tracker import track
from optax_ema_ext.posthoc._writer import SnapshotWriter

__all__ = ["Fit", "Run", "SnapshotWriter", "Sweep", "load", "track"]
