"""The forms that people's folders take, through the command."""

import json
import os
import pathlib
import shutil
from unittest import mock

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import commands, common, stored
from tests.stored import trainer_run

P = pathlib.Path
SHARD = "run/checkpoint-2/model-00002-of-00002.safetensors"
INDEX = "run/checkpoint-2/model.safetensors.index.json"


def point_outside():
    P(INDEX).write_text(json.dumps({"weight_map": {"w": "../x.safetensors"}}))


def to_pickle():
    shutil.rmtree("run/checkpoint-2")
    os.mkdir("run/checkpoint-2")
    P("run/checkpoint-2/pytorch_model.bin").write_bytes(b"cos\nabort\n(tR.")


class FoldersTest(commands.FolderTestCase):
    @parameterized.parameters(
        "{}", "{:06}", "step_{}", "ckpt-{}", "checkpoint-{}", "gpt2-{}",
        "model_step{}.safetensors", "llama3-8b.{}.fp16.safetensors",
    )  # fmt: skip
    def test_names_are_in_numeric_order(self, name):
        for value, step in enumerate((900, 9000, 10000)):
            write = stored.file if "." in name else stored.orbax
            write(P.cwd() / "run" / name.format(step), stored.level(value))
        self.assertEqual(oe.posthoc.load("run").steps, [900, 9000, 10000])
        np.testing.assert_equal(self.average("run", "--last=2"), stored.level(1.5))

    @parameterized.parameters(("e1-100", "e2-200"), ("a1", "b2"), ("007", "7"))
    def test_unclear_steps(self, *names):
        for name in names:
            stored.file(P(f"run/{name}.safetensors"), stored.level(1))
        self.assert_fails(r"unclear.*load\({step: checkpoint", "run", "--last=2")

    def test_a_home_folder_with_spaces_accents_and_linked_files(self):
        trainer_run()
        for n, path in enumerate(sorted(P("run").rglob("*.*"))):
            path.symlink_to(path.rename(f"blob{n}").resolve())
        os.rename("run", "my run é")
        self.enter_context(mock.patch.dict(os.environ, HOME=os.getcwd()))
        found = self.average("~/my run é/", "--last=3")
        np.testing.assert_equal(found, stored.level(3))
        self.assertFalse(P("out/config.json").is_symlink())

    def test_strays_are_ignored(self):
        trainer_run()
        for name in ("", "tmp-checkpoint-4", "5.orbax-checkpoint-tmp-0", "best_2"):
            stored.hugging_face(P("run", name), stored.level(99))
        for name in ("latest", "best"):
            P("run", name).symlink_to("checkpoint-2")
        os.makedirs("run/runs/Dec25_1")
        for name in (".DS_Store", "checkpoint-3/._model.safetensors", "log1.txt"):
            P("run", name).write_text("junk")
        np.testing.assert_equal(self.average("run", "--last=3"), stored.level(3))

    def test_the_output_is_laid_out_as_the_last_input(self):
        for n in (1, 2):
            arrays = {k: x.astype(jnp.bfloat16) for k, x in stored.level(n).items()}
            stored.hugging_face(P(f"run/checkpoint-{n}"), arrays, shards=n)
        found = self.average("run", "--last=2", "--dtype=float32")
        common.assert_same_bits(found, stored.level(1.5))
        kept = set(os.listdir("run/checkpoint-2"))
        kept -= {"optimizer.pt", "trainer_state.json"}
        self.assertEqual(set(os.listdir("out")), kept)
        index = json.loads(P("out", P(INDEX).name).read_text())
        self.assertEqual(index["metadata"], {"total_size": 32})
        self.assertIn("float32", P("out/config.json").read_text())

    def test_a_pipeline_with_components_and_a_variant(self):
        name = "diffusion_pytorch_model.fp16"
        for n in (1, 2):
            stored.hugging_face(P(f"{n}/unet"), stored.level(n), name=name)
            stored.hugging_face(P(f"{n}/text_encoder_2"), stored.level(7))
            P(f"{n}/model_index.json").write_text("{}")
        self.average_of_components("1", "2", "--weights=3,1")
        found = stored.read(P(f"out/unet/{name}.safetensors"))
        np.testing.assert_equal(found, stored.level(1.25))
        np.testing.assert_equal(stored.read(P("out/text_encoder_2")), stored.level(7))

    def average_of_components(self, *words):
        status, out, err = commands.command("average", *words, "--output=out")
        self.assertEqual((status, err), (0, ""))
        self.assertRegex(out, r"0.75 .*/1\n.*0.25 .*/2\n")

    @common.named(
        no_shard=(lambda: os.remove(SHARD), f"{SHARD} is missing"),
        no_shard_or_index=(lambda: (os.remove(SHARD), os.remove(INDEX)), SHARD),
        truncated=(lambda: os.truncate(SHARD, 100), f"{SHARD} is damaged"),
        lfs=(
            lambda: P(SHARD).write_text("version https://git-lfs.github.com/spec/v1"),
            f"{SHARD} is a Git LFS pointer",
        ),
        pickle=(to_pickle, "pytorch_model.bin is a pickle.*Convert"),
        outside=(point_outside, "x.safetensors', which is not .* in its own folder"),
        index=(lambda: P(INDEX).write_text("{"), "index.json is not JSON"),
    )
    def test_a_broken_input_is_named(self, spoil, message):
        trainer_run()
        spoil()
        self.assert_fails(message, "run", "--last=3")

    @parameterized.parameters("pt", "ckpt", "bin")
    def test_pickles_are_not_opened(self, suffix):
        os.mkdir("run")
        P(f"run/model_1.{suffix}").write_bytes(b"cos\nabort\n(tR.")
        self.assert_fails("is a pickle.*save_file", "run", "--last=1")

    @parameterized.parameters(
        ({"w": np.zeros(5, "f")}, r"'w' is floats of shape \(5,\) in .*-1, and .*-2"),
        ({"v": np.zeros(5, "f")}, r"'v' is floats .* in .*-1, and missing in .*-2"),
    )
    def test_leaves_that_differ(self, change, message):
        trainer_run(stored.level(1) | change, stored.level(2))
        with commands.reads() as read:
            self.assert_fails(message, "run", "--last=2")
        self.assertEmpty(read)

    @parameterized.parameters(np.nan, np.inf)
    def test_a_weight_that_is_not_finite(self, value):
        trainer_run(*map(stored.level, (1, 2, value, value)), shards=1)
        message = "checkpoint-[34] has NaN or infinity in '[bw]'.*Leave that step out"
        self.assert_fails(message, "run", "--last=4")
        found = self.average("run", "--last=2", "--step=2")
        np.testing.assert_equal(found, stored.level(1.5))

    @parameterized.parameters(
        ("run --last=5", "there are 3 checkpoints"),
        ("run --last=2 --output=run/checkpoint-3 --overwrite", "overlaps the input"),
        ("run --last=2 --output=run/checkpoint-1/x --overwrite", "overlaps the input"),
        (
            "run/checkpoint-1 run/checkpoint-2 --output=run --overwrite",
            "overlaps the input",
        ),
        ("run --last=2 --root=v", "no arrays under the root 'v'"),
        ("run --last=2 --dtype=int8", "`dtype` must be one of"),
        ("run --anneal=linear", "--anneal_from"),
        ("run run/checkpoint-1", "is a whole run"),
        ("run/checkpoint-2 run/checkpoint-1 --sigma_rel=0.1", "out of order"),
        ("run/checkpoint-1 run/checkpoint-2 --weights=1,x", "takes numbers"),
        ("run --last=2 --name=x", "does not take --name"),
    )
    def test_bad_requests(self, line, message):
        trainer_run()
        self.assert_fails(message, *line.split())

    @parameterized.parameters("train.py", "other.safetensors", "old/model.safetensors")
    def test_overwrite_spares_a_folder_that_holds_other_things(self, name):
        trainer_run()
        P("run/checkpoint-3/modeling.py").touch()
        self.average("run", "--last=1")
        found = self.average("run", "--last=3", "--overwrite")
        np.testing.assert_equal(found, stored.level(3))
        stored.file(P("out", name), stored.level(9))
        self.assert_fails(
            "other things", "run", "--last=2", "--output=out", "--overwrite"
        )

    def test_a_save_that_is_under_way(self):
        trainer_run()
        os.mkdir("run/checkpoint-4")
        P("run/checkpoint-4/config.json").write_text("{}")
        self.assert_fails("checkpoint-4 has no weights.*move it", "run", "--last=2")

    def test_a_list_does_not_go_by_the_steps_in_its_names(self):
        trainer_run()
        inputs = "run/checkpoint-1", "run/checkpoint-3"
        self.average(*inputs, "--decay=0.5", warning=r"steps 1, 2, \.\.\..*\[1, 3\]")

    def test_too_narrow_a_dtype(self):
        trainer_run(stored.level(1e6))
        self.assert_fails("too large for float16", "run", "--last=1", "--dtype=float16")

    @parameterized.parameters(
        ("linear", 1 - 0.5), ("cosine", 0.5), ("sqrt", 1 - 0.5**0.5)
    )
    def test_anneal_shapes(self, shape, factor):
        trainer_run()
        found = self.average("run", f"--anneal={shape}", "--anneal_from=1")
        np.testing.assert_allclose(found["w"], 2 + 4 * factor, rtol=1e-6)

    def test_unrelated_runs(self):
        rng = np.random.default_rng(0)
        trainer_run(*({"w": rng.normal(size=(30, 30))} for _ in range(2)), shards=1)
        self.average("run", "--last=2", warning=r"\Aoptax-ema: .*unrelated runs.*\n\Z")


if __name__ == "__main__":
    absltest.main()
