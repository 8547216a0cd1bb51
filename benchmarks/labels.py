"""The time to label a model of 2,000 layers, over that for 200.

python -m benchmarks.labels
"""

import timeit

import jax
from flax import nnx

import optax_ema_ext as oe


def jobs(depth):
    # Flax takes quadratic time to build many layers under one eval_shape.
    layer = nnx.eval_shape(lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    model = nnx.Dict(blocks=nnx.List(nnx.clone(layer) for _ in range(depth)))
    params, wrt = nnx.state(model), oe.wrt_filter(model, exclude="blocks/0")
    tx = oe.layerwise_decay(model, 0.999, layers="blocks")
    return {
        "mask_tree, by Module type": lambda: oe.mask_tree(model, nnx.Linear),
        "wrt_filter": lambda: oe.wrt_filter(model, exclude="blocks/0"),
        "nnx.state with that filter": lambda: nnx.state(model, wrt),
        "muon_dimensions": lambda: oe.muon_dimensions(model),
        "layerwise_decay": lambda: oe.layerwise_decay(model, 0.999, layers="blocks"),
        "tracing its update": lambda: jax.eval_shape(
            lambda x: tx.update(x, ()), params
        ),
    }


if __name__ == "__main__":
    for (name, small), large in zip(
        jobs(200).items(), jobs(2000).values(), strict=True
    ):
        one, ten = (min(timeit.repeat(x, number=1, repeat=5)) for x in (small, large))
        print(f"{name}: {ten:.2f} s, {ten / one:.1f} times as long")
