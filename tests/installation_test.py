"""What training imports, and what a stack that lacks something is told."""

import pathlib
import sys
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common, features

TRAINING = """
import sys
import jax.numpy as jnp, optax
import optax_ema_ext as oe

params = {"blocks": [jnp.ones(2), jnp.ones(2)], "head": jnp.ones(2)}
groups = {"blocks": optax.sgd(1.0), "head": optax.adam(1.0)}
tx = optax.chain(
    optax.multi_transform(groups, oe.label_tree(params)),
    oe.layerwise_decay(params, 0.5, layers="blocks"),
    oe.ema_params(oe.schedules.ramp(0.9), mask=oe.mask_tree(params, "head")),
    oe.compat.timm(name="timm"),
    oe.posthoc.track(),
)
_, state = tx.update(params, tx.init(params), params)
state = oe.set_ema(oe.reset_ema(state, params), params, step=1)
oe.ema_metrics(*oe.swap_ema(state, params))
oe.update_ema(oe.get_ema(state, params), params, step=1)
print(*sys.modules)
"""
COMMAND = """
import importlib.metadata, sys
{change}
from optax_ema_ext import _cli
sys.argv = ["optax-ema", "info", "."]
_cli.run()
"""


class InstallationTest(common.TestCase):
    def test_training_loads_neither_flax_nor_file_code(self):
        result = common.run(sys.executable, "-c", TRAINING)
        self.assertEqual(result.returncode, 0, result.stderr)
        modules = result.stdout.split()
        self.assertIn("optax_ema_ext.posthoc._tracker", modules)
        heavy = {"flax", "orbax", "tensorstore", "optax_ema_ext._checkpoints"}
        self.assertNoCommonElements(modules, heavy)

    @parameterized.parameters(
        ("sys.modules['zstandard'] = None", "zstandard.*`posthoc` extra"),
        ("sys.modules['rich'] = None", "rich.*`posthoc` extra"),
        ("importlib.metadata.version = lambda _: '0.1.74'", "0.1.84 or newer.*0.1.74"),
    )
    def test_the_command_says_in_one_line_what_it_lacks(self, change, cause):
        if sys.version_info < (3, 11):
            cause = "Python 3.11 or newer; this is 3.10"
        elif not features.has(features.FILES):
            cause = "zstandard.*`posthoc` extra"
        result = common.run(sys.executable, "-c", COMMAND.format(change=change))
        self.assertEqual(result.returncode, 1)
        line = rf"\Aoptax-ema: .*needs .*{cause}.*can be installed apart.*\n\Z"
        self.assertRegex(result.stderr, line)

    @parameterized.parameters(
        "load_ema", "load_weights", "posthoc.load", "posthoc.SnapshotWriter"
    )
    def test_file_functions_say_the_same(self, name):
        code = f"import sys; sys.modules['psutil'] = None; import optax_ema_ext as oe; oe.{name}"  # noqa: E501
        last_line = common.run(sys.executable, "-c", code).stderr.splitlines()[-1]
        self.assertRegex(last_line, "ImportError: Reading .*installed apart")

    def test_what_writes_is_refused_on_openpis_releases_and_leaves_nothing(self):
        features.require(features.FILES)
        from optax_ema_ext._checkpoints import _installation

        folder = self.folder()
        np.savez(folder / "in.npz", w=np.ones(2))
        run = oe.posthoc.load(folder / "in.npz")
        releases = {"tensorstore": "0.1.74", "orbax-checkpoint": "0.11.13"}
        self.enter_context(mock.patch("importlib.metadata.version", releases.get))
        _installation._require.cache_clear()
        with self.assertRaisesRegex(ImportError, "tensorstore 0.1.84 .*apart"):
            run.export(run.fit(last=1), folder / "out")
        with self.assertRaisesRegex(ImportError, "orbax-checkpoint 0.12.13 or newer"):
            oe.posthoc.SnapshotWriter(folder / "snapshots")
        self.assertEqual([path.name for path in folder.iterdir()], ["in.npz"])

    def test_nnx_functions_name_the_flax_that_they_need(self):
        code = (
            "import sys; sys.modules['flax'] = None; from optax_ema_ext import use_ema"
        )
        last_line = common.run(sys.executable, "-c", code).stderr.splitlines()[-1]
        self.assertRegex(last_line, "ImportError: .*needs Flax 0.10.2 or newer")

    def test_muons_axes_name_the_optax_that_they_need(self):
        self.enter_context(mock.patch("optax.contrib", object()))
        with self.assertRaisesRegex(ImportError, "needs optax 0.2.6 or newer; this is"):
            oe.muon_dimensions({})

    def test_the_manual_lists_every_reason_to_skip_a_test(self):
        root = pathlib.Path(__file__).parent.parent
        manual = (root / "docs/installing.md").read_text()
        for feature in vars(features).values():
            if isinstance(feature, features.Feature):
                self.assertIn(f"| {feature.name} |", manual)


if __name__ == "__main__":
    absltest.main()
