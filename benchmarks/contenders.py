"""Our averager and its peers, each behind the same three functions."""

import dataclasses
import functools
from collections.abc import Callable

import ema_pytorch
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from torch.optim import swa_utils

import optax_ema_ext as oe


@dataclasses.dataclass
class Contender:
    """`state = init(params)`, then `state = update(state, params)`, then `read`."""

    init: Callable
    update: Callable
    read: Callable = lambda state: state
    is_torch: bool = False

    def step(self):
        """The update as it would be deployed: compiled and donated."""
        return self.update if self.is_torch else jax.jit(self.update, donate_argnums=0)


def copy(params):
    return jax.tree.map(jnp.copy, params)


def ours(tx):
    return Contender(tx.init, lambda s, p: tx.update(None, s, p)[1], oe.get_ema)


def in_a_field(decay):
    """`update_ema`, with a traced step as in a training state."""

    def update(state, params):
        step, average = state
        return step + 1, oe.update_ema(average, params, decay, step=step + 1)

    return Contender(lambda x: (jnp.int32(0), copy(x)), update, lambda state: state[1])


def floor():
    return Contender(copy, functools.partial(jax.tree.map, jnp.add))


def by_hand(decay):
    return Contender(copy, lambda a, p: optax.incremental_update(p, a, 1 - decay))


def flax_nnx(decay):
    def variables(params):
        return nnx.State(jax.tree.map(nnx.Param, params))

    def update(ema, params):
        graph, state = nnx.split(ema)
        ema = nnx.merge(graph, state, copy=True)
        ema.update(variables(params))
        return ema

    return Contender(
        lambda params: nnx.EMA(variables(copy(params)), decay),
        update,
        lambda ema: nnx.to_pure_dict(nnx.state(ema.params)),
    )


def haiku(decay):
    net = hk.transform_with_state(
        lambda params: hk.EMAParamsTree(decay)({"net": params})
    )
    return Contender(
        lambda params: copy(net.init(None, params)[1]),
        lambda state, params: net.apply(None, state, None, params)[1],
        lambda state: {k.split("__")[-1]: v["average"] for k, v in state.items()},
    )


def to_torch(params):
    """A torch Module with copies of `params`, on the same kind of device."""
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    module = torch.nn.Module()
    for name, value in params.items():
        tensor = torch.tensor(np.float32(value), device=device)
        setattr(
            module,
            name,
            torch.nn.Parameter(tensor.to(getattr(torch, value.dtype.name))),
        )
    return module


def torch_swa_utils(decay):
    """With `decay=None`, the plain mean."""

    def init(module):
        blend = swa_utils.get_swa_multi_avg_fn()
        if decay is not None:
            blend = swa_utils.get_ema_multi_avg_fn(decay)
        averaged = swa_utils.AveragedModel(module, multi_avg_fn=blend)
        return averaged if decay is None else update(averaged, module)  # That copies.

    def update(averaged, module):
        averaged.update_parameters(module)
        return averaged

    return Contender(init, update, lambda x: x.module, is_torch=True)


def torch_ema_pytorch(decay):
    def init(module):
        steady = {"update_after_step": -1, "update_every": 1, "min_value": decay}
        ema = ema_pytorch.EMA(module, beta=decay, use_foreach=True, **steady)
        return update(ema, module)  # That copies.

    def update(ema, module):
        ema.update()
        return ema

    return Contender(init, update, lambda x: x.ema_model, is_torch=True)
