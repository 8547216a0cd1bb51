"""What is averaged, copied and left out, in outputs that Orbax itself reads back.

Each run has the steps 1, 2 and 3, so a weight's mean is 2, and a copy holds 3.
"""

import json
import os
import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized
from flax import nnx
from flax.training import dynamic_scale

import optax_ema_ext as oe
from tests import commands, common, models, stored

P = pathlib.Path
PARAMS = {"dense": {"kernel": np.ones((4, 4), "f"), "bias": np.ones(4, "f")}}
LAYER, SCALAR = PARAMS["dense"], np.float32(0)
ADAM = optax.adam(0.1).init(PARAMS)


def filled(tree, n):
    return jax.tree.map(lambda x: np.full(np.shape(x), n, np.asarray(x).dtype), tree)


def save(tree):
    trees = {n: filled(tree, n) for n in (1, 2, 3)}
    return stored.manager(P("run").resolve(), trees)


def averaged(found):
    """The names of the leaves that hold the mean. All others must be the last's."""
    values = {name: np.unique(x).tolist() for name, x in found.items()}
    assert all(x in ([2], [3], [True]) for x in values.values()), values
    return {name for name, x in values.items() if x == [2]}


def names(tree, *prefixes):
    return {name for name in stored.flat(tree) if name.startswith(prefixes)}


class LeavesTest(commands.FolderTestCase):
    def drop_in(self, *flags):
        flags = "--last=3", "--drop_in", "--output=out", "--overwrite", *flags
        self.printed = self.succeeds("average", "run", *flags)
        return stored.read("out/3/default")

    @common.named(
        a_layer_named_optimizer=({"params": {"optimizer": LAYER}, "step": 0}, "params"),
        moment_names=(dict.fromkeys(["count", "mu", "nu", "dense"], LAYER), ""),
        a_head_beside_a_model=({"model": PARAMS, "lm_head": LAYER, "t": SCALAR}, ""),
        counters=(
            {
                "params": PARAMS,
                "scaler": dynamic_scale.DynamicScale(),
                **dict.fromkeys(["lr", "step", "tokens_seen"], SCALAR),
            },
            "params",
        ),
        fp8=(
            {
                "params": PARAMS,
                "_overwrite_with_gradient": {"d": {"a": np.ones(9, "f")}},
            },
            "params",
        ),
        adafactor=({"w": PARAMS, "tx_state": optax.adafactor(0.1).init(PARAMS)}, "w"),
        two_players=(
            {"g": PARAMS, "opt_g": optax.adafactor(0.1).init(PARAMS), "d": LAYER},
            ("g", "d"),
        ),
        muon=(
            {"params": PARAMS, "opt": optax.contrib.muon(0.1).init(PARAMS)},
            "params",
        ),
        multi_steps=(
            {"params": PARAMS, "opt": optax.MultiSteps(optax.sgd(1), 2).init(PARAMS)},
            "params",
        ),
        momentum_in_a_tuple=((PARAMS, optax.sgd(0.1, 0.9).init(PARAMS)), "0"),
        adam_by_hand=({"params": PARAMS, "m": PARAMS, "v": PARAMS}, "params"),
        haiku=(
            (
                PARAMS,
                {"bn/~/mean_ema": {"average": np.ones(2, "f"), "counter": 0}},
                ADAM,
            ),
            ("0", "1.bn/~/mean_ema.average"),
        ),
        a_trained_loss=({"model": PARAMS, "loss": {"logit_scale": SCALAR}}, ""),
        a_history=(
            {"params": PARAMS, "opt": ADAM, "history": {"val": np.ones(5, "f")}},
            "params",
        ),
        sac=(
            {
                "actor": PARAMS,
                "actor_opt": ADAM,
                "log_alpha": SCALAR,
                "alpha_opt": optax.adam(0.1).init(SCALAR),
                "epsilon": SCALAR,
            },
            ("actor.", "log_alpha"),
        ),
        copies_and_statistics=(
            {
                "params": PARAMS | {"logit_scale": SCALAR},
                "ema_params": PARAMS,
                "batch_stats": {"mean": np.ones(2, "f")},
                "opt_state": ADAM,
            },
            ("params", "ema_params", "batch_stats"),
        ),
    )
    def test_a_role_is_the_same_in_every_form(self, tree, prefixes):
        run = oe.posthoc.load(save(tree), root="")
        expected = names(tree, *np.atleast_1d(prefixes).tolist())
        self.assertEqual(averaged(found := self.drop_in()), expected)
        self.assertEqual(found.keys(), stored.flat(tree).keys())
        self.assertEqual(averaged(stored.flat(run.reconstruct(last=3))), expected)
        for output, flags in (("plain", []), ("all.safetensors", ["--root="])):
            self.succeeds("average", "run", "--last=3", f"--output={output}", *flags)
            self.assertEqual(averaged(stored.read(output)), expected)

    def test_a_model_inside_its_optimizer(self):
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        both = nnx.ModelAndOptimizer(model, optax.adam(0.1))
        save({"optimizer": nnx.state(both), "loss": SCALAR})
        expected = {f"optimizer.model.{x}.value" for x in ("kernel", "bias")}
        self.assertEqual(averaged(self.drop_in()), expected)
        self.assertIn("Averaged: optimizer/model.\n", self.printed)
        self.assertIn("input: loss, optimizer/opt_state, optimizer/step.", self.printed)

    def test_other_state_is_copied_even_if_it_is_not_finite(self):
        losses = {1: np.inf, 2: 0.5, 3: np.nan}
        trees = {
            n: {"params": filled(PARAMS, n), "best_loss": np.float32(x)}
            for n, x in losses.items()
        }
        stored.manager(P("run").resolve(), trees)
        self.assertTrue(np.isnan(self.drop_in()["best_loss"]))

    def test_schedule_free_evaluates_to_the_mean(self):
        tx, params = optax.contrib.schedule_free_adamw(0.1), {"w": jnp.arange(3.0)}
        state, trees = None, {}
        for n in (1, 2, 3):
            state, params = common.train(tx, params, [params] * 2, state)
            trees[n] = {"params": params, "opt_state": state}
        stored.manager(P("run").resolve(), trees)
        self.drop_in()
        found = ocp.PyTreeCheckpointer().restore(P("out/3/default").resolve(), trees[3])
        *inputs, result = (
            optax.contrib.schedule_free_eval_params(x["opt_state"], x["params"])["w"]
            for x in (*trees.values(), found)
        )
        np.testing.assert_allclose(result, np.mean(inputs, 0), atol=1e-6)

    def test_a_tracker_changes_no_role(self):
        tx, state, trees = common.with_sgd(oe.posthoc.track(mask="w")), None, {}
        params = {"w": jnp.zeros(2), "masked": jnp.zeros(2)}
        for n in (1, 2, 3):
            state, params = common.climb(tx, params, 1, state)
            stats = {"mean": jnp.full(2, 1.0 * n)}
            trees[n] = {"params": params, "opt_state": state, "batch_stats": stats}
        run = oe.posthoc.load(stored.manager(P("run").resolve(), trees))
        for target in ({"last": 3}, {"weights": [1, 1, 1]}):
            found = stored.flat(run.reconstruct(**target))
            np.testing.assert_allclose(list(found.values()), np.full((3, 2), 2), 1e-5)

    def test_a_root_narrows_and_changes_no_role_outside_the_optimizer(self):
        save({"state": {"params": PARAMS, "opt_state": ADAM, "lr": SCALAR}})
        found = self.average("run", "--last=3", "--root=state")
        self.assertEqual(averaged(found), {"params.dense.bias", "params.dense.kernel"})
        self.assertIn("opt_state.0.mu.dense.bias", found)
        shutil.rmtree("out")
        found = self.average("run", "--last=3", "--root=state/opt_state/0/mu")
        self.assertEqual(averaged(found), {"dense.bias", "dense.kernel"})

    def test_the_latest_step_of_a_list_gives_the_rest(self):
        state = {"params": PARAMS, "opt_state": ADAM, "step": np.int32(0)}
        stored.manager(
            P("run").resolve(), {n: filled(state, n) for n in (500, 1000, 1500)}
        )
        self.succeeds(
            "average", *sorted(P("run").glob("*0")), "--drop_in", "--output=out"
        )
        found = stored.read("out/1500/default")
        self.assertEqual((found["step"], found["opt_state.0.count"]), (1500, 1500))
        np.testing.assert_array_equal(found["params.dense.bias"], 1000)

    def test_an_unclear_subtree_is_refused_until_a_flag_settles_it(self):
        save({"params": PARAMS, "other": PARAMS, "step": 0})
        message = "unclear whether 'other'.*--include=other.*--exclude=other"
        self.assert_fails(message, "run", "--last=3")
        self.assertRegex(self.succeeds("info", "run"), "other/dense/bias +unclear")
        self.assertLen(averaged(self.drop_in("--include=other")), 4)
        self.assertLen(averaged(self.drop_in("--exclude=other")), 2)
        self.assertLen(averaged(self.drop_in("--root=params")), 2)

    @common.named(
        gradients=({"params": PARAMS, "opt": ADAM, "grad_accum": PARAMS}, "grad_accum"),
        unnamed_twins=((PARAMS, PARAMS, 0), "0"),
        a_trained_scalar=(
            {"w": PARAMS, "x": SCALAR, "o": optax.adam(1).init(SCALAR)},
            "x",
        ),
        a_history=({"params": PARAMS, "history": {"val": np.ones(5, "f")}}, "history"),
        an_array=({"params": PARAMS, "step": 0, "extra": {"x": np.ones(3)}}, "extra"),
    )
    def test_what_could_be_either_is_refused(self, tree, name):
        save(tree)
        self.assert_fails(
            f"unclear whether '{name}'.*--include={name} ", "run", "--last=3"
        )

    def test_exclude_wins_and_a_glob_must_match(self):
        save({"params": PARAMS, "opt_state": ADAM, "lr": SCALAR, "step": np.int32(0)})
        flags = "--include=lr", "--include=**/mu", "--exclude=**/bias"
        expected = {"lr", "params.dense.kernel", "opt_state.0.mu.dense.kernel"}
        self.assertEqual(averaged(self.drop_in(*flags)), expected)
        shown = self.succeeds("info", "run", *flags)
        self.assertRegex(shown, r"params/dense/bias +other state +--exclude=\*\*/bias")
        for flag, message in (
            ("--exclude=bias", r"matches no leaf and no file.*mean '\*\*/bias'"),
            ("--include=step", "matches no floating-point leaf"),
            ("--exclude=params", "has no weights to average"),
        ):
            self.assert_fails(message, "run", "--last=3", flag)
        self.assertRaisesRegex(TypeError, "a glob", oe.posthoc.load, "run", include=3)

    def test_an_excluded_head_may_change_its_shape(self):
        trees = {n: {"w": np.float32([n]), "head": np.ones(n, "f")} for n in (1, 3)}
        run = oe.posthoc.load(stored.run(P("run"), "npz", trees), exclude="head")
        np.testing.assert_equal(run.reconstruct(), {"w": [2], "head": np.ones(3)})

    def test_export_reports_its_progress_and_what_it_did(self):
        run, calls = oe.posthoc.load(save({"params": PARAMS, "opt": ADAM, "n": 0})), []
        done = run.export(run.fit(last=2), "out", progress=lambda *x: calls.append(x))
        self.assertEqual(calls[-1], (2 * 80 + 8,) * 2)
        self.assertEqual(done[2:5], (["params"], ["n"], ["opt"]))
        self.assertEqual([x for _, x in done.inputs.values()], [0.5, 0.5])
        self.assertEqual(oe.posthoc.load(done.path).provenance["target"], "last=2")


class FilesTest(commands.FolderTestCase):
    def setUp(self):
        super().setUp()
        stored.trainer_run(*({"w": np.full(999, n, "f")} for n in (1, 2, 3)), shards=1)

    def add(self, name, write=lambda path, n: stored.file(path, stored.level(n))):
        for n in (1, 2, 3):
            (path := P(f"run/checkpoint-{n}", name)).parent.mkdir(exist_ok=True)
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
        flags = "--last=3", "--output=one.safetensors", "--dtype=float16"
        out = self.succeeds("average", "run", *flags)
        found = stored.read("one.safetensors")
        self.assertEqual(found.keys(), {"w", "head.b", "head.w"})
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

    def test_a_component_with_a_number_is_averaged_and_a_step_is_named(self):
        self.add("timestep_embedder_2/model.safetensors")
        self.add("step_2/model.safetensors")
        self.assertIn("Left out: step_2/.", self.drop_in())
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


class StoredAverageTest(commands.FolderTestCase):
    def setUp(self):
        super().setUp()
        self.model, trees, self.averages = models.MLP(), {}, {}
        tx = optax.chain(optax.adam(0.1), oe.ema_params(0.5, mask="linear*"))
        optimizer = nnx.Optimizer(self.model, tx, wrt=nnx.Param)
        for n in (1, 2, 3):
            models.nnx_step(self.model, optimizer)
            both = nnx.state({"model": self.model, "optimizer": optimizer})
            trees[n] = jax.tree.map(lambda x: x, both)
            self.averages[n] = nnx.state(oe.get_ema(optimizer, self.model))
        self.trees, _ = trees, stored.manager(P("run").resolve(), trees)

    @parameterized.parameters(False, True)
    def test_load_ema_gives_a_whole_model(self, is_abstract):
        fresh = nnx.eval_shape(models.MLP) if is_abstract else models.MLP(seed=1)
        found = oe.load_ema("run", fresh)
        common.assert_same_bits(nnx.state(found), self.averages[3])
        self.assertEqual(found(models.BATCH).shape, (8, 2))

    def test_load_ema_fills_linens_variables(self):
        variables = {
            "params": filled(PARAMS, 5),
            "batch_stats": {"mean": np.ones(2, "f")},
        }
        state = oe.ema_params().init(filled(PARAMS, 2))
        path = stored.orbax(P.cwd() / "a", variables | {"opt_state": state})
        found = oe.load_ema(path, filled(variables, 0))
        np.testing.assert_equal(found, variables | {"params": filled(PARAMS, 2)})

    def test_extract_names_what_it_copies_and_leaves_out(self):
        out = self.succeeds("extract", "run", "--output=out", "--dtype=bfloat16")
        self.assertIn("Averaged: model/linear1, model/linear2.", out)
        self.assertIn("last input: model/bn, model/dropout.\nLeft out: optimizer.", out)
        found = oe.load_weights("out")
        self.assertEqual(found["linear1"]["bias"].dtype, jnp.bfloat16)
        self.assertEqual(found["bn"]["mean"].dtype, jnp.bfloat16)
        self.assertEqual(found["dropout"]["rngs"]["count"].dtype, jnp.uint32)

    @parameterized.parameters("out", "out.safetensors", "out.npz", "out.msgpack")
    def test_extract_and_average_load_the_whole_model_with_one_call(self, name):
        self.succeeds("extract", "run", f"--output=1{name}")
        self.succeeds(
            "average", "run", "--ema=ema", "--root=model", f"--output=2{name}"
        )
        for path in f"1{name}", f"2{name}":
            found = oe.load_weights(path, nnx.eval_shape(models.MLP))
            common.assert_same_bits(nnx.state(found), self.averages[3])

    def test_extract_keeps_a_fixed_variable_under_its_plain_name(self):
        def build(seed):
            features = nnx.Variable(jax.random.normal(jax.random.key(seed), (3, 2)))
            return nnx.Dict(features=features, w=nnx.Param(jnp.ones(2)))

        optimizer = nnx.Optimizer(build(0), oe.ema_params(), wrt=nnx.Param)
        state = nnx.state({"model": build(0), "optimizer": optimizer})
        stored.orbax(P.cwd() / "a", state)
        self.succeeds("extract", "a", "--output=out.safetensors")
        expected = {"features": build(0).features[...], "w": jnp.ones(2)}
        common.assert_same_bits(stored.read("out.safetensors"), expected)

    def test_extract_keeps_linens_other_collections(self):
        state = {
            "params": filled(PARAMS, 5),
            "target_params": filled(PARAMS, 4),
            "batch_stats": {"mean": np.ones(2, "f")},
            "opt_state": oe.ema_params().init(filled(PARAMS, 2)),
            "step": 7,
        }
        self.succeeds("extract", stored.orbax(P.cwd() / "a", state), "--output=out")
        expected = filled(PARAMS, 2) | {"batch_stats": state["batch_stats"]}
        np.testing.assert_equal(oe.load_weights("out"), expected)

    def test_exclude_leaves_a_part_out_and_loading_says_so(self):
        flags = "--exclude=**/mean", "--exclude=model/linear2", "--output=out"
        out = self.succeeds("extract", "run", *flags)
        self.assertIn("Left out: model/bn/mean, model/linear2, optimizer.", out)
        with self.assertWarnsRegex(oe.UnfilledWarning, "3 of .*'bn/mean', 'linear2/"):
            oe.load_weights("out", models.MLP())

    @parameterized.parameters(
        ("--include=model", "takes no --include"),
        ("--exclude=modle", "matches no leaf and no file"),
        ("--exclude=model/linear*", "leaves out every averaged weight"),
    )
    def test_extract_refuses_globs_that_make_no_sense(self, flag, message):
        self.assert_fails(message, "run", flag, subcommand="extract")

    def test_a_changed_fit_still_means_its_stored_average(self):
        run = oe.posthoc.load("run", root="model")
        fit = run.fit(ema="ema")
        same, shorter = fit._replace(error=1), fit._replace(coefficients=[[0], [1]])
        self.assertEqual(same.name, "ema=ema")
        for changed, step in (same, 3), (shorter, 2):
            (found,) = run.reconstruct_all([changed], like=models.MLP())
            common.assert_same_bits(nnx.state(found), self.averages[step])

    def test_extract_puts_the_average_in_the_place_of_the_weights(self):
        out = self.succeeds("extract", "run", "--step=2", "--drop_in", "--output=out")
        self.assertIn("Averaged: model/linear1, model/linear2.", out)
        self.assertEqual(os.listdir("out"), ["2"])
        path, expected = P("out/2/default").resolve(), self.trees[2]
        found = ocp.StandardCheckpointer().restore(path, expected)
        common.assert_same_bits(found["model"], self.averages[2])
        common.assert_same_bits(found["optimizer"], expected["optimizer"])

    def test_a_stored_average_is_a_target(self):
        run = oe.posthoc.load("run", root="model")
        found = run.reconstruct(ema="ema", like=models.MLP(seed=1))
        common.assert_same_bits(nnx.state(found), self.averages[3])
        self.assert_fails(r"no average named 'x'.*\['ema'\]", "run", "--ema=x")

    def test_two_averages_of_one_name_are_refused(self):
        second = nnx.state(oe.ModelEMA(self.model, oe.ema_params(0.9)))
        stored.manager(P("both").resolve(), {3: {**self.trees[3], "ema": second}})
        message = "Two averagers named 'ema'.*its own name="
        self.assert_fails(message, "both", "--ema=ema")
        self.assert_fails(message, "both", subcommand="extract")


if __name__ == "__main__":
    absltest.main()
