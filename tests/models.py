"""Small NNX models, and calls that work on every release of NNX.

It can be imported without NNX, by a file in which only some tests need that.
"""

import jax
import jax.numpy as jnp
import numpy as np

from tests.features import flax, nnx

Module = nnx.Module if nnx else object


class MLP(Module):
    def __init__(self, seed=0, dtype=jnp.float32):
        rngs = nnx.Rngs(seed)
        self.linear1 = nnx.Linear(3, 4, param_dtype=dtype, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.bn = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.linear2 = nnx.Linear(4, 2, param_dtype=dtype, rngs=rngs)

    def __call__(self, x):
        return self.linear2(self.bn(self.dropout(jnp.tanh(self.linear1(x)))))


class Tied(Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Linear(3, 3, rngs=rngs)
        self.head = nnx.Linear(3, 3, rngs=rngs)
        self.head.kernel = self.embed.kernel

    def __call__(self, x):
        return self.head(self.embed(x))


BATCH = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


def _step(model, optimizer):
    def loss(model):
        return jnp.mean((model(BATCH) - BATCH[:, :1]) ** 2)

    grads = nnx.grad(loss, argnums=nnx.DiffState(0, optimizer.wrt))(model)
    update(optimizer, model, grads)


nnx_step = nnx and nnx.jit(_step)


def update(optimizer, model, grads):
    """Before Flax 0.11, an optimizer holds its model."""
    if hasattr(optimizer, "model"):
        optimizer.update(grads)
    else:
        optimizer.update(model, grads)


def own_state(optimizer):
    """An optimizer's State, without the model that an old Flax keeps in it."""
    return nnx.state(optimizer, lambda path, _: path[0] != "model")


def assign(variable, value):
    nnx.update(nnx.Dict(variable=variable), {"variable": jnp.asarray(value)})


def listed(modules):
    return nnx.List(modules) if hasattr(nnx, "List") else modules


def flat(state):
    """The entries of a State, by path."""
    nested = flax.traverse_util.flatten_dict(state.raw_mapping)
    return {"/".join(map(str, path)): entry for path, entry in nested.items()}


def pure(state):
    if hasattr(nnx, "to_pure_dict"):
        return nnx.to_pure_dict(state)
    return state.to_pure_dict()


def arrays(model, wrt=None):
    """A NumPy copy of a model's Variables, by path. By default, of its Params."""
    entries = flat(nnx.state(model, wrt or nnx.Param))
    return {path: np.array(*jax.tree.leaves(x)) for path, x in entries.items()}
