"""Files in a history's folder that its follower did not write, or that are damaged."""

import os
import pathlib
import shutil

from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import commands, common, stored
from tests.checkpoints.history.runs import (
    FLAGS,
    assert_true_means,
    grow,
    manifest,
    means,
    save,
    update,
    weights,
    windows,
)

P = pathlib.Path


class UsersFilesTest(commands.FolderTestCase):
    def setUp(self):
        super().setUp()
        grow(1, 2)

    def test_a_folder_of_the_users_does_not_become_a_history(self):
        stored.file(P("theirs/mean_2.safetensors"), stored.level(1))
        with self.assertRaisesRegex(ValueError, "such as mean_2.safetensors"):
            oe.posthoc.update_history("run", "theirs")

    def test_an_output_inside_the_history_is_refused(self):
        for output in ("mean_60", means()[0], f"{means()[0]}/model.safetensors"):
            flags = "--last=1", "--overwrite", f"--output=history/{output}"
            self.assert_fails("inside the history", "run", *flags)

    def test_folders_with_names_like_the_historys_are_kept(self):
        names = "mean_60", "mean_000060", f"{means()[0]}.bak", "average.candidate-1"
        for name in names:
            stored.file(P("history", name, "model.safetensors"), stored.level(1))
        grow(*range(3, 9), keep=2)
        self.assertContainsSubset(names, os.listdir("history"))


class DamageTest(commands.FolderTestCase):
    @parameterized.product(position=[0, -1], is_missing=[True, False])
    def test_a_damaged_mean_is_named_and_new_steps_still_enter(
        self, position, is_missing
    ):
        grow(*range(1, 7), keep=3)
        name = list(manifest().means)[position]
        if is_missing:
            shutil.move(f"history/{name}", "copy")
        else:
            shutil.copytree(f"history/{name}", "copy")
            P(f"history/{name}/model.safetensors").write_bytes(b"")
        messages = set()
        for step in (7, 8, 9):
            save(step)
            with common.caught_warnings() as caught:
                self.assertEqual(update(keep=3), [step])
            messages |= {str(x.message) for x in caught}
        self.assertRegex(" ".join(messages), "history is damaged")
        self.assertNotRegex(" ".join(messages), "trainer")
        self.assert_fails(f"{name}.* damaged", *FLAGS, "--last=9")
        self.average(*FLAGS, "--last=1")
        shutil.copytree("copy", f"history/{name}", dirs_exist_ok=True)
        self.assertIn(9, windows(assert_true_means(weights)))


if __name__ == "__main__":
    absltest.main()
