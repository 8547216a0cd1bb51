"""`load_weights`, and `load_ema` on a checkpoint that keeps its average in a field."""

import re
import shlex

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common, features, models
from tests.features import nnx

features.require(features.FILES)

from tests import commands, stored  # noqa: E402


def training_state(step, field="ema_params"):
    """Its weights equal the step, and their average is half of that."""
    params = stored.level(step)
    state = {"step": step, "params": params, "opt_state": optax.adam(1).init(params)}
    return state | {field: stored.level(step / 2)}


class LoadWeightsTest(commands.FolderTestCase):
    def save(self, field="ema_params"):
        trees = {step: training_state(step, field) for step in (10, 20)}
        return stored.manager(self.folder() / "my run", trees)

    def test_a_run_a_step_or_one_checkpoint(self):
        run = self.save()
        for path, options, value in (
            (run, {"root": "ema_params"}, 10),
            (run, {"root": "ema_params", "step": 10}, 5),
            (run / "10", {"root": "params"}, 10),
        ):
            found = oe.load_weights(path, **options)
            common.assert_same_bits(found, stored.level(value))

    def test_like_gives_the_dtypes_and_the_sharding(self):
        mesh = common.mesh_of((2,), ("x",))
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
        like = {"bias": jax.ShapeDtypeStruct((2,), jnp.bfloat16, sharding=sharding)}
        rename = {"b": "bias", "w": None}
        found = oe.load_weights(self.save(), like, root="ema_params", rename=rename)
        common.assert_same_bits(found, {"bias": jnp.full(2, 10, jnp.bfloat16)})
        self.assertEqual(found["bias"].sharding, sharding)

    @parameterized.parameters(list(stored.FORMATS))
    def test_every_format_and_its_output(self, kind):
        paths = stored.run(self.folder(), kind, {n: stored.level(n) for n in (1, 3)})
        common.assert_same_bits(oe.load_weights(paths[0].parent), stored.level(3))
        if not features.has(features.WRITING):
            return
        self.average(paths[0].parent, "--last=2")
        common.assert_same_bits(oe.load_weights("out"), stored.level(2))

    @parameterized.parameters("second", "best_snapshot", "momentum_encoder")
    def test_a_field_of_any_name(self, field):
        found = oe.load_weights(self.save(field), root=field)
        common.assert_same_bits(found, stored.level(10))

    def test_a_field_that_would_not_be_averaged(self):
        state = training_state(10) | {"norm_stats": {"mean": np.float32([1, 2])}}
        path = stored.orbax(self.folder() / "a", state)
        found = oe.load_weights(path, root="norm_stats")
        common.assert_same_bits(found, state["norm_stats"])

    def test_an_nnx_field_as_openpi_saves_it(self):
        def build(seed):
            return nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(seed)))

        state = {"step": 1, "params": nnx.state(build(0))}
        state["ema_params"] = oe.update_ema(nnx.state(build(1)), build(0), 0.5, step=1)
        path = stored.orbax(self.folder() / "a", state)
        found = oe.load_weights(
            path, nnx.eval_shape(lambda: build(2)), root="ema_params"
        )
        both = (models.arrays(build(seed)) for seed in (0, 1))
        expected = jax.tree.map(lambda a, b: (a + b) / 2, *both)
        chex.assert_trees_all_close(models.arrays(found), expected, atol=1e-7)

    def test_load_ema_fills_an_nnx_model(self):
        model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, common.with_sgd(common.half()), wrt=nnx.Param)
        for _ in range(2):
            grads = common.full_like(nnx.state(model), -1)
            models.update(optimizer, model, grads)
        both = nnx.state({"model": model, "optimizer": optimizer})
        found = oe.load_ema(stored.orbax(self.folder() / "a", both), model)
        np.testing.assert_array_equal(found.bias[...], 1.25)

    @parameterized.parameters(
        ({"root": "ema_parms"}, "root 'ema_parms'.* Did you mean 'ema_params'"),
        ({"root": "model"}, "top level has 'ema_params'.*'params'.* another, or none"),
        ({"root": "params/x"}, r"Did you mean 'params'\?"),
        ({"step": 15}, r"Step 15 has no checkpoint. Pick one of \[10, 20\]"),
        ({"like": stored.level(0)}, "Pass root='params'.*also.*'ema_params'"),
        (
            {"like": {"params": stored.level(0)}, "root": "ema_params"},
            "has 'b' with .*`like` has 'params/b', 'params/w' instead",
        ),
    )
    def test_errors(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            oe.load_weights(self.save(), **options)

    @parameterized.parameters(
        ("ema_params", "'ema_params', 'params'"),
        ("teacher", "'teacher', 'params'"),
        ("second", "'params', 'second'"),
    )
    def test_with_no_averager_the_advice_names_the_copies_and_works(self, field, roots):
        run = self.save(field)
        expected = stored.level(20 if field == "second" else 10)
        with self.assertRaisesRegex(ValueError, f"weights under {roots}\\.") as caught:
            oe.load_ema(run)
        call = re.search(r"oe\.load_weights\(.*?\)", str(caught.exception))[0]
        common.assert_same_bits(eval(call), expected)

        if not features.has(features.WRITING):
            return
        status, _, error = commands.command("extract", run, "--output=out")
        self.assertEqual((status, error), (1, f"optax-ema: {caught.exception}\n"))
        self.succeeds(*shlex.split(re.search("`optax-ema (.*)`", error)[1]))
        common.assert_same_bits(stored.read("OUT"), expected)

    def test_nan_is_refused(self):
        path = stored.orbax(self.folder() / "a", stored.level(np.nan))
        with self.assertRaisesRegex(ValueError, "has NaN .* Read an earlier step="):
            oe.load_weights(path)

    def test_twin_layers_are_not_named_as_copies(self):
        layers = {"layer_0": stored.level(0), "layer_1": stored.level(1)}
        with self.assertRaisesRegex(ValueError, "state. To read its weights, call"):
            oe.load_ema(stored.orbax(self.folder() / "a", layers))


if __name__ == "__main__":
    absltest.main()
