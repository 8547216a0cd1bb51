"""Which files of a checkpoint are averaged, copied and left out.

The run has the steps 1, 2 and 3, so a weight's mean is 2, and a copy holds 3.
"""

import json
import pathlib

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import commands, common, stored
from tests.checkpoints.levels import averaged

P = pathlib.Path


class FilesTest(commands.FolderTestCase):
    def setUp(self):
        super().setUp()
        stored.trainer_run(*({"w": np.full(999, n, "f")} for n in (1, 2, 3)), shards=1)

    def add(self, name, write=lambda path, n: stored.file(path, stored.level(n))):
        """Adds a file to every step, by a call of `write(path, step)`."""
        for n in (1, 2, 3):
            path = P(f"run/checkpoint-{n}", name)
            path.parent.mkdir(exist_ok=True)
            write(path, n)

    def drop_in(self, *flags):
        flags = "--last=3", "--drop_in", "--output=out", *flags
        return self.succeeds("average", "run", *flags)

    @parameterized.parameters("optim.safetensors", "training_state/ema.safetensors")
    def test_training_state_is_copied(self, name):
        self.add(name)
        self.add("training_state/ema_state.pt", lambda x, _: x.write_bytes(bytes(4000)))
        self.assertNotIn("Left out", self.drop_in())
        np.testing.assert_equal(
            stored.read(f"out/checkpoint-3/{name}"), stored.level(3)
        )
        self.assertTrue(P("out/checkpoint-3/training_state/ema_state.pt").exists())

    def test_a_variant_yields_to_the_default_model(self):
        self.add("model.fp16.safetensors")
        out = self.succeeds("average", "run", "--last=3", "--output=one.safetensors")
        self.assertEqual(averaged(stored.read("one.safetensors")), {"w"})
        self.assertRegex(out, "may hold weights: model.fp16.safetensors")

    def test_one_file_has_the_default_model_under_its_own_names(self):
        def consolidated(path, n):
            stored.file(path, {"other_name": np.full(999, n, "f")})

        self.add("consolidated.safetensors", consolidated)
        self.add("head.safetensors")
        self.add("model_1.safetensors", consolidated)
        flags = "--last=3", "--output=one.safetensors", "--dtype=float16"
        out = self.succeeds("average", "run", *flags)
        found = stored.read("one.safetensors")
        self.assertEqual(found.keys(), {"w", "head.b", "head.w", "model_1.other_name"})
        np.testing.assert_array_equal(found["w"], 2)
        self.assertIn("Left out: consolidated,", out)

    @parameterized.parameters("modeling_opt.py", "optimizer.py", "opt.json", "my_tx.md")
    def test_code_and_text_are_never_an_optimizers_state(self, name):
        self.add(name, lambda path, _: path.write_text("{}"))
        self.average("run", "--last=3")
        self.assertTrue(P("out", name).exists())

    @parameterized.parameters(
        "time_embedding_type", "decoder_sparse_step", "drop_path", "loss_type"
    )
    def test_a_setting_is_incidental_only_by_its_whole_name(self, name):
        def write(path, n):
            names = name, "transformers_version", "_name_or_path", "global_step"
            path.write_text(json.dumps(dict.fromkeys(names, n)))

        self.add("config.json", write)
        self.average("run", "--last=3", warning=f"differ in {name} in config.json. The")

    def test_a_folder_named_like_a_step_is_left_out(self):
        self.add("step_2/model.safetensors")
        self.assertIn("Left out: step_2/.", self.drop_in())

    def test_models_whose_names_would_clash_keep_their_prefixes(self):
        self.add("w.safetensors")
        self.succeeds("average", "run", "--last=3", "--output=one.safetensors")
        self.assertCountEqual(stored.read("one.safetensors"), ["model.w", "w.b", "w.w"])

    def test_a_component_with_a_number_is_averaged(self):
        self.add("timestep_embedder_2/model.safetensors")
        self.assertNotIn("Left out", self.drop_in())
        found = stored.read("out/checkpoint-3/timestep_embedder_2")
        np.testing.assert_equal(found, stored.level(2))

    def test_a_small_pickle_is_named_as_not_averaged(self):
        self.add("value_head.pt", lambda path, n: path.write_text(str(n)))
        self.assertIn("though they may hold weights: value_head.pt.", self.drop_in())
        self.assertEqual(P("out/checkpoint-3/value_head.pt").read_text(), "3")
        self.assertIn("does not average: value_head.pt", self.succeeds("info", "run"))

    def test_globs_overrule_the_fate_of_files(self):
        self.add("ema.pt", lambda path, _: path.write_bytes(bytes(4000)))
        self.add("logs/a.txt", lambda path, _: path.touch())
        flags = "--include=*.pt", "--include=logs", "--exclude=tokenizer.json"
        out = self.drop_in(*flags, "--exclude=optimizer.pt")
        self.assertIn("Left out: optimizer.pt, tokenizer.json.", out)
        found = {x.name for x in commands.files(P("out"))}
        expected = {"ema.pt", "a.txt", "config.json", "model.safetensors"}
        self.assertEqual(found, expected | {"trainer_state.json"})

    @parameterized.parameters("npz", "safetensors")
    def test_samples_beside_checkpoints_that_cannot_be_read(self, suffix):
        for n in (1, 2):
            stored.FORMATS[suffix][1](P(f"b/samples_{n}.{suffix}"), stored.level(n))
            P(f"b/ckpt_{n}.pt").touch()
        self.assert_fails("'ckpt_1.pt' and 'samples_1.* unclear", "b", "--last=2")

    def test_a_frozen_fp8_base_keeps_its_dtypes(self):
        base = {
            "q.weight": np.ones((2, 2), jnp.float8_e4m3fn),
            "q.weight_scale": np.float32([0.1]),
        }
        config = {"dtype": "float32", "quantization_config": {"dtype": "fp8"}}
        for n in (1, 3):
            stored.hugging_face(P(f"b/{n}"), base | {"norm.scale": np.float32([n])})
            P(f"b/{n}/config.json").write_text(json.dumps(config))
        self.succeeds("average", "b", "--last=2", "--dtype=bfloat16", "--output=out")
        found = oe.posthoc.load("out").reconstruct(last=1)
        common.assert_same_bits(found, base | {"norm.scale": jnp.bfloat16([2])})
        found = json.loads(P("out/config.json").read_text())
        self.assertEqual(found, config | {"dtype": "bfloat16"})


if __name__ == "__main__":
    absltest.main()
