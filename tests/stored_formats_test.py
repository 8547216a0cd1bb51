"""Stored samples of each format, which every later release must open.

Never regenerate a sample. A new format gets a new one, beside the old.

All are of `optimizer()` under `common.climb` from `start()`, so the weights after
update n are n. The checkpoints were saved after 3 updates; the snapshots after 2 and
4, and then after 4 (again) and 6.
"""

import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common, features, models
from tests.features import flax, nnx, ocp


def start():
    return {"layers": [jnp.zeros(2), jnp.zeros(2, jnp.bfloat16)], "live": jnp.zeros(2)}


def optimizer():
    return common.with_sgd(
        oe.ema_params(0.5, every=2, mask="layers"),
        oe.swa(name="mean", accumulator_dtype=jnp.bfloat16),
        oe.posthoc.track(mask="layers"),
    )


class FormatsTest(common.TestCase):
    def sample(self, name):
        folder = self.folder()
        shutil.unpack_archive(common.DATA / f"{name}.zip", folder)
        return folder

    def state(self, how, target=None):
        if how == "orbax":
            features.require(features.ORBAX)
            if target is None and str(jax.devices()[0]) != "cpu:0":
                target = optimizer().init(start())  # Orbax cannot find that device.
            return ocp.StandardCheckpointer().restore(self.sample("state_v1"), target)
        if how == "pickle":
            features.require(features.PICKLES)
            return pickle.loads((common.DATA / "state_v1.pickle").read_bytes())
        features.require(features.FLAX)
        data = (common.DATA / "state_v1.msgpack").read_bytes()
        if target is None:
            return flax.serialization.msgpack_restore(data)
        return flax.serialization.from_bytes(target, data)

    @parameterized.parameters("orbax", "flax", "pickle")
    def test_state_v1_reads_and_trains_on(self, how):
        raw, tx = self.state(how), optimizer()
        params = common.full_like(start(), 3)
        self.assertEqual(oe.ema_info(raw), (3, 0.5))
        np.testing.assert_array_equal(oe.get_ema(raw, params)["layers"], 2)
        state, _ = common.climb(tx, params, 1, self.state(how, tx.init(start())))
        np.testing.assert_allclose(oe.get_ema(state)["layers"], 3.6, rtol=1e-6)
        np.testing.assert_array_equal(oe.get_ema(state, name="mean")["live"], 2.5)

    def test_model_ema_v1_goes_on(self):
        """Saved after seeing the bias at 1, 2 and 3."""
        features.require(features.NNX)
        model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
        ema = oe.ModelEMA(model, oe.ema_params(0.5))
        path = self.sample("model_ema_v1")
        nnx.update(ema, ocp.StandardCheckpointer().restore(path, nnx.state(ema)))
        models.assign(model.bias, model.bias[...] + 4)
        ema.update(model)
        np.testing.assert_allclose(oe.get_ema(ema, model).bias[...], 49 / 15, rtol=1e-6)

    def test_snapshots_v1_rebuild(self):
        features.require(features.FILES)
        run = oe.posthoc.load(self.sample("snapshots_v1"))
        self.assertEqual(run.steps, [2, 4, 6])
        found = run.reconstruct(weights=np.ones(6))["layers"]
        np.testing.assert_allclose([found["0"], found["1"]], 3.5, rtol=1e-5)

    def test_snapshots_v1_take_more(self):
        features.require(features.WRITING)
        folder, tx = self.sample("snapshots_v1"), optimizer()
        with oe.posthoc.SnapshotWriter(folder) as writer:
            writer.save(*common.climb(tx, start(), 7))
        self.assertEqual(oe.posthoc.load(folder).steps, [2, 4, 6, 7])

    def test_provenance_v1(self):
        """Each is `last=2` of two checkpoints with the steps 1 and 3."""
        features.require(features.FILES)
        outputs = list(self.sample("provenance_v1").iterdir())
        self.assertLen(outputs, 5)
        for output in outputs:
            rows = r"0\.1\.0 as last=2, from:\n.*\n +1 +0.5  \w+-1\n +3 +0.5  \w+-3\n"
            self.assertRegex(oe.posthoc.load(output).describe(), rows)

    @parameterized.parameters("orbax", "hugging_face", "one.safetensors")
    def test_exports_v1(self, name):
        features.require(features.FILES)
        found = oe.load_weights(self.sample("exports_v1") / name)
        np.testing.assert_equal(found, {"b": np.full(2, 2), "w": np.full((2, 3), 2)})

    def test_the_version_is_the_projects(self):
        project = (common.DATA.parent.parent / "pyproject.toml").read_text()
        self.assertIn(f'\nversion = "{oe.__version__}"\n', project)

    def test_no_sample_names_a_machine(self):
        for archive in common.DATA.glob("*.zip"):
            for path in self.sample(archive.stem).rglob("commit_success.txt"):
                self.assertNotIn("/", path.read_text())

    def test_load_ema_reads_state_v1(self):
        features.require(features.FILES)
        with self.assertWarnsRegex(oe.UnfilledWarning, "'live'"):
            found = oe.load_ema(self.sample("state_v1"), start())
        np.testing.assert_array_equal(found["layers"], 2)


if __name__ == "__main__":
    absltest.main()
