"""The parts of the API that take Flax NNX models only."""

from optax_ema_ext._tree import _releases

_releases.require_nnx()
