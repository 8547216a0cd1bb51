"""The parts of the API that take Flax NNX models only."""

from optax_ema_ext._nnx._batch_stats import recompute_batch_stats
from optax_ema_ext._nnx._in_place import assign_ema, use_ema
from optax_ema_ext._nnx._model_ema import ModelEMA

__all__ = ["ModelEMA", "assign_ema", "recompute_batch_stats", "use_ema"]
