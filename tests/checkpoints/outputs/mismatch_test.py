"""Inputs, fits and targets that do not quite match."""

import json
import os
import pathlib
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized
from flax import nnx, serialization

import optax_ema_ext as oe
from tests import commands, common, models, stored

P = pathlib.Path


class InputsTest(commands.FolderTestCase):
    @parameterized.parameters("[]", "")
    def test_a_broken_config(self, text):
        stored.trainer_run()
        P("run/checkpoint-3/config.json").write_text(text)
        self.assert_fails(
            "checkpoint-3 is damaged: config.json is not",
            "run",
            "--last=2",
            "--dtype=float32",
        )

    def test_leaves_that_some_inputs_lack(self):
        extra = [
            {"old": np.ones(2, "f"), "new": np.full(2, 1, "f")},
            {},
            {"new": np.full(2, 6, "f")},
        ]
        stored.trainer_run(
            *(stored.level(n) | x for n, x in zip((1, 2, 6), extra, strict=True))
        )
        self.assert_fails("checkpoints differ.*--nostrict", "run", "--last=3")
        found = self.average(
            "run", "--last=3", "--nostrict", warning=r"\A.*lack 1 .*: 'new'\.\n\Z"
        )
        np.testing.assert_equal(found, stored.level(3) | extra[2])

    @parameterized.parameters("--strict", "--nostrict")
    def test_another_shape_is_an_error_either_way(self, flag):
        stored.file(P("a.safetensors"), stored.level(1))
        stored.file(P("b.safetensors"), stored.level(1) | {"b": np.ones(9, "f")})
        message = r"'b' is floats of shape \(2,\)"
        self.assert_fails(message, "a.safetensors", "b.safetensors", flag)

    @parameterized.parameters("--strict", "--nostrict")
    def test_a_prefix_on_every_name_is_an_error_either_way(self, flag):
        prefixed = {f"module.{name}": x for name, x in stored.level(1).items()}
        stored.file(P("a.safetensors"), stored.level(1))
        stored.file(P("b.safetensors"), prefixed)
        message = r"start with 'module\.'"
        self.assert_fails(message, "a.safetensors", "b.safetensors", flag)
        self.assert_fails(message, "b.safetensors", "a.safetensors", flag)

    @parameterized.parameters(
        ("opt_state.0.mu.w", False), ("optimizer_state.w", False), ("opt.1.0.w", False),
        ("d_optimizer.0.w", False), ("camera_optimizer.pose", True), ("opt.x.w", True),
        ("opt_model.w", True), ("optimizer_lora.w", True),
    )  # fmt: skip
    def test_the_optimizers_state_is_left_out(self, name, is_weight):
        stored.file(P("a.safetensors"), stored.level(1) | {name: np.ones((2, 3), "f")})
        self.assertEqual(
            name in oe.posthoc.load("a.safetensors").reconstruct(last=1), is_weight
        )

    def test_a_counter_named_like_ours_does_not_hide_weights(self):
        trees = {n: stored.level(n) | {"ema_step": np.int32(n)} for n in (1, 3)}
        stored.run(P("run"), "safetensors", trees)
        found = self.average("run", "--last=2", "--drop_in")
        np.testing.assert_equal(found, stored.level(2) | {"ema_step": 3})

    @parameterized.parameters(None, 1)
    def test_fits_that_end_before_a_leaf_was_added(self, at_once):
        trees = {1: stored.level(1), 2: stored.level(2) | {"x": np.ones(1, "f")}}
        stored.run(P("run"), "safetensors", trees)
        run = oe.posthoc.load("run", strict=False)
        fits = [run.fit(last=1, step=step) for step in trees]
        with self.assertWarnsRegex(UserWarning, "come from the last input.*'x'"):
            first, _ = run.reconstruct_all(fits, at_once=at_once)
        np.testing.assert_equal(first, stored.level(1) | {"x": 1})

    def test_small_data_and_the_optimizers_hidden_files_are_copied(self):
        stored.trainer_run({"w": np.ones(1000, "f")}, shards=1)
        small = "norm_stats.npz", "dataloader.pt", "optimizer_0/.metadata"
        for name, size in {**dict.fromkeys(small, 8), "ema.pt": 4000}.items():
            P("run/checkpoint-1", name).parent.mkdir(exist_ok=True)
            P("run/checkpoint-1", name).write_bytes(bytes(size))
        out = self.succeeds("average", "run", "--last=1", "--drop_in", "--output=out")
        self.assertIn("Left out: ema.pt.", out)
        for name in small:
            self.assertTrue(P("out/checkpoint-1", name).exists(), name)

    def test_a_drop_in_msgpack_keeps_its_lists(self):
        os.mkdir("run")
        data = serialization.msgpack_serialize({"layers": [np.ones(2, "f")]})
        P("run/checkpoint_1").write_bytes(data)
        self.succeeds("average", "run", "--last=1", "--drop_in", "--output=out")
        self.assertEqual(P("out/checkpoint_1").read_bytes(), data)

    @parameterized.parameters("orbax", "hugging_face")
    def test_an_average_of_outputs_has_its_own_record_alone(self, kind):
        write = stored.FORMATS[kind][1]
        for item in ("ema", "params"):
            write(P.cwd() / "run/step-1" / item, stored.level(1))
        self.succeeds("average", "run", "--last=1", "--drop_in", "--output=first")
        flags = "--weights=1", "--root=params", "--drop_in", "--output=out"
        self.succeeds("average", "first", *flags)
        self.assertIn("as weights, under the root", self.succeeds("info", "out"))

    def test_a_python_int_and_a_bool(self):
        tree = {"w": np.ones(2, "f"), "n": 3, "on": True, "a/b": "text"}
        stored.orbax(P.cwd() / "a", tree)
        self.succeeds("average", "a", "--last=1", "--output=out")
        found = ocp.PyTreeCheckpointer().restore(P.cwd() / "out")
        np.testing.assert_equal(found, tree)
        self.assertEqual((type(found["n"]), type(found["on"])), (int, bool))

    def test_adapters_with_any_name_and_deep_weights_are_averaged(self):
        folders = "step2", "optimizer_lora", "text/encoder"
        for n in (1, 3):
            for folder in folders:
                stored.file(
                    P(f"run/checkpoint-{n}/{folder}/adapter_model.safetensors"),
                    stored.level(n),
                )
                P(f"run/checkpoint-{n}/{folder}/adapter_config.json").write_text("{}")
        self.succeeds("average", "run", "--last=2", "--output=out")
        for folder in folders:
            self.assertLen(os.listdir(f"out/{folder}"), 2)
            np.testing.assert_equal(stored.read(f"out/{folder}"), stored.level(2))

    def test_other_copies_of_the_weights_are_left_out_and_named(self):
        stored.trainer_run(shards=1)
        for name in ("model.keras", "model.npz", "model.unheard_of"):
            P("run/checkpoint-3", name).touch()
        os.truncate("run/checkpoint-3/model.unheard_of", 2 * 10**8)
        out = self.succeeds("average", "run", "--last=2", "--output=out")
        self.assertIn(
            "Left out: model.keras, model.npz, model.unheard_of, optimizer.pt", out
        )
        self.assertCountEqual(
            os.listdir("out"), ["config.json", "model.safetensors", "tokenizer.json"]
        )

    def test_a_single_file_wins_over_an_index_that_was_left_over(self):
        stored.hugging_face(P("a"), stored.level(9), shards=2)
        os.remove("a/model-00001-of-00002.safetensors")
        stored.hugging_face(P("a"), stored.level(1))
        np.testing.assert_equal(self.average("a", "--last=1"), stored.level(1))
        self.assertEmpty(list(P("out").glob("*index*")))

    def test_mixed_dtypes_and_the_dtype_in_the_config(self):
        stored.trainer_run(stored.level(1) | {"b": np.ones(2, jnp.bfloat16)})
        self.average("run", "--last=1", "--dtype=float32")
        self.assertEqual(
            json.loads(P("out/config.json").read_text()), {"dtype": "float32"}
        )


class FitsTest(commands.FolderTestCase):
    def test_a_fit_goes_by_step_in_another_run(self):
        stored.run(P("run"), "npz", {n: stored.level(n) for n in range(1, 9)})
        run = oe.posthoc.load("run")
        few = run.select([2, 5, 7])
        fit = few.fit(last=2)
        coefficients, error = fit
        self.assertEqual(fit.steps, (2, 5, 7))
        fits = (
            fit,
            pickle.loads(pickle.dumps(fit)),
            fit._replace(error=0),
            oe.posthoc.Fit(coefficients, error),
        )
        self.assertEqual([x["b"][0] for x in run.reconstruct_all(fits)], [6, 6, 6, 2.5])
        with self.assertRaisesRegex(ValueError, "another run: it uses step 8"):
            few.export(run.fit(last=2), "out")


class LikeTest(commands.FolderTestCase):
    def load(self, tree):
        return oe.posthoc.load([stored.orbax(P.cwd() / "a", tree)])

    def test_a_param_or_a_statistic_that_is_not_stored_warns_once(self):
        model = models.MLP()
        params = nnx.state(model, nnx.Param)
        del params["linear2"]
        run = self.load(params)
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = run.reconstruct(like=models.MLP(seed=1))
        (warning,) = caught
        self.assertIs(warning.category, oe.UnfilledWarning)
        self.assertRegex(
            str(warning.message), "fills 4 .*: 'bn/mean', 'bn/var', 'linear2/bias'"
        )
        common.assert_same_bits(nnx.state(found.linear1), nnx.state(model.linear1))
        with self.assertWarnsRegex(
            oe.UnfilledWarning, "'dropout/rngs/count'"
        ):  # It stays abstract.
            run.reconstruct(like=nnx.eval_shape(models.MLP))

    @parameterized.parameters(
        ({"w": np.ones(2), "n": jnp.int32(0)}, "'n' has values too large for int32"),
        (
            {"w": np.ones(3), "n": 0},
            r"'w' is stored with the shape \(2,\), and `like` has the shape \(3,\)",
        ),
        ({"w": 1.0, "n": 0}, "`like` has a float there"),
    )
    def test_a_like_that_cannot_hold_what_is_stored(self, like, message):
        run = self.load({"w": np.ones(2), "n": np.array(2**40 + 4)})
        self.assertRaisesRegex(ValueError, message, run.reconstruct, like=like)

    @parameterized.product(
        kind=["orbax", "safetensors"],
        rename=[
            {"old": "new", "head": None},
            lambda path: None if "head" in path else path.replace("old", "new"),
        ],
    )
    def test_rename(self, kind, rename):
        trees = {
            n: {"old.w": np.float32([n]), "head.w": np.ones(5, "f")} for n in (1, 3)
        }
        run = oe.posthoc.load(stored.run(P.cwd(), kind, trees))
        for like in (None, {"new": {"w": jnp.zeros(1)}}):
            found = run.reconstruct(like=like, rename=rename)
            np.testing.assert_equal(stored.flat(found), {"new.w": [2]})
        with self.assertRaisesRegex(ValueError, "no 'olf'. Did you mean 'old'"):
            run.reconstruct(rename={"olf": "new"})

    def save_an_average_of_a_list(self):
        """Returns the checkpoint's path, and the weights that its average equals."""
        params = {"layers": [jnp.ones(2), jnp.full(2, 2.0)]}
        state = optax.chain(optax.sgd(1.0), oe.ema_params()).init(params)
        return stored.orbax(P.cwd() / "a", {"opt_state": state}), params

    def test_load_ema_fills_other_names_only_with_rename(self):
        path, params = self.save_an_average_of_a_list()
        like = {"blocks": jax.tree.map(jnp.zeros_like, params["layers"])}
        found = oe.load_ema(path, like, rename={"layers": "blocks"})
        common.assert_same_bits(found["blocks"], params["layers"])
        with self.assertRaisesRegex(ValueError, "`params` has no such.*rename"):
            oe.load_ema(path, like)

    def test_extract_keeps_lists(self):
        path, params = self.save_an_average_of_a_list()
        self.succeeds("extract", path, "--output=out")
        restored = ocp.StandardCheckpointer().restore(P.cwd() / "out", params)
        common.assert_same_bits(restored, params)


if __name__ == "__main__":
    absltest.main()
