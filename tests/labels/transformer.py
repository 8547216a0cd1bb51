"""A small NNX model with many kinds of layer, and ways to look at its trees."""

import contextlib

import jax

from tests import models
from tests.features import nnx
from tests.models import flat

DEPTH, WIDTH = 3, 4
VARIANTS = {"with_jit": True, "without_jit": True, "with_pmap": True}


class Block(models.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.conv = nnx.Conv(WIDTH, WIDTH, 5, feature_group_count=2, rngs=rngs)
        self.mlp = nnx.LoRALinear(WIDTH, WIDTH, lora_rank=2, rngs=rngs)

    def __call__(self, x):
        return x + self.mlp(self.conv(self.attn(self.norm(x))))


class Transformer(models.Module):
    """Its blocks are in a list, or else stacked along `axis`."""

    def __init__(self, axis=None, tied=True):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(WIDTH, WIDTH, rngs=rngs)
        if axis is None:
            self.blocks = models.listed([Block(rngs) for _ in range(DEPTH)])
        else:
            keys = jax.random.split(rngs(), DEPTH)
            make = nnx.scan(lambda key: Block(nnx.Rngs(key)), in_axes=0, out_axes=axis)
            self.blocks = make(keys)
        self.a_head = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        if tied:  # The State has it under the head's name, which sorts first.
            self.a_head.kernel = self.embed.embedding

    def __call__(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.a_head(x)


def chosen(mask):
    return {k for k, x in flat(mask).items() if x}


def weights(model):
    state = nnx.state(model, nnx.Param)
    return nnx.State(models.pure(state))


def tree_mode():
    return getattr(nnx, "set_graph_mode", contextlib.nullcontext)(False)


def stacked(make, depth, axis):
    """A Module whose weights hold `depth` of what `make(rngs)` gives."""
    keys = jax.random.split(jax.random.key(0), depth)
    return nnx.scan(lambda key: make(nnx.Rngs(key)), in_axes=0, out_axes=axis)(keys)
