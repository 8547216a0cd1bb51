"""Histories that earlier releases stored still open, and are followed further."""

import os
import pathlib
import shutil
import time
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.history import _hashing
from tests import commands, common, stored
from tests.checkpoints.history.runs import (
    FLAGS,
    assert_true_means,
    grow,
    manifest,
    means,
    save,
    touch,
    update,
    weights,
    windows,
)

P = pathlib.Path


class StoredTest(commands.FolderTestCase):
    """Each sample's run has its path written as RUN."""

    def unpack(self, name, steps):
        for step in steps:
            save(step)
        shutil.unpack_archive(common.DATA / f"{name}.zip", "history")
        path = P("history/history.json")
        path.write_text(path.read_text().replace("RUN", str(P("run").resolve())))

    @parameterized.parameters("in place", "touched", "copied", "deleted")
    def test_format_1_is_followed_further_with_all_its_means(self, state):
        """Steps 1 to 6 entered it with keep=3."""
        self.unpack("history_v1", (4, 5, 6))
        run, before = "run", means()
        if state == "touched":
            touch("run")
        elif state == "copied":
            run = shutil.copytree("run", "copy", copy_function=shutil.copy)
        elif state == "deleted":
            shutil.rmtree("run")
            os.mkdir("run")
        self.assertContainsSubset([1, 2, 6], windows(assert_true_means(weights, run)))
        self.assertEqual(oe.posthoc.update_history(run, "history"), [])
        self.assertCountEqual(manifest().means, before)
        stored.file(P(run, "7.safetensors"), {"w": weights(7)})
        self.assertEqual(oe.posthoc.update_history(run, "history", keep=3), [7])
        self.assertIn(7, windows(assert_true_means(weights, run)))
        self.assertLen(means(), 3)

    def test_format_1_opens_without_reading_weights(self):
        self.unpack("history_v1", (4, 5, 6))
        with mock.patch.object(_hashing, "of", side_effect=AssertionError):
            self.assertIn("can be 1, 2, 3, 6.", self.succeeds("info", *FLAGS))

    @parameterized.parameters(5, -5)  # The history may have been copied afterwards.
    def test_format_1_sees_a_rollback_from_before_the_upgrade(self, later):
        self.unpack("history_v1", (4, 5))
        stored.file(P("run/6.safetensors"), {"w": weights(6, branch=1)})
        os.utime("run/6.safetensors", (time.time() + later,) * 2)
        with self.assertWarnsRegex(
            UserWarning, "went back: step 6 now has other weights"
        ):
            self.assertEqual(update(), [6])
        assert_true_means(lambda step: weights(step, branch=int(step == 6)))

    def test_format_1_sees_a_new_save_of_a_step_within_a_mean(self):
        self.unpack("history_v1", ())
        stored.file(P("run/2.safetensors"), {"w": weights(2)})
        touch("run")
        with self.assertWarnsRegex(UserWarning, "step 2 arrived.*sets aside"):
            self.assertEqual(update(), [2])

    def test_format_2(self):
        """Steps 1 to 4 entered with keep=4, then 7 and 8 after a break. An earlier
        step 8, with the weights of branch 1, is set aside.
        """
        self.unpack("history_v2", (7, 8))
        touch("run")  # So the hashes that it stores must be the ones computed now.
        self.assertEqual(windows(assert_true_means(weights)), [1, 2])
        grow(9, keep=4)
        run = oe.posthoc.load("run", history="history")
        self.assertEqual(run.steps, [1, 2, 3, 4, 7, 8, 9])
        expected = np.mean([weights(step) for step in (1, 2, 3, 4)], 0, float)
        found = run.reconstruct(last=4, step=4)["w"]
        np.testing.assert_allclose(np.float32(found), expected, 2**-8)
        (name,) = manifest().set_aside
        np.testing.assert_array_equal(
            oe.load_weights(f"history/{name}")["w"], np.float32(weights(8, branch=1))
        )


if __name__ == "__main__":
    absltest.main()
