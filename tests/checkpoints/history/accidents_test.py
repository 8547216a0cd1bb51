"""What can happen to a run, and that must cost its history no step."""

import os
import pathlib
import shutil
import time
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.history import _stamps
from tests import commands, common, stored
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


class HarmlessTest(commands.FolderTestCase):
    def assert_goes_on(self, kind, run="run"):
        self.assertEqual(oe.posthoc.update_history(run, "history"), [])
        self.assertEqual((mean(6, run), mean(2, run), mean(1, run)), (350, 550, 600))
        write(kind, 700)
        self.assertEqual(update(), [700])
        self.assertEqual((mean(7), manifest().breaks), (400, {}))

    @parameterized.parameters(list(stored.FORMATS))
    def test_touch_and_a_copy_in_place_or_elsewhere(self, kind):
        followed(kind)
        touch("run")
        self.assertEqual(update(), [])
        shutil.copytree("run", "copy", copy_function=shutil.copy)
        shutil.rmtree("run")
        shutil.copytree("copy", "run", copy_function=shutil.copy)
        self.assert_goes_on(kind, run="copy")

    @parameterized.parameters("orbax", "hugging_face")
    def test_an_evaluation_writes_into_the_milestone(self, kind):
        followed(kind)
        stored.npz(P("run/step-100/eval/samples.npz"), {"x": np.ones(2)})
        self.assert_goes_on(kind)

    @parameterized.parameters(1, 3)
    def test_an_extra_file_in_one_step_is_not_required_of_the_next(self, count):
        for step in STEPS[:count]:
            path = write("hugging_face", step)
        (path / "eval_results.json").write_text("{}")
        update()
        with common.caught_warnings():
            for step in STEPS[count:]:
                write("hugging_face", step)
                update()
        self.assertEqual(manifest().steps, STEPS)

    def test_a_time_in_the_future_holds_no_later_step_back(self):
        grow(1)
        save(2)
        os.utime("run/2.safetensors", (time.time() + 9999,) * 2)
        update()
        grow(3, 4)

    def test_a_reader_leaves_out_a_newest_step_that_is_half_written(self):
        followed("hugging_face")
        file = write("hugging_face", 700) / "model.safetensors"
        file.write_bytes(file.read_bytes()[:-4])
        found = self.average(*FLAGS, "--last=2", warning="Step 700 is left out for now")
        self.assertEqual(found["w"], 550)

    def test_a_levanter_step_is_made_permanent(self):
        followed("levanter")
        path = P("run/step-400/metadata.json")
        path.write_text(path.read_text().replace("true", "false"))
        self.assert_goes_on("levanter")

    def test_an_archived_step_is_copied_back(self):
        followed("orbax")
        write("orbax", 200)
        self.assert_goes_on("orbax")

    @parameterized.parameters("-tmp", "_tmp", ".bak")
    def test_a_leftover_of_a_save(self, ending):
        followed("hugging_face")
        shutil.copytree("run/step-600", f"run/step-700{ending}")
        write("hugging_face", 700)
        with self.assertWarnsRegex(UserWarning, f"Ignored .*step-700{ending}"):
            self.assertEqual(update(), [700])
        found = self.average("run", "--last=2", warning="Ignored")
        self.assertEqual(found["w"], 650)

    @parameterized.product(kind=["orbax", "safetensors"], step=[400, 600])
    def test_a_step_is_deleted_between_the_listing_and_its_stat(self, kind, step):
        followed(kind)
        write(kind, 700)
        real = _stamps.of

        def stamp(entry):
            remove(step)
            return real(entry)

        with mock.patch.object(_stamps, "of", stamp):
            self.assertEqual(update(), [700])
        self.assertEqual(mean(7), 400)

    def test_the_only_recent_step_is_replaced_during_a_look(self):
        followed("orbax")
        remove(400)
        remove(500)
        real = _stamps.of

        def stamp(entry):
            if P("run/step-600").exists():
                write("orbax", 700)
                remove(600)
            return real(entry)

        with mock.patch.object(_stamps, "of", stamp):
            update()
        self.assertEqual((update(), mean(7)), ([700], 400))

    def test_what_is_left_of_a_step_is_not_taken_for_other_weights(self):
        followed("hugging_face")
        stored.file(P("run/step-400/model.fp16.safetensors"), {"w": np.float16([1])})
        update()
        os.remove("run/step-400/model.safetensors")
        self.assert_goes_on("hugging_face")

    def test_a_step_that_was_skipped_as_half_written_completes(self):
        grow(1, 2)
        P("run/3.safetensors").write_bytes(b"half")
        with self.assertWarnsRegex(UserWarning, "Step 3 is left out"):
            grow(4)
        save(3)
        grow(5)
        self.assertIn(4, windows(assert_true_means(weights)))

    @parameterized.parameters(True, False)
    def test_a_first_step_that_was_read_between_its_components(self, is_kept):
        def component(step, name):
            stored.hugging_face(P(f"run/checkpoint-{step}/{name}"), {"w": np.ones(1)})

        component(1, "unet_ema")
        update()
        component(1, "unet")
        if not is_kept:
            shutil.rmtree("run/checkpoint-1")
        component(2, "unet_ema")
        component(2, "unet")
        with self.assertWarnsRegex(UserWarning, "sets aside"):
            self.assertEqual(update(), [1, 2] if is_kept else [2])
        component(3, "unet_ema")
        with self.assertWarnsRegex(UserWarning, "Step 3 waits.*lacks unet/w"):
            self.assertEqual(update(), [])
        component(3, "unet")
        self.assertEqual(update(), [3])

    def test_a_trainer_that_deletes_its_last_step_at_the_end(self):
        followed("hugging_face")
        remove(600)
        remove(500)
        self.assertEqual(update(), [])
        choices = "ends at step 400.*--step=600.*--step=400"
        self.assert_fails(choices, *FLAGS, "--last=1")
        self.assert_fails(choices, *FLAGS, "--evaluate=echo {}", subcommand="search")
        self.assertRegex(self.succeeds("info", *FLAGS), choices)
        self.assertEqual(self.average(*FLAGS, "--last=6", "--step=600")["w"], 350)


if __name__ == "__main__":
    absltest.main()
