"""A follower that has lost its lease changes nothing."""

import pathlib

from absl.testing import absltest

from optax_ema_ext._checkpoints.history import _folder, _leases
from optax_ema_ext._checkpoints.history._manifest import Manifest, OtherRun
from optax_ema_ext._checkpoints.rules._options import Options
from optax_ema_ext._checkpoints.storage import _storage
from tests import commands

P = pathlib.Path


class LostLeaseTest(commands.FolderTestCase):
    """The new follower has written nothing yet, so only the lease can show it."""

    def setUp(self):
        super().setUp()
        path = _storage.locate("history")
        self.old = _folder.Folder(path, Manifest("run", Options()))
        self.addCleanup(self.old.close)
        self.old.commit(self.old.manifest.replace(trash=("mean_000000",)))
        P("history/mean_000000").write_text("weights")
        P(path / _leases.FOLLOWER).unlink()
        new = _leases.Lease(path / _leases.FOLLOWER)
        self.assertTrue(new.take())
        self.addCleanup(new.release)
        self.before = commands.files(P("history"))

    def test_it_commits_nothing(self):
        with self.assertRaisesRegex(OtherRun, "has another follower"):
            self.old.commit(self.old.manifest.replace(run="another"))
        self.assertEqual(commands.files(P("history")), self.before)

    def test_it_deletes_nothing(self):
        self.assertRaisesRegex(OtherRun, "has another follower", self.old.empty_trash)
        self.assertEqual(commands.files(P("history")), self.before)


if __name__ == "__main__":
    absltest.main()
