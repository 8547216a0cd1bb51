"""How far each averager ends from the float64 average of the same weights.

The weights take a random walk from 1.3. An error is a share of the true average's
distance to the live weights: at 100% the average is no better than the live weights.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from absl import app, flags

import optax_ema_ext as oe
from benchmarks import contenders

STEPS = flags.DEFINE_integer("steps", 100_000, "Length of the walk.", lower_bound=16)
DECAYS = (0.999, 0.9999, 0.99999, None)  # None is the plain mean.


def ours(decay, **options):
    tx = oe.ema_params(decay, debias=False, **options) if decay else oe.swa(**options)
    return contenders.ours(tx)


def by_hand(decay):
    def mean(state, params):
        return state[0] + 1, optax.incremental_update(params, state[1], 1 / state[0])

    if decay:
        return contenders.by_hand(decay)
    return contenders.Contender(lambda params: (1.0, params), mean, lambda s: s[1])


FIELD = {
    "ours": ours,
    "ours, every=16": lambda decay: ours(decay, every=16),
    "ours, bfloat16 storage": lambda decay: ours(decay, accumulator_dtype=jnp.bfloat16),
    "optax.incremental_update": by_hand,
    "nnx.EMA": lambda decay: decay and contenders.flax_nnx(decay),
    "Haiku": lambda decay: decay and contenders.haiku(decay),
    "torch swa_utils": contenders.torch_swa_utils,
    "ema-pytorch": lambda decay: decay and contenders.torch_ema_pytorch(decay),
}


def exact(walk, decay, debias):
    walk = np.asarray(walk, np.float64)
    if decay is None:
        return walk[1:].mean(0)
    weights = (1 - decay) * decay ** np.arange(len(walk))[::-1]
    weights[0] = 0 if debias else decay ** (len(walk) - 1)
    return np.average(walk, 0, weights)


def final_average(contender, walk):
    if not contender.is_torch:
        state = jax.lax.fori_loop(
            1,
            len(walk),
            lambda n, state: contender.update(state, {"w": walk[n]}),
            contender.init({"w": walk[0]}),
        )
        return np.asarray(contender.read(state)["w"], np.float64)
    module, values = (contenders.to_torch({"w": x}) for x in (walk[0], walk[1:]))
    state = contender.init(module)
    for value in values.w.data:
        module.w.data = value
        contender.update(state, module)
    return contender.read(state).w.detach().to("cpu", torch.float64).numpy()


def main(_):
    steps = np.random.default_rng(0).normal(size=(STEPS.value + 1, 64))
    for dtype, size in ((jnp.float32, 1e-5), (jnp.bfloat16, 1e-3)):
        walk = jnp.asarray(1.3 + size * steps.cumsum(0), dtype)
        title = f"{walk.dtype}, steps of {size:g}"
        print(f"\n{title:<28}" + "".join(f"{d or 'mean':>10}" for d in DECAYS))
        for name, make in FIELD.items():
            print(f"{name:<28}", end="")
            for decay in DECAYS:
                cell = "-"
                if contender := make(decay):
                    true = exact(walk, decay, debias=name == "Haiku")
                    error = np.linalg.norm(final_average(contender, walk) - true)
                    share = error / np.linalg.norm(np.float64(walk[-1]) - true)
                    cell = f"{100 * share:.3g}%"
                print(f"{cell:>10}", end="", flush=True)
            print()


if __name__ == "__main__":
    app.run(main)
