"""Weight averaging for optax, and label trees that match Flax NNX models.

Examples in this package assume:

>>> import jax, jax.numpy as jnp, optax
>>> from flax import nnx
>>> import optax_ema_ext as oe
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from optax_ema_ext import compat, posthoc, schedules
    from optax_ema_ext._access._changing import reset_ema, set_ema, swap_ema
    from optax_ema_ext._access._metrics import ema_metrics
    from optax_ema_ext._access._placement import PlacementWarning
    from optax_ema_ext._access._reading import EmaInfo, ema_info, get_ema
    from optax_ema_ext._loading import load_ema
    from optax_ema_ext._nnx import ModelEMA, assign_ema, recompute_batch_stats, use_ema
    from optax_ema_ext._state import EmaState
    from optax_ema_ext._transforms import (
        dynamic_ema,
        ema_params,
        masked_ema,
        power_ema,
        swa,
    )
    from optax_ema_ext._tree._depths import layerwise_decay
    from optax_ema_ext._tree._labels import (
        label_fn,
        label_table,
        label_tree,
        mask_tree,
        wrt_filter,
    )
    from optax_ema_ext._tree._layers import muon_dimensions
    from optax_ema_ext._tree._messages import UnfilledWarning
else:
    # Names are loaded on first use: the command needs no JAX, and training no file
    # code.
    _MODULES = [
        "_state",
        "_transforms",
        "_tree._labels",
        "_tree._layers",
        "_tree._depths",
        "_tree._messages",
        "_access._changing",
        "_access._metrics",
        "_access._placement",
        "_access._reading",
        "_nnx",
        "_loading",
    ]

    def __getattr__(name: str) -> object:
        if name in ("compat", "posthoc", "schedules"):
            return importlib.import_module(f"{__name__}.{name}")
        for module in _MODULES if name in __all__ else ():
            if name in (found := vars(importlib.import_module(f"{__name__}.{module}"))):
                return globals().setdefault(name, found[name])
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
    "use_ema",
    "wrt_filter",
]
