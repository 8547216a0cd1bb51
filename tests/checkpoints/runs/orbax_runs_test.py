"""Ordinary Orbax runs: their trees and roots, a tracker inside them, and load_ema."""

import shutil
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized
from flax import linen, nnx
from flax.training import train_state
from orbax.checkpoint import v1

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.formats.zarr import _zarr
from tests import commands, common, models, stored


def linen_state(value, tx=None):
    params = {"dense": linen.Partitioned(jnp.full(2, float(value)), ("x",))}
    state = train_state.TrainState.create(
        apply_fn=None, params=params, tx=tx or optax.adam(0.1)
    )
    return state.replace(step=value)


class TreesTest(common.TestCase):
    def test_an_nnx_run_is_restored_with_its_own_target(self):
        model, folder, seen = models.MLP(), self.folder(), []
        optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
        options = ocp.CheckpointManagerOptions(step_prefix="step")
        with ocp.CheckpointManager(folder, options=options) as manager:
            for step in (1, 2):
                models.nnx_step(model, optimizer)
                seen.append(models.arrays(model, (nnx.Param, nnx.BatchStat)))
                items = {
                    "model": ocp.args.StandardSave(nnx.state(model)),
                    "optimizer": ocp.args.StandardSave(nnx.state(optimizer)),
                    "notes": ocp.args.JsonSave({"loss": 1}),
                }
                manager.save(step, args=ocp.args.Composite(**items))
        with self.assertRaisesRegex(ValueError, "Pass root='model'"):
            oe.posthoc.load(folder).reconstruct(last=2, like=model)
        run, output = oe.posthoc.load(folder, root="model"), self.folder() / "out"
        run.export(run.fit(last=2), output)
        fresh = models.MLP(seed=1)
        nnx.update(fresh, ocp.StandardCheckpointer().restore(output, nnx.state(fresh)))
        abstract = nnx.eval_shape(models.MLP)
        for found in (fresh, run.reconstruct(last=2, like=abstract)):
            chex.assert_trees_all_close(
                models.arrays(found, (nnx.Param, nnx.BatchStat)),
                jax.tree.map(lambda a, b: (a + b) / 2, *seen),
                atol=1e-7,
            )
            common.assert_same_bits(nnx.state(found.dropout), nnx.state(model.dropout))

    def test_linen_under_v1(self):
        folder = self.folder()
        with v1.training.Checkpointer(folder) as checkpointer:
            for step in (1, 3):
                checkpointer.save(step, linen_state(step))
        found = stored.flat(oe.posthoc.load(folder).reconstruct(last=2))
        np.testing.assert_equal(found, {"state.params.dense.value": 2, "state.step": 3})
        with self.assertRaisesRegex(ValueError, "Did you mean 'state/params'"):
            oe.posthoc.load(folder, root="params")
        run = oe.posthoc.load(folder, root="state/params")
        found = run.reconstruct(last=2, like=linen_state(0).params)
        common.assert_same_bits(found, linen_state(2).params)

    def test_strings_numbers_lists_and_gaps_survive_an_export(self):
        def tree(n, w):
            layers = [np.full(2, w, "f"), None, {}]
            return {"name": f"é{n}", "step": n, "layers": layers, "rate": float(n)}

        folder = stored.manager(self.folder(), {n: tree(n, n) for n in (1, 3)})
        run, output = oe.posthoc.load(folder), self.folder() / "out"
        run.export(run.fit(last=2), output)
        np.testing.assert_equal(ocp.PyTreeCheckpointer().restore(output), tree(3, 2))
        np.testing.assert_equal(run.reconstruct(last=2, like=tree(0, 0)), tree(3, 2))

    def test_storage_trouble_is_not_called_damage(self):
        folder = stored.manager(self.folder(), {n: stored.level(n) for n in (1, 2)})
        run = oe.posthoc.load(folder)
        with (
            mock.patch.object(
                _zarr.Array, "read", side_effect=ValueError("UNAVAILABLE: Reset.")
            ),
            self.assertRaisesRegex(OSError, "check the storage"),
        ):
            run.reconstruct(last=2)

    def test_a_step_that_has_lost_its_data_is_named_as_damaged(self):
        folder = stored.manager(self.folder(), {n: stored.level(n) for n in (1, 2)})
        for path in folder.glob("1/**/d"):
            shutil.rmtree(path)
        with self.assertRaisesRegex(ValueError, "/1 is damaged"):
            oe.posthoc.load(folder).reconstruct(last=2)

    def test_info(self):
        folder = stored.manager(self.folder(), {n: linen_state(n) for n in (5, 10)})
        status, out, err = commands.command("info", folder)
        self.assertEqual((status, err), (0, ""))
        self.assertRegex(
            out, r"(?s)2 weights.* 5  5\n +10  10\n.*opt_state/0 +optimizer's"
        )


class EmbeddedTrackerTest(common.TestCase):
    def run_of(self, tx, root="params"):
        """The weights after update n are n. The folders' numbers are not the steps."""
        params, state, trees = {"w": jnp.zeros(2), "free": jnp.zeros(2)}, None, {}
        for epoch in (1, 2, 3):
            state, params = common.climb(tx, params, 2, state)
            trees[epoch] = {"params": params, "opt_state": state}
        return oe.posthoc.load(stored.manager(self.folder(), trees), root=root)

    def test_its_averages_and_steps_are_used(self):
        run = self.run_of(common.with_sgd(oe.posthoc.track(mask="w")))
        self.assertEqual((run.steps, run.sigma_rels), ([2, 4, 6], [0.05, 0.1]))
        found = run.reconstruct(weights=np.arange(6) == 2)
        chex.assert_trees_all_close(found, {"w": 3, "free": 3}, atol=0.01)
        chex.assert_trees_all_close(run.reconstruct(last=2), {"w": 5, "free": 5})

    def test_in_an_nnx_run(self):
        model, trees = models.MLP(), {}
        tx = optax.chain(optax.adam(0.01), oe.posthoc.track(), oe.power_ema(0.2))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for step in (2, 4):
            for _ in range(2):
                models.nnx_step(model, optimizer)
            both = nnx.state({"model": model, "optimizer": optimizer})
            trees[step] = jax.tree.map(lambda x: x, both)
        run = oe.posthoc.load(stored.manager(self.folder(), trees), root="model")
        found, expected = run.reconstruct(0.2, like=model), oe.get_ema(optimizer, model)
        chex.assert_trees_all_close(*map(models.arrays, (found, expected)), atol=1e-5)

    def test_one_that_was_added_late_is_not_used(self):
        params, tx = stored.level(1), oe.posthoc.track()
        trees = {
            1: {"params": params},
            2: {"params": params, "opt_state": tx.init(params)},
        }
        with self.assertWarnsRegex(UserWarning, "tracker .* is not used"):
            run = oe.posthoc.load(stored.manager(self.folder(), trees))
        self.assertEqual((run.steps, run.sigma_rels), ([1, 2], []))

    @common.named(
        every=({"every": 2}, 0),
        widths=({"sigma_rels": [0.05, 0.2]}, 0),
        mask=({"mask": "w"}, 0),
        start=({}, 1),
    )
    def test_one_that_changes_is_not_used(self, options, start):
        def tree(steps, start=0, **options):
            tx = common.with_sgd(oe.posthoc.track(**options))
            params = {"w": jnp.full(2, 1.0 * start), "b": jnp.zeros(2)}
            state, params = common.climb(tx, params, steps)
            return {"params": params, "opt_state": state}

        folder = stored.manager(
            self.folder(), {1: tree(2), 2: tree(4, start, **options)}
        )
        with self.assertWarnsRegex(UserWarning, "is not used. Its settings or its"):
            run = oe.posthoc.load(folder)
        self.assertEqual((run.steps, run.sigma_rels), ([1, 2], []))


class LoadEmaTest(common.TestCase):
    @parameterized.parameters(None, "mean")
    def test_it_equals_get_ema_and_reads_no_moment(self, name):
        model = models.MLP(dtype=jnp.bfloat16)
        tx = optax.chain(
            optax.adam(0.1), oe.ema_params(0.5, mask="linear*"), oe.swa(name="mean")
        )
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(2):
            models.nnx_step(model, optimizer)
        both = nnx.state({"model": model, "optimizer": optimizer})
        folder = stored.manager(self.folder(), {2: both})
        with commands.reads() as read:
            found = oe.load_ema(folder / "2", models.MLP(1, jnp.bfloat16), name=name)
        names = [array.name for array, _ in read if "optimizer" in array.name]
        self.assertLen(names, 4 if name is None else 6)
        self.assertTrue(all(f"named_{name or 'ema'}" in x for x in names), names)
        expected = oe.get_ema(optimizer, model, name=name)
        common.assert_same_bits(nnx.state(found), nnx.state(expected))
        expected = stored.flat(nnx.to_pure_dict(oe.get_ema(optimizer, name=name)))
        common.assert_same_bits(stored.flat(oe.load_ema(folder, name=name)), expected)
        for output in (self.folder() / x for x in ("out", "out.safetensors")):
            flags = f"--output={output}", f"--name={name or 'ema'}"
            self.assertEqual(commands.command("extract", folder, *flags)[0], 0)
            found = oe.load_weights(output, nnx.eval_shape(models.MLP))
            common.assert_same_bits(
                {k: models.arrays(found)[k.replace(".", "/")] for k in expected},
                expected,
            )

    def test_a_checkpoint_with_no_average(self):
        path = stored.orbax(self.folder() / "x", stored.level(1))
        self.assertRaisesRegex(
            ValueError, "no averager.*oe.load_weights", oe.load_ema, path
        )


if __name__ == "__main__":
    absltest.main()
