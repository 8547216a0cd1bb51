"""Reading a history while its follower changes it."""

import concurrent.futures
import pathlib
import shutil
import threading

import numpy as np
from absl.testing import absltest

import optax_ema_ext as oe
from tests import commands, stored
from tests.checkpoints.history.runs import (
    FLAGS,
    grow,
    manifest,
    save,
    update,
    weights,
)

P = pathlib.Path


class LostRaceTest(commands.FolderTestCase):
    """The means that a reader has opened are merged and deleted, so it tries again."""

    def setUp(self):
        super().setUp()
        grow(*range(1, 7), keep=3)
        self.opened = oe.posthoc.load("run", history="history")
        self.fit = self.opened.fit(last=6)
        save(7)
        update(keep=2)  # Steps 1 to 6 are now one new mean.
        shutil.rmtree("run")

    def assert_is_the_mean_of_six_steps(self, array):
        expected = np.mean([weights(step) for step in range(1, 7)], 0, float)
        np.testing.assert_allclose(np.float32(array), expected, 2**-8)

    def test_export_tries_again(self):
        self.opened.export(self.fit, "out.npz")
        self.assert_is_the_mean_of_six_steps(stored.read("out.npz")["w"])

    def test_reconstruct_tries_again(self):
        self.assert_is_the_mean_of_six_steps(self.opened.reconstruct(last=6)["w"])

    def test_describe_tries_again(self):
        self.assertIn("`last` can be 6.", self.opened.describe())

    def test_search_tries_again(self):
        self.assertEqual(self.opened.search(lambda _: 0).name, "last=6")


class BusyFollowerTest(commands.FolderTestCase):
    def test_the_command_beside_a_follower_that_never_rests(self):
        grow(1, 2, 3, keep=2)
        stop = threading.Event()

        def train():
            while not stop.is_set():
                grow(manifest().last + 1, keep=2)

        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            trainer = pool.submit(train)
            try:
                for n in range(25):
                    self.succeeds("info", *FLAGS, warning="^")
                    flags = "--last=2", f"--output={n}.npz"
                    self.succeeds("average", *FLAGS, *flags, warning="^")
            finally:
                stop.set()
            trainer.result()


if __name__ == "__main__":
    absltest.main()
