"""The changes of model that docs/saving.md lists, and a teacher with dropout."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

import optax_ema_ext as oe
from tests import common, features, models
from tests.features import nnx

features.require(features.NNX)


def optimizer_for(model, wrt=nnx.Param, steps=0):
    optimizer = nnx.Optimizer(model, common.with_sgd(common.half()), wrt=wrt)
    for _ in range(steps):
        models.update(optimizer, model, common.full_like(nnx.state(model, wrt), -1))
    return optimizer


class ChangedModelTest(common.TestCase):
    def setUp(self):
        super().setUp()
        self.rngs, zeros = nnx.Rngs(0), nnx.initializers.zeros
        self.model = nnx.Dict(
            embed=nnx.Embed(5, 4, embedding_init=zeros, rngs=self.rngs),
            head=nnx.Linear(4, 2, rngs=self.rngs),
        )

    def test_a_resized_embedding(self):
        def grow(model):
            model, rows = nnx.clone(model), model.embed.embedding[...]
            model.embed.embedding = nnx.Param(jnp.pad(rows, ((0, 1), (0, 0))))
            return model

        old, larger = optimizer_for(self.model, steps=2), grow(self.model)
        source = grow(oe.get_ema(old, self.model))
        new = oe.set_ema(optimizer_for(larger), source, step=oe.ema_info(old).step)
        found = oe.get_ema(new, larger).embed.embedding[:, 0]
        np.testing.assert_array_equal(found, [1.25] * 5 + [0])

    def test_lora_around_the_head(self):
        old = optimizer_for(self.model, steps=2)
        lora = nnx.LoRA(4, 1, 2, base_module=self.model.head, rngs=self.rngs)
        wrapped = nnx.Dict(embed=self.model.embed, head=lora)
        rename = {"head": "head/base_module"}
        new = oe.set_ema(optimizer_for(wrapped), old, rename=rename, strict=False)
        found = oe.get_ema(new, wrapped).head
        np.testing.assert_array_equal(found.base_module.bias[...], 1.25)
        np.testing.assert_array_equal(found.lora_a[...], lora.lora_a[...])

    def test_layers_unfrozen(self):
        old = optimizer_for(self.model, oe.wrt_filter(self.model, "head"), steps=2)
        new = oe.set_ema(optimizer_for(self.model), old, strict=False)
        found = oe.get_ema(new, self.model)
        np.testing.assert_array_equal(found.head.bias[...], 1.25)
        np.testing.assert_array_equal(found.embed.embedding[...], 0)

    def test_a_reseeded_teacher_drops_other_units_than_its_student(self):
        dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(dropout=1))
        student, x = nnx.Sequential(dropout, self.model.head), jnp.ones((16, 4))
        copy, teacher = (oe.get_ema(optimizer_for(student), student) for _ in range(2))
        nnx.reseed(teacher, dropout=jax.random.key(2))
        np.testing.assert_array_equal(copy(x), expected := student(x))
        self.assertFalse(np.array_equal(teacher(x), expected))


if __name__ == "__main__":
    absltest.main()
