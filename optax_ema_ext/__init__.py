"""Weight averaging for optax, and label trees that match Flax NNX models.

Examples in this package assume:

>>> import jax, jax.numpy as jnp, optax
>>> from flax import nnx
>>> import optax_ema_ext as oe
"""

import importlib
from typing import TYPE_CHECKING

from optax_ema_ext._version import __version__ as __version__

if TYPE_CHECKING:
    from optax_ema_ext import compat, posthoc, schedules
    from optax_ema_ext._averaging._stateless import update_ema
    from optax_ema_ext._averaging._transforms import (
        dynamic_ema,
        ema_params,
        masked_ema,
        power_ema,
        swa,
    )
    from optax_ema_ext._labels._depths import layerwise_decay
    from optax_ema_ext._labels._labels import (
        label_fn,
        label_tree,
        mask_tree,
        wrt_filter,
    )
    from optax_ema_ext._labels._muon import muon_dimensions
    from optax_ema_ext._labels._table import label_table
    from optax_ema_ext._nnx._batch_stats import recompute_batch_stats
    from optax_ema_ext._nnx._in_place import assign_ema, use_ema
    from optax_ema_ext._nnx._model_ema import ModelEMA
    from optax_ema_ext._opt_state._changing import reset_ema, set_ema, swap_ema
    from optax_ema_ext._opt_state._metrics import ema_metrics
    from optax_ema_ext._opt_state._placement import PlacementWarning
    from optax_ema_ext._opt_state._reading import EmaInfo, ema_info, get_ema
    from optax_ema_ext._state import EmaState
    from optax_ema_ext._util._messages import UnfilledWarning
    from optax_ema_ext.posthoc._loading import load_ema, load_weights
else:
    # Names are loaded on first use: the command needs no JAX, and training needs
    # neither Flax nor file code.
    _NAMES = {
        "_opt_state._changing": ("reset_ema", "set_ema", "swap_ema"),
        "_opt_state._metrics": ("ema_metrics",),
        "_opt_state._placement": ("PlacementWarning",),
        "_opt_state._reading": ("EmaInfo", "ema_info", "get_ema"),
        "posthoc._loading": ("load_ema", "load_weights"),
        "_nnx._batch_stats": ("recompute_batch_stats",),
        "_nnx._in_place": ("assign_ema", "use_ema"),
        "_nnx._model_ema": ("ModelEMA",),
        "_state": ("EmaState",),
        "_averaging._stateless": ("update_ema",),
        "_averaging._transforms": (
            "dynamic_ema",
            "ema_params",
            "masked_ema",
            "power_ema",
            "swa",
        ),
        "_labels._depths": ("layerwise_decay",),
        "_labels._labels": (
            "label_fn",
            "label_tree",
            "mask_tree",
            "wrt_filter",
        ),
        "_util._messages": ("UnfilledWarning",),
        "_labels._muon": ("muon_dimensions",),
        "_labels._table": ("label_table",),
    }

    def __getattr__(name: str) -> object:
        if name in ("compat", "posthoc", "schedules"):
            return importlib.import_module(f"{__name__}.{name}")
        for module_name, names in _NAMES.items():
            if name in names:
                module = importlib.import_module(f"{__name__}.{module_name}")
                # Once the name is a global, Python no longer calls this function.
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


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
    "layerwise_decay",
    "load_ema",
    "load_weights",
    "mask_tree",
    "masked_ema",
    "muon_dimensions",
    "posthoc",
    "power_ema",
    "recompute_batch_stats",
    "reset_ema",
    "schedules",
    "set_ema",
    "swa",
    "swap_ema",
    "update_ema",
    "use_ema",
    "wrt_filter",
]
