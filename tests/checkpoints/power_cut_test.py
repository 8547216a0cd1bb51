"""Nothing is deleted while its replacement could still be lost in a power cut."""

import os
import pathlib
from unittest import mock

import jax.numpy as jnp
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.storage import _storage
from tests import commands, stored
from tests.checkpoints.following import runs as following
from tests.checkpoints.history import any_format
from tests.checkpoints.history.runs import manifest

P = pathlib.Path


def version(status):
    """It survives a rename, and changes with a file's bytes or a folder's names."""
    return status.st_ino, status.st_size, status.st_mtime_ns


class PowerCutTest(commands.FolderTestCase):
    def setUp(self):
        super().setUp()
        self.flushed = set()
        self.enter_context(mock.patch.object(os, "fsync", self.fsync))

    def fsync(self, descriptor):
        self.flushed.add(version(os.fstat(descriptor)))

    def unflushed(self, top):
        """What a power cut could take from a file, or from a folder at any depth."""
        paths = [P(top), *P(top).rglob("*")]
        return [path for path in paths if version(path.stat()) not in self.flushed]

    def at_each_deletion(self, pattern, look):
        """A list that gets `look()` just before each deletion of such a name."""
        results = []
        remove = _storage.remove

        def watched(path):
            if path.exists() and P(path).match(pattern):
                results.append(look())
            remove(path)

        self.enter_context(mock.patch.object(_storage, "remove", watched))
        return results

    @parameterized.parameters(list(stored.FORMATS))
    def test_a_history_merges_its_means(self, kind):
        def look():
            return [self.unflushed(f"history/{name}") for name in manifest().means]

        at_risk = self.at_each_deletion("mean_*", look)
        for step in (100, 200, 300):
            any_format.write(kind, step)
        oe.posthoc.update_history("run", "history", keep=2)
        self.assertEqual(at_risk, [[[], []], [[], []]])

    @parameterized.product(
        kind=["orbax", "levanter", "sharded", "npz"], drop_in=[False, True]
    )
    def test_an_output_is_overwritten(self, kind, drop_in):
        def look():
            has_its_name = version(os.stat(".")) in self.flushed
            return self.unflushed("out"), has_its_name

        run = oe.posthoc.load(stored.run(P.cwd() / "run", kind, {1: stored.level(1)}))
        run.export(run.fit(last=1), "out", drop_in=drop_in)
        at_risk = self.at_each_deletion("out.replaced-*", look)
        run.export(run.fit(last=1), "out", drop_in=drop_in, overwrite=True)
        self.assertEqual(at_risk, [([], True)])

    def test_the_best_model_is_beaten(self):
        following.train(4, output="best")
        at_risk = self.at_each_deletion("replaced-*", lambda: self.unflushed("best"))
        following.train(5, output="best")
        self.assertEqual(at_risk, [[]])

    def test_the_best_model_moves_out_of_the_history(self):
        def look():
            has_its_folder = version(os.stat("new")) in self.flushed
            return self.unflushed("new/folder/best"), has_its_folder

        following.train(4)
        at_risk = self.at_each_deletion("history/best", look)
        following.follow(output="new/folder/best")
        self.assertEqual(at_risk, [([], True)])

    def test_snapshots_are_thinned(self):
        def look():
            return self.unflushed("run/snapshot_0001_step_2")

        at_risk = self.at_each_deletion("*.deleted", look)
        tx = oe.posthoc.track()
        params = jnp.ones(2)
        state = tx.init(params)
        with oe.posthoc.SnapshotWriter("run", max_to_keep=1) as writer:
            for _ in range(2):
                _, state = tx.update(None, state, params)
                writer.save(state, params)
        self.assertEqual(at_risk, [[]])


if __name__ == "__main__":
    absltest.main()
