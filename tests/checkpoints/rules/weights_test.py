"""Which leaves are averaged, copied and left out, in outputs that Orbax reads back.

Each run has the steps 1, 2 and 3, so a weight's mean is 2, and a copy holds 3.
"""

import pathlib

import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized
from flax import nnx
from flax.training import dynamic_scale

import optax_ema_ext as oe
from tests import commands, common, stored
from tests.checkpoints.levels import PARAMS, averaged, filled

P = pathlib.Path
LAYER = PARAMS["dense"]
SCALAR = np.float32(0)
ADAM = optax.adam(0.1).init(PARAMS)
TRAINING_STATE = {
    "params": PARAMS,
    "opt_state": ADAM,
    "lr": SCALAR,
    "step": np.int32(0),
}


def save(tree):
    trees = {n: filled(tree, n) for n in (1, 2, 3)}
    return stored.manager(P("run").resolve(), trees)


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
        found = self.drop_in()
        self.assertEqual(averaged(found), expected)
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

    def test_a_root_inside_the_optimizer_is_averaged(self):
        save({"state": {"params": PARAMS, "opt_state": ADAM, "lr": SCALAR}})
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

    def test_exclude_wins_over_include(self):
        save(TRAINING_STATE)
        flags = "--include=lr", "--include=**/mu", "--exclude=**/bias"
        expected = {"lr", "params.dense.kernel", "opt_state.0.mu.dense.kernel"}
        self.assertEqual(averaged(self.drop_in(*flags)), expected)
        shown = self.succeeds("info", "run", *flags)
        self.assertRegex(shown, r"params/dense/bias +other state +--exclude=\*\*/bias")

    @parameterized.parameters(
        ("--exclude=bias", r"matches no leaf and no file.*mean '\*\*/bias'"),
        ("--include=step", "matches no floating-point leaf"),
        ("--exclude=params", "has no weights to average"),
    )
    def test_a_glob_that_makes_no_sense_is_refused(self, flag, message):
        save(TRAINING_STATE)
        self.assert_fails(message, "run", "--last=3", flag)

    def test_a_number_is_no_glob(self):
        save(TRAINING_STATE)
        self.assertRaisesRegex(TypeError, "a glob", oe.posthoc.load, "run", include=3)

    def test_an_excluded_head_may_change_its_shape(self):
        trees = {n: {"w": np.float32([n]), "head": np.ones(n, "f")} for n in (1, 3)}
        run = oe.posthoc.load(stored.run(P("run"), "npz", trees), exclude="head")
        np.testing.assert_equal(run.reconstruct(), {"w": [2], "head": np.ones(3)})

    def test_export_reports_its_progress(self):
        run = oe.posthoc.load(save({"params": PARAMS, "opt": ADAM, "n": 0}))
        calls = []
        run.export(run.fit(last=2), "out", progress=lambda *x: calls.append(x))
        self.assertEqual(calls[-1], (2 * 80 + 8,) * 2)

    def test_export_returns_what_it_did(self):
        run = oe.posthoc.load(save({"params": PARAMS, "opt": ADAM, "n": 0}))
        done = run.export(run.fit(last=2), "out")
        self.assertEqual(done[2:5], (["params"], ["n"], ["opt"]))
        self.assertEqual([x for _, x in done.inputs.values()], [0.5, 0.5])
        self.assertEqual(oe.posthoc.load(done.path).provenance["target"], "last=2")


if __name__ == "__main__":
    absltest.main()
