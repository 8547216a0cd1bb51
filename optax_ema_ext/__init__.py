"""Weight averaging for optax, and label trees that match Flax NNX models.

Examples in this package assume:

>>> import jax, jax.numpy as jnp, optax
>>> from flax import nnx
>>> import optax_ema_ext as oe
"""

import importlib
from typing import TYPE_CHECKING

from optax_ema_ext import compat, schedules
from optax_ema_ext._access._changing import reset_ema, set_ema, swap_ema
from optax_ema_ext._access._metrics import ema_metrics
from optax_ema_ext._access._placement import PlacementWarning
from optax_ema_ext._access._reading import EmaInfo, ema_info, get_ema
from optax_ema_ext._nnx import ModelEMA, assign_ema, recompute_batch_stats, use_ema
from optax_ema_ext._state import EmaState
from optax_ema_ext._transforms import (
    dynamic_ema,
    ema_params,
    masked_ema,
    power_ema,
    swa,
)
from optax_ema_ext._tree._labels import label_fn, label_table, label_tree, mask_tree
from optax_ema_ext._tree._messages import UnfilledWarning

if TYPE_CHECKING:
    from optax_ema_ext import posthoc
    from optax_ema_ext._loading import load_ema
else:

    def __getattr__(name: str) -> object:
        # These are loaded on first use, because training does not need their imports.
        if name == "load_ema":
            return importlib.import_module(f"{__name__}._loading").load_ema
        if name == "posthoc":
            return importlib.import_module(f"{__name__}.posthoc")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "EmaInfo",
    "EmaState",
    "ModelEMA",
    "PlacementWarning",
    "UnfilledWarning",
    "assign_ema",
    "compat",
    "dynamic_ema",
    "ema_info",
    "ema_metrics",
    "ema_params",
    "get_ema",
    "label_fn",
    "label_table",
    "label_tree",
    "load_ema",
    "mask_tree",
    "masked_ema",
    "posthoc",
    "power_ema",
    "recompute_batch_stats",
    "reset_ema",
    "schedules",
    "set_ema",
    "swa",
    "swap_ema",
    "use_ema",
]
