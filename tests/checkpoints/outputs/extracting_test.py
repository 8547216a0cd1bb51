"""An average that training stored in a checkpoint: `load_ema`, `extract`, `--ema`."""

import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized
from flax import nnx

import optax_ema_ext as oe
from tests import commands, common, models, stored
from tests.checkpoints.levels import PARAMS, filled

P = pathlib.Path


class StoredAverageTest(commands.FolderTestCase):
    """The run is three steps of an NNX model, whose linear layers are averaged."""

    def setUp(self):
        super().setUp()
        self.model = models.MLP()
        self.trees = {}
        self.averages = {}
        tx = optax.chain(optax.adam(0.1), oe.ema_params(0.5, mask="linear*"))
        optimizer = nnx.Optimizer(self.model, tx, wrt=nnx.Param)
        for n in (1, 2, 3):
            models.nnx_step(self.model, optimizer)
            both = nnx.state({"model": self.model, "optimizer": optimizer})
            self.trees[n] = jax.tree.map(lambda x: x, both)
            self.averages[n] = nnx.state(oe.get_ema(optimizer, self.model))
        stored.manager(P("run").resolve(), self.trees)

    @parameterized.parameters(False, True)
    def test_load_ema_gives_a_whole_model(self, is_abstract):
        fresh = nnx.eval_shape(models.MLP) if is_abstract else models.MLP(seed=1)
        found = oe.load_ema("run", fresh)
        common.assert_same_bits(nnx.state(found), self.averages[3])
        self.assertEqual(found(models.BATCH).shape, (8, 2))

    def test_extract_names_what_it_copies_and_leaves_out(self):
        out = self.succeeds("extract", "run", "--output=out", "--dtype=bfloat16")
        self.assertIn("Averaged: model/linear1, model/linear2.", out)
        self.assertIn("last input: model/bn, model/dropout.\nLeft out: optimizer.", out)
        found = oe.load_weights("out")
        self.assertEqual(found["linear1"]["bias"].dtype, jnp.bfloat16)
        self.assertEqual(found["bn"]["mean"].dtype, jnp.bfloat16)
        self.assertEqual(found["dropout"]["rngs"]["count"].dtype, jnp.uint32)

    @parameterized.parameters("out", "out.safetensors", "out.npz", "out.msgpack")
    def test_extract_and_average_load_the_whole_model_with_one_call(self, name):
        self.succeeds("extract", "run", f"--output=1{name}")
        self.succeeds(
            "average", "run", "--ema=ema", "--root=model", f"--output=2{name}"
        )
        for path in f"1{name}", f"2{name}":
            found = oe.load_weights(path, nnx.eval_shape(models.MLP))
            common.assert_same_bits(nnx.state(found), self.averages[3])

    def test_exclude_leaves_a_part_out_and_loading_says_so(self):
        flags = "--exclude=**/mean", "--exclude=model/linear2", "--output=out"
        out = self.succeeds("extract", "run", *flags)
        self.assertIn("Left out: model/bn/mean, model/linear2, optimizer.", out)
        with self.assertWarnsRegex(oe.UnfilledWarning, "3 of .*'bn/mean', 'linear2/"):
            oe.load_weights("out", models.MLP())

    @parameterized.parameters(
        ("--include=modle", "matches no leaf and no file"),
        ("--exclude=modle", "matches no leaf and no file"),
        ("--exclude=model/linear*", "leaves out every averaged weight"),
    )
    def test_extract_refuses_globs_that_make_no_sense(self, flag, message):
        self.assert_fails(message, "run", flag, subcommand="extract")

    def test_a_changed_fit_still_means_its_stored_average(self):
        run = oe.posthoc.load("run", root="model")
        fit = run.fit(ema="ema")
        same, shorter = fit._replace(error=1), fit._replace(coefficients=[[0], [1]])
        self.assertEqual(same.name, "ema=ema")
        for changed, step in (same, 3), (shorter, 2):
            (found,) = run.reconstruct_all([changed], like=models.MLP())
            common.assert_same_bits(nnx.state(found), self.averages[step])

    def test_extract_puts_the_average_in_the_place_of_the_weights(self):
        out = self.succeeds("extract", "run", "--step=2", "--drop_in", "--output=out")
        self.assertIn("Averaged: model/linear1, model/linear2.", out)
        self.assertEqual(os.listdir("out"), ["2"])
        path, expected = P("out/2/default").resolve(), self.trees[2]
        found = ocp.StandardCheckpointer().restore(path, expected)
        common.assert_same_bits(found["model"], self.averages[2])
        common.assert_same_bits(found["optimizer"], expected["optimizer"])

    def test_a_stored_average_is_a_target(self):
        run = oe.posthoc.load("run", root="model")
        found = run.reconstruct(ema="ema", like=models.MLP(seed=1))
        common.assert_same_bits(nnx.state(found), self.averages[3])

    def test_an_unknown_name_is_refused_with_the_known_names(self):
        self.assert_fails(r"no average named 'x'.*\['ema'\]", "run", "--ema=x")

    def test_two_averages_of_one_name_are_refused(self):
        second = nnx.state(oe.ModelEMA(self.model, oe.ema_params(0.9)))
        stored.manager(P("both").resolve(), {3: {**self.trees[3], "ema": second}})
        message = "Two averagers named 'ema'.*its own name="
        self.assert_fails(message, "both", "--ema=ema")
        self.assert_fails(message, "both", subcommand="extract")


class OtherVariablesTest(commands.FolderTestCase):
    """What a model holds besides its trained weights comes with the average."""

    def test_load_ema_fills_linens_variables(self):
        variables = {
            "params": filled(PARAMS, 5),
            "batch_stats": {"mean": np.ones(2, "f")},
        }
        state = oe.ema_params().init(filled(PARAMS, 2))
        path = stored.orbax(P.cwd() / "a", variables | {"opt_state": state})
        found = oe.load_ema(path, filled(variables, 0))
        np.testing.assert_equal(found, variables | {"params": filled(PARAMS, 2)})

    def test_extract_keeps_a_fixed_variable_under_its_plain_name(self):
        def build(seed):
            features = nnx.Variable(jax.random.normal(jax.random.key(seed), (3, 2)))
            return nnx.Dict(features=features, w=nnx.Param(jnp.ones(2)))

        optimizer = nnx.Optimizer(build(0), oe.ema_params(), wrt=nnx.Param)
        state = nnx.state({"model": build(0), "optimizer": optimizer})
        stored.orbax(P.cwd() / "a", state)
        self.succeeds("extract", "a", "--output=out.safetensors")
        expected = {"features": build(0).features[...], "w": jnp.ones(2)}
        common.assert_same_bits(stored.read("out.safetensors"), expected)

    def test_extract_keeps_linens_other_collections(self):
        state = {
            "params": filled(PARAMS, 5),
            "target_params": filled(PARAMS, 4),
            "batch_stats": {"mean": np.ones(2, "f")},
            "opt_state": oe.ema_params().init(filled(PARAMS, 2)),
            "step": 7,
        }
        self.succeeds("extract", stored.orbax(P.cwd() / "a", state), "--output=out")
        expected = filled(PARAMS, 2) | {"batch_stats": state["batch_stats"]}
        np.testing.assert_equal(oe.load_weights("out"), expected)
        variables = {"params": filled(PARAMS, 2), "batch_stats": state["batch_stats"]}
        np.testing.assert_equal(oe.load_weights("out", filled(variables, 0)), variables)

    def save_beside_params(self, **siblings):
        state = {"params": PARAMS, "opt_state": oe.ema_params().init(PARAMS)}
        return stored.orbax(P.cwd() / "a", state | siblings)

    @parameterized.parameters("model_state", "extra_variables", "state")
    def test_extract_keeps_statistics_under_any_name(self, name):
        statistics = {"bn": {"mean": np.ones(7, "f")}}
        path = self.save_beside_params(**{name: statistics, "ema_stats": statistics})
        self.succeeds("extract", path, "--output=out")
        self.assertCountEqual(oe.load_weights("out"), [*PARAMS, name])

    @common.named(
        a_permutation=({"perm": np.arange(4)},),
        a_scalar=({"gain": np.float32(2)},),
        a_buffer=({"obs": np.ones((9, 3)), "reward": np.ones(9)},),
    )
    def test_extract_asks_about_what_may_be_a_part_of_the_model(self, part):
        path = self.save_beside_params(more=part)
        message = "unclear whether 'more'.*--include=more.*--exclude=more"
        self.assert_fails(message, path, subcommand="extract")
        for flag, names in ("include", ["more"]), ("exclude", []):
            self.succeeds("extract", path, f"--{flag}=more", f"--output={flag}")
            self.assertCountEqual(oe.load_weights(flag), [*PARAMS, *names])


if __name__ == "__main__":
    absltest.main()
