"""The same averages as other libraries: recorded by record_peers.py, or run live."""

import itertools
import json

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest

import optax_ema_ext as oe
from tests import common, features
from tests.features import nnx

VALUES = jnp.float32(np.random.default_rng(0).normal(size=(20, 3)))


def like_torch_ema(decay, use_num_updates=True):
    return (
        oe.dynamic_ema(decay) if use_num_updates else oe.ema_params(decay, debias=False)
    )


def like_swa_utils(decay=None):
    return (
        oe.swa() if decay is None else oe.ema_params(decay, debias=False, start_step=2)
    )


def like_kauldron(decay, debias=True):
    return like_torch_ema(decay, use_num_updates=debias)


def like_keras(ema_momentum):
    return oe.ema_params(ema_momentum, debias=False, start_step=2)


class PeersTest(common.TestCase):
    def assert_follows(self, tx, expected, values=VALUES):
        np.testing.assert_allclose(
            common.follow(tx, values), expected, atol=1e-5, rtol=0
        )

    @common.named(
        objax=("objax", oe.compat.objax),
        model_garden=("tf-models-official", oe.compat.model_garden),
        timm=("timm", oe.compat.timm),
        diffusers=("diffusers", oe.compat.diffusers),
        ema_pytorch=("ema-pytorch", oe.compat.ema_pytorch),
        torch_ema=("torch-ema", like_torch_ema),
        swa_utils=("torch", like_swa_utils),
        keras=("keras", like_keras),
        kauldron=("kauldron", like_kauldron),
    )
    def test_recording(self, package, factory):
        record = json.loads((common.DATA / "peers" / f"{package}.json").read_text())
        self.assertGreater(len(record["runs"]), 1)
        for run in record["runs"]:
            with self.subTest(str(run["options"])):
                tx = factory(**run["options"])
                self.assert_follows(tx, run["averages"], jnp.float32(record["weights"]))

    @common.named(
        timm=("timm", oe.compat.timm),
        diffusers=("diffusers", oe.compat.diffusers),
        ema_pytorch=("ema-pytorch", oe.compat.ema_pytorch),
        keras=("keras", like_keras),
        kauldron=("kauldron", like_kauldron),
    )
    def test_a_run_that_moves_here_matches_its_own_second_half(self, package, factory):
        record = json.loads((common.DATA / "peers" / f"{package}.json").read_text())
        weights = jnp.float32(record["weights"])
        for run, step in itertools.product(record["runs"], (65, 114)):
            tx, theirs = factory(**run["options"]), np.float32(run["averages"])
            state = oe.set_ema(tx.init(weights[step]), theirs[step - 1], step=step)
            found = common.follow(tx, weights[step:], state)
            np.testing.assert_allclose(found, theirs[step:], atol=1e-5, rtol=0)

    def test_nnx_ema(self):
        features.require(features.NNX_EMA)
        model = nnx.Dict(w=nnx.Param(VALUES[0]))
        peer, expected = nnx.EMA(model, 0.9), []
        moved = oe.ModelEMA(model, tx := oe.ema_params(0.9, debias=False))
        for n, value in enumerate(VALUES[1:], 1):
            model.w[...] = value
            peer.update(model)
            expected.append(peer.apply_to(model).w[...])
            if n == 10:
                oe.set_ema(moved, peer.apply_to(model), step=n)
            elif n > 10:
                moved.update(model)
        self.assert_follows(tx, expected)
        np.testing.assert_allclose(oe.get_ema(moved, model).w[...], expected[-1], 1e-5)

    def test_haiku(self):
        peer = hk.transform_with_state(lambda tree: hk.EMAParamsTree(0.9)(tree))
        state, expected = peer.init(None, {"m": {"w": VALUES[0]}})[1], []
        for value in VALUES[1:]:
            tree, state = peer.apply(None, state, None, {"m": {"w": value}})
            expected.append(tree["m"]["w"])
        self.assert_follows(oe.ema_params(0.9), expected)

    def test_optax_ema_fed_with_weights(self):
        for debias, tx in ((True, oe.ema_params(0.9)), (False, oe.compat.polyak(0.9))):
            peer = optax.ema(0.9, debias)
            _, expected = jax.lax.scan(
                lambda s, x, peer=peer: peer.update(x, s)[::-1],
                peer.init(VALUES[0]),
                VALUES[1:],
            )
            self.assert_follows(tx, expected)

    def test_optax_incremental_update(self):
        averages = [VALUES[0]]
        for value in VALUES[1:]:
            averages.append(optax.incremental_update(value, averages[-1], 0.1))
        self.assert_follows(oe.ema_params(0.9, debias=False), averages[1:])


if __name__ == "__main__":
    absltest.main()
