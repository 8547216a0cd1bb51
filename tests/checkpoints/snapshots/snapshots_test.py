"""Every way to read a snapshot verifies its checksums."""

import pathlib
import shutil

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import commands, stored


class ChecksumTest(commands.FolderTestCase):
    def save(self, folder, b):
        params = {"a": {"w": jnp.full(3, 2.0)}, "b": {"w": jnp.full(3, b)}}
        with oe.posthoc.SnapshotWriter(folder) as writer:
            writer.save(oe.posthoc.track().init(params), params)
        (snapshot,) = pathlib.Path(folder).iterdir()
        return snapshot

    def test_a_part_of_a_sound_snapshot_is_read(self):
        self.save("run", 5.0)
        self.assertEqual(self.average("run", "--last=1", "--root=a")["w"][0], 2)
        found = oe.posthoc.load("run", root="b").reconstruct(last=1)
        np.testing.assert_equal(stored.flat(found), {"w": 5})

    @parameterized.parameters(None, "a", "b")
    def test_valid_files_with_other_values_are_refused(self, root):
        ours, theirs = self.save("run", 5.0), self.save("other", 6.0)
        shutil.rmtree(ours / "live")
        shutil.copytree(theirs / "live", ours / "live")
        flags = [f"--root={root}"] if root else []
        self.assert_fails("is damaged.*checksum", "run", "--last=1", *flags)
        with self.assertRaisesRegex(ValueError, "is damaged.*checksum"):
            oe.posthoc.load("run", root=root).reconstruct(last=1)


if __name__ == "__main__":
    absltest.main()
