"""Choose the averaging window after training.

`load` opens the checkpoints that a run saved, and gives a `Run` that averages them. For
any window to come out nearly exact, train with `track`, which keeps a few power
averages; `SnapshotWriter` saves those without the rest of a checkpoint.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from optax_ema_ext._checkpoints.following._loop import follow
    from optax_ema_ext._checkpoints.history._updating import update_history
    from optax_ema_ext._checkpoints.outputs._exporting import Export
    from optax_ema_ext._checkpoints.runs._solver import Fit
    from optax_ema_ext._checkpoints.search._trials import Search
    from optax_ema_ext._checkpoints.snapshots._writer import SnapshotWriter
    from optax_ema_ext.posthoc._run import Run, Sweep, load
    from optax_ema_ext.posthoc._tracker import track
else:
    # Names are loaded on first use: reading needs no JAX, and the tracker no file code.
    _MODULES = {
        "Export": "_checkpoints.outputs._exporting",
        "Fit": "_checkpoints.runs._solver",
        "Run": "posthoc._run",
        "Search": "_checkpoints.search._trials",
        "SnapshotWriter": "_checkpoints.snapshots._writer",
        "Sweep": "posthoc._run",
        "follow": "_checkpoints.following._loop",
        "load": "posthoc._run",
        "track": "posthoc._tracker",
        "update_history": "_checkpoints.history._updating",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"optax_ema_ext.{_MODULES[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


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
