"""How far each averager ends from the float64 average of the same weights.

The weights take a random walk. An error is a share of the true average's distance to
the live weights: at 100% the average is no better than the live weights.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from absl import app, flags

import optax_ema_ext as oe
from benchmarks import contenders

STEPS = flags.DEFINE_integer("steps", 100_000, "Length of the walk.", lower_bound=16)
DECAY = flags.DEFINE_float("decay", 0.9999, "The decay.", 0, 1)
WALKS = (  # The weights' dtype, where they start, and the size of their steps.
    (jnp.float32, 0.02, 1e-4),
    (jnp.float32, 1.3, 1e-4),
    (jnp.float32, 1.3, 1e-5),
    (jnp.bfloat16, 1.3, 1e-3),
)


def ours(decay, **options):
    return contenders.ours(oe.ema_params(decay, debias=False, **options))


def one_line(decay):
    """The best simple alternative: a float32 average, moved by the difference."""
    return contenders.Contender(
        lambda params: optax.tree.cast(params, jnp.float32),
        functools.partial(jax.tree.map, lambda a, p: a + (1 - decay) * (p - a)),
    )


FIELD = {
    "ours": ours,
    "a + (1 - d) * (p - a)": one_line,
    "ours, every=16": functools.partial(ours, every=16),
    "ours, bfloat16 storage": functools.partial(ours, accumulator_dtype=jnp.bfloat16),
    "optax.incremental_update": contenders.by_hand,
    "nnx.EMA": contenders.flax_nnx,
    "Haiku": contenders.haiku,
    "torch swa_utils": contenders.torch_swa_utils,
    "ema-pytorch": contenders.torch_ema_pytorch,
}


def exact(walk, decay, debias):
    weights = (1 - decay) * decay ** np.arange(len(walk))[::-1]
    weights[0] = 0 if debias else decay ** (len(walk) - 1)
    return np.average(np.asarray(walk, np.float64), 0, weights)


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
    walks = [jnp.asarray(a + b * steps.cumsum(0), dtype) for dtype, a, b in WALKS]
    titles = (f"{jnp.dtype(dtype)} {a:g} {b:g}" for dtype, a, b in WALKS)
    print(f"{'dtype, start, step':<26}" + "".join(f"{x:>21}" for x in titles))
    for name, make in FIELD.items():
        print(f"{name:<26}", end="")
        for walk in walks:
            true = exact(walk, DECAY.value, debias=name == "Haiku")
            error = np.linalg.norm(final_average(make(DECAY.value), walk) - true)
            share = error / np.linalg.norm(np.float64(walk[-1]) - true)
            print(f"{100 * share:>20.3g}%", end="", flush=True)
        print()


if __name__ == "__main__":
    app.run(main)
