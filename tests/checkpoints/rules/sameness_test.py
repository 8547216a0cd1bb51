"""Inputs that must not be averaged. Each refusal is checked by its own words."""

import json
import pathlib

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
from absl.testing import absltest, parameterized
from flax import serialization

import optax_ema_ext as oe
from tests import commands, stored

P = pathlib.Path
SCALES, ROWS = "different scales", "different tokens or labels"


def with_files(name, *contents):
    stored.trainer_run(stored.level(1), stored.level(3))
    for n, content in enumerate(contents, 1):
        path = P(f"run/checkpoint-{n}/{name}")
        if name.endswith(".safetensors"):
            stored.file(path, {"action.mean": np.float32([content])})
        else:
            path.write_text(content if type(content) is str else json.dumps(content))


def tokenizer(order, **others):
    return {"model": {"vocab": {x: n for n, x in enumerate(order)}}} | others


def adapter(seed, step):
    """A LoRA whose factors have moved a little from their start, and a shared head."""
    start, moved = np.random.default_rng(seed), np.random.default_rng(100 + step)
    return {
        "q.lora_A.weight": start.normal(size=(4, 32)) + moved.normal(0, 0.1, (4, 32)),
        "q.lora_B.weight": moved.normal(size=(32, 4)) / 9,
        "lm_head.weight": 9 + moved.normal(size=(99, 32)),
    }


class SamenessTest(commands.FolderTestCase):
    def assert_refused_unless_nostrict(self, message):
        self.assert_fails(f"{message}.*--nostrict", "run", "--last=2")
        flags = "run", "--last=2", "--nostrict", "--output=out"
        self.succeeds("average", *flags, warning=r"\Aoptax-ema: .*\n\Z")

    @parameterized.parameters(
        ("adapter_config.json", {"lora_alpha": 8}, {"lora_alpha": 32}, SCALES),
        ("adapter_config.json", {}, {"use_rslora": True}, SCALES),
        (
            "adapter_config.json",
            {"alpha_pattern": {}},
            {"alpha_pattern": {"q": 4}},
            SCALES,
        ),
        ("config.json", {"id2label": {0: "no"}}, {"id2label": {0: "yes"}}, ROWS),
        ("config.json", {"n_head": 2}, {"n_head": 4}, "compute different things"),
        ("tokenizer.json", tokenizer("ab"), tokenizer("ba"), ROWS),
        ("vocab.txt", "a\nb\n", "b\na\n", ROWS),
        ("spiece.model", "ab", "ba", ROWS),
        ("added_tokens.json", {"<a>": 8, "<b>": 9}, {"<a>": 9, "<b>": 8}, ROWS),
        (
            "preprocessor_config.json",
            {"image_mean": [0]},
            {"image_mean": [1]},
            "normalize",
        ),
        (
            "policy_preprocessor_step_5_normalizer_processor.safetensors",
            1,
            30,
            "normalize",
        ),
    )
    def test_files_that_make_the_mean_wrong(self, name, first, second, cause):
        with_files(name, first, second)
        self.assert_refused_unless_nostrict(
            f"not the same model: .*{name} is .*{cause}"
        )

    @parameterized.parameters(
        ("config.json", {"transformers_version": "4"}, {"transformers_version": "5"}),
        ("config.json", {"id2label": {0: "LABEL_0"}}, {"id2label": {0: "no"}}),
        (
            "adapter_config.json",
            {"target_modules": [*"qv"]},
            {"target_modules": [*"vq"]},
        ),
        ("adapter_config.json", {}, {"use_rslora": False}),
        ("tokenizer.json", tokenizer("ab"), tokenizer("ab", truncation={"max": 5})),
        ("vocab.txt", "a\nb\n", "a\r\nb\r\n"),
        ("vocab.json", '{"a": 0, "b": 1}', '\ufeff{"b":1,"a":0}'),
    )
    def test_differences_that_do_not_matter(self, name, *contents):
        with_files(name, *contents)
        np.testing.assert_equal(self.average("run", "--last=2"), stored.level(2))

    def test_any_other_difference_is_one_warning(self):
        with_files("config.json", *({"dropout": x, "rope_theta": x} for x in (0, 1)))
        names = "dropout in config.json, rope_theta in config.json"
        self.average("run", "--last=2", warning=rf"\A.*differ in {names}\..*\n\Z")

    @parameterized.parameters(
        ("lora_adapter_metadata", lambda x: json.dumps({"unet.lora_alpha": x})),
        ("ss_network_alpha", str),
    )
    def test_a_scale_in_the_header(self, name, text):
        P("run").mkdir()
        for n in (4, 16):
            header = {name: text(n), "ss_steps": str(n)}
            safetensors.numpy.save_file(stored.level(n), f"run/{n}.safetensors", header)
        self.assert_refused_unless_nostrict(f"alpha in the header is 4 .*{SCALES}")

    @parameterized.parameters(
        {"wrap": lambda x: {"lora_alpha": x}},
        {"wrap": lambda x: {"lora": {"alpha": x}}},
    )
    def test_a_scale_in_custom_metadata(self, wrap):
        for n in (8, 32):
            path = P(f"run/{n}").resolve()
            ocp.PyTreeCheckpointer().save(
                path, stored.level(n), custom_metadata=wrap(n)
            )
        self.assert_refused_unless_nostrict(f"alpha in custom_metadata is 8 .*{SCALES}")

    def test_statistics_among_the_assets_of_an_orbax_step(self):
        stored.manager(P("run").resolve(), {n: stored.level(n) for n in (1, 30)})
        for n in (1, 30):
            P(f"run/{n}/assets/droid").mkdir(parents=True)
            text = json.dumps({"norm_stats": {"state": {"mean": [n]}}})
            P(f"run/{n}/assets/droid/norm_stats.json").write_text(text)
        self.assert_refused_unless_nostrict(r"state\.mean in assets/.*normalize")

    @parameterized.parameters(
        ("q.weight", (2, 2), np.int8, "quantized codes"),
        ("q.weight", (4,), np.uint8, "quantized codes"),
        ("q.qweight", (2, 2), np.int32, "quantized codes"),
        ("q.weight", (2, 2), jnp.float8_e4m3fn, "quantized codes"),
        ("q.alpha", (), np.float16, "a LoRA's scale"),
        ("q.alpha", (), np.int64, "a LoRA's scale"),
        ("normalize_inputs.buffer_state.mean", (3,), np.float32, "statistics"),
    )
    def test_arrays_that_describe_the_model(self, name, shape, dtype, what):
        for folder, values in (("run", (1, 2)), ("same", (1, 1))):
            for n, value in enumerate(values):
                arrays = {
                    "q.lora_up": np.float32([n]),
                    name: np.full(shape, value, dtype),
                }
                stored.file(P(f"{folder}/{n}.safetensors"), arrays)
        self.assert_refused_unless_nostrict(f"'{name}' differs .* holds {what}")
        self.assertEqual(oe.posthoc.load("same").reconstruct(last=2)["q.lora_up"], 0.5)
        oe.posthoc.load("run", exclude=name).reconstruct(last=2)

    def test_integers_that_are_not_codes_may_differ(self):
        def state(n):
            params = stored.level(n) | {"expert_counts": np.full((2, 2), n)}
            return {"params": params, "step": n, "batch": np.full((2, 9), n, np.uint8)}

        stored.manager(P("run").resolve(), {n: state(n) for n in (1, 3)})
        self.assertEqual(self.average("run", "--last=2")["batch"].max(), 3)

    def test_adapters_from_different_seeds(self):
        stored.run(P("run"), "safetensors", {n: adapter(n, n) for n in (1, 2)})
        self.assert_refused_unless_nostrict("same random factors.*products.*PEFT")
        stored.run(P("one"), "safetensors", {n: adapter(0, n) for n in (1, 2)})
        self.average("one", "--last=2", "--overwrite")

    def test_sharded_arrays_that_flax_saved_elsewhere(self):
        tree = {"b": np.ones(2), "w": "//GDAPlaceholder:w"}
        P("checkpoint_1").write_bytes(serialization.to_bytes(tree))
        for flag in ("--strict", "--nostrict"):
            self.assert_fails(
                "only a placeholder for 'w'", "checkpoint_1", "--last=1", flag
            )

    @parameterized.parameters("bn.running_var", "batch_stats.bn.var", "bn.var.value")
    def test_weights_that_make_a_variance_negative(self, name):
        stored.run(P("run"), "npz", {n: {name: np.float32([n])} for n in (1, 4)})
        self.assert_fails("variance .* negative.*--nostrict", "run", "--weights=2,-1")
        self.assertEqual(self.average("run", "--weights=-1,2")[name], 7)


if __name__ == "__main__":
    absltest.main()
