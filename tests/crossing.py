"""States that one stack saves, and that another restores and trains on.

    python -m tests.crossing save FOLDER       # On an old stack.
    python -m tests.crossing restore FOLDER    # On the newest.

It saves in every way that the stack has.
"""

import pathlib
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np

import optax_ema_ext as oe
from tests import common, models
from tests.features import flax, nnx, ocp

PARAMS = {"layers": [jnp.zeros(2), jnp.zeros(2, jnp.bfloat16)], "live": jnp.zeros(2)}
TX = common.with_sgd(
    oe.ema_params(0.5, every=2, mask="layers"), oe.swa(name="mean"), oe.posthoc.track()
)


def nnx_objects():
    model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, common.with_sgd(oe.swa()), wrt=nnx.Param)
    return {"model": model, "optimizer": optimizer, "ema": oe.ModelEMA(model, oe.swa())}


def nnx_state(objects):
    return {name: models.own_state(x) for name, x in objects.items()}


def nnx_climb(model, optimizer, ema):
    models.update(optimizer, model, common.full_like(nnx.state(model, nnx.Param), -1))
    ema.update(model)


def save(folder):
    folder.mkdir()
    state, _ = common.climb(TX, PARAMS, 3)
    (folder / "pickle").write_bytes(pickle.dumps(jax.device_get(state)))
    if flax:
        (folder / "msgpack").write_bytes(flax.serialization.to_bytes(state))
        ocp.PyTreeCheckpointer().save(folder / "orbax", state)
    if nnx:
        objects = nnx_objects()
        for _ in range(3):
            nnx_climb(**objects)
        ocp.PyTreeCheckpointer().save(folder / "nnx", nnx_state(objects))


def check_plain(path):
    if path.name == "pickle":
        state = pickle.loads(path.read_bytes())
    elif path.name == "msgpack":
        state = flax.serialization.from_bytes(TX.init(PARAMS), path.read_bytes())
    else:
        state = ocp.StandardCheckpointer().restore(path, TX.init(PARAMS))
        np.testing.assert_array_equal(oe.load_ema(path)["layers"], 2)
    state, _ = common.climb(TX, common.full_like(PARAMS, 3), 1, state)
    np.testing.assert_allclose(oe.get_ema(state)["layers"], 3.6, rtol=1e-6)
    np.testing.assert_allclose(oe.get_ema(state, name="mean")["live"], 2.5, rtol=1e-6)
    assert oe.ema_info(state, name="power_0.1").step == 4


def check_nnx(path):
    objects = nnx_objects()
    nnx.update(objects, ocp.StandardCheckpointer().restore(path, nnx_state(objects)))
    nnx_climb(**objects)
    for name in ("optimizer", "ema"):
        averaged = oe.get_ema(objects[name], objects["model"])
        np.testing.assert_allclose(averaged.bias[...], 2.5, rtol=1e-6)


def restore(folder):
    paths = sorted(folder.iterdir())
    assert paths
    for path in paths:
        (check_nnx if path.name == "nnx" else check_plain)(path)
    print(f"jax {jax.__version__} trains on from: {', '.join(x.name for x in paths)}.")


if __name__ == "__main__":
    {"save": save, "restore": restore}[sys.argv[1]](pathlib.Path(sys.argv[2]).resolve())
