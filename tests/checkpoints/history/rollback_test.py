"""A run that goes back to an earlier step, by itself or with `--rewind`."""

import os
import pathlib
import shutil

import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import bucket, commands, common, stored
from tests.checkpoints.history.any_format import STEPS, followed, mean, remove, write
from tests.checkpoints.history.runs import (
    FLAGS,
    assert_true_means,
    grow,
    manifest,
    save,
    touch,
    update,
    weights,
    windows,
)

P = pathlib.Path
FOLLOW = "follow", *FLAGS, "--once"


class RollbackTest(commands.FolderTestCase):
    @parameterized.parameters(list(stored.FORMATS))
    def test_spiked_steps_are_deleted_and_the_next_save_is_past_them(self, kind):
        followed(kind)
        remove(500)
        remove(600)
        update(keep=3)
        write(kind, 650)
        self.assertEqual(mean(2), 525)  # Also before the follower has looked.
        with self.assertWarnsRegex(UserWarning, "fell, and then step 650.*sets aside"):
            update(keep=3)
        self.assertEqual(mean(2), 525)
        report = self.succeeds("info", *FLAGS)
        for name, steps in manifest().set_aside.items():
            self.assertRegex(report, f"Set aside: .*history/{name}, which holds")
            self.assertEqual(oe.load_weights(f"history/{name}")["w"], np.mean(steps))

    def follow_two_steps_in(self, server, url):
        """Uploads a run of two Orbax steps, takes them in, and returns its URL."""
        write("orbax", 1)
        write("orbax", 2)
        run = server.upload(P("run"), f"{url}/run")
        oe.posthoc.update_history(run, "history")
        return run

    @parameterized.parameters(*bucket.SCHEMES)
    def test_an_orbax_step_is_saved_again_in_a_bucket(self, scheme):
        server, url = bucket.fresh(scheme)
        run = self.follow_two_steps_in(server, url)
        remove(2)
        write("orbax", 2, 44)
        server.upload(P("run/step-2"), f"{run}/step-2")
        with self.assertWarnsRegex(
            UserWarning, "went back: step 2 now has other weights"
        ):
            oe.posthoc.update_history(run, "history")
        self.assertEqual(mean(2, run), 22.5)

    @parameterized.parameters(*bucket.SCHEMES)
    def test_other_weights_at_another_url_are_no_rollback(self, scheme):
        server, url = bucket.fresh(scheme)
        self.follow_two_steps_in(server, url)
        shutil.rmtree("run")
        write("orbax", 1, 33)
        other = server.upload(P("run"), f"{url}/other")
        with self.assertRaisesRegex(ValueError, "is of another run"):
            oe.posthoc.update_history(other, "history")

    def test_a_break_is_shown_and_is_crossed_only_with_nostrict(self):
        followed("safetensors")
        shutil.rmtree("run")
        write("safetensors", 900)
        write("safetensors", 1000)
        with common.caught_warnings() as caught:
            update(keep=2)
        messages = " ".join(str(x.message) for x in caught)
        self.assertRegex(messages, "break after step 600.*holds more than 2 means")
        self.assertEqual(list(manifest().means.values()), [STEPS, [900], [1000]])
        report = self.succeeds("info", *FLAGS)
        self.assertRegex(report, "can be 1, 2.\nThere is a break after step 600. Step")
        self.assert_fails("crosses a break.*--nostrict", *FLAGS, "--last=8")
        self.assert_fails("crosses a break", *FLAGS, "--select=600,900")
        self.assertEqual(mean(6, step=600), 350)
        found = self.average(*FLAGS, "--last=8", "--nostrict", warning="crosses")
        self.assertEqual(found["w"], 500)


class RewindTest(commands.FolderTestCase):
    def test_rewind_drops_the_later_steps_for_good(self):
        followed("hugging_face")
        self.succeeds(*FOLLOW, "--rewind=400", warning="rewound to step 400")
        touch("run")
        write("hugging_face", 700)
        self.succeeds(*FOLLOW)
        self.assertEqual((manifest().steps[-2:], mean(2)), ([400, 700], 550))

    def test_the_command_refuses_the_same_rewind_twice(self):
        followed("hugging_face")
        self.succeeds(*FOLLOW, "--rewind=400", warning="rewound to step 400")
        write("hugging_face", 700)
        self.succeeds(*FOLLOW)
        status, _, error = commands.command(*FOLLOW, "--rewind=400")
        self.assertEqual((status, manifest().last), (1, 700))
        self.assertRegex(error, "already rewound.*--rewind=401")

    def test_rewind_settles_that_a_moved_run_is_the_same(self):
        grow(1, 2)
        shutil.rmtree("run")
        os.mkdir("moved")
        with self.assertRaisesRegex(ValueError, "another run.*--rewind=2"):
            oe.posthoc.update_history("moved", "history")
        stored.file(P("moved/5.safetensors"), {"w": weights(5)})
        oe.posthoc.update_history("moved", "history", rewind=2)
        self.assertEqual(windows(assert_true_means(weights, "moved")), [1, 2, 3])

    def test_a_rewind_that_was_left_in_a_script_spares_new_steps(self):
        grow(1, 2, 3)
        with self.assertWarnsRegex(UserWarning, "rewound"):
            update(rewind=2)
        save(3, 7)
        self.assertRaisesRegex(ValueError, "already rewound", update, rewind=2)
        self.assertEqual(update(), [3])


if __name__ == "__main__":
    absltest.main()
