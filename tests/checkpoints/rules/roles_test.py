"""Which leaves are weights, on random training states and random models."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
from absl.testing import absltest, parameterized

from optax_ema_ext._checkpoints.rules._roles import Kind
from tests import common
from tests.checkpoints.rules.states import (
    AWKWARD,
    ORDINARY,
    WRAPPERS,
    array,
    flat,
    kinds,
    network,
    optimizers,
    training_state,
    weights,
    word,
)


class RolesTest(common.TestCase):
    def test_the_optimizers_are_found(self):
        names = {"adam", "muon", "schedule_free", "sam", "lbfgs", "cocob", "dog"}
        self.assertContainsSubset(names, optimizers())
        self.assertGreater(len(optimizers()), 45)

    @parameterized.product(seed=[0, 1], keeps_empty=[True, False])
    def test_a_training_state_gives_its_weights_or_is_refused(self, seed, keeps_empty):
        """Orbax and msgpack keep empty nodes. safetensors, .npz and NNX drop them."""
        rng = np.random.default_rng([seed, keeps_empty])
        outcomes = collections.Counter()
        for name, tx in [*optimizers().items()] * 2:
            tx = WRAPPERS[rng.integers(len(WRAPPERS))](tx) if rng.random() < 0.6 else tx
            tree, expected = training_state(rng, tx)
            found = weights(tree, keeps_empty)
            outcomes[found is None] += 1
            if found is not None:
                self.assertEqual(
                    found, flat(expected)[0].keys(), (name, [*flat(tree)[0]])
                )
        self.assertLessEqual(outcomes[True], 0.1 * outcomes.total())

    @parameterized.parameters(range(4))
    def test_a_model_has_nothing_but_weights(self, seed):
        rng = np.random.default_rng(seed)
        for _ in range(300):
            names = rng.choice(AWKWARD + ORDINARY, 4, replace=False).tolist()
            twin = network(rng, AWKWARD + ORDINARY)
            tree = dict.fromkeys(names[: rng.integers(1, 4)], twin)
            tree[names[-1]] = network(rng, AWKWARD, 3)
            if rng.random() < 0.5:
                tree["model"] = {"embed": {"table": array(9, 2)}, "net": twin}
            if rng.random() < 0.5:
                tree[rng.choice(["logit_scale", "gate", "tau"]).item()] = array()
            if rng.random() < 0.3:
                counter = array(dtype=jnp.int32)
                tree["bn"] = {"mean": array(3), "num_batches_tracked": counter}
                tree["dropout"] = {"rngs": {"count": counter}}
            floats = {key for key, x in flat(tree)[0].items() if x.is_float}
            self.assertEqual(weights(tree), floats, sorted(floats))


# Each is, or holds, a word of the lists by which leaves are judged.
SUSPECT = (
    *("loss", "lr", "step", "tokens", "time", "best", "history", "config", "schedule"),
    *("cls_tokens", "register_tokens", "time_decay", "inner_lr", "step_sizes", "iter"),
    *("metrics", "replay", "rng", "momentum", "velocity", "grads", "count", "opt"),
)
STEP = array(dtype=np.int32)
PARAMS = {"dense": {"kernel": array(3, 5), "bias": array(5)}}
ADAM = jax.eval_shape(optax.adam(1).init, PARAMS)


def suspect_array(rng):
    """Its shape is one that no layer of `network` has."""
    return array(*rng.integers(5, 9, rng.integers(1, 4)).tolist())


class InvariantsTest(common.TestCase):
    @parameterized.parameters(range(3))
    def test_a_name_alone_never_demotes_an_array_with_axes(self, seed):
        """No optimizer shows what is trained, so the array is averaged or refused."""
        rng = np.random.default_rng(seed)
        for _ in range(400):
            tree = {"net": network(rng, ORDINARY)}
            if rng.random() < 0.5:
                tree = {rng.choice(["params", "model", word(rng)]).item(): tree}
            stateless = optax.sgd(1).init({})
            for name, part in {
                "n": STEP,
                "best_loss": array(),
                "tx": stateless,
            }.items():
                if rng.random() < 0.5:
                    tree[name] = part
            path = rng.choice(SUSPECT, rng.integers(1, 3)).tolist()
            tree |= functools.reduce(
                lambda x, k: {k: x}, path[::-1], suspect_array(rng)
            )
            kind = kinds(tree)[tuple(path)]
            self.assertIn(kind, (Kind.WEIGHT, Kind.UNCLEAR), [*flat(tree)[0]])

    @parameterized.product(is_at_the_top=[True, False], seed=[0, 1])
    def test_what_an_optimizer_repeats_is_a_weight(self, is_at_the_top, seed):
        rng = np.random.default_rng(seed)
        makers = optax.adam, optax.lion, optax.rmsprop, optax.adagrad
        for _ in range(40):
            params = {"net": network(rng, ORDINARY, 1)}
            for name in rng.choice(SUSPECT, 3, replace=False).tolist():
                params[name] = array() if rng.random() < 0.4 else suspect_array(rng)
            state = jax.eval_shape(rng.choice(makers)(0.1).init, params)
            prefix = () if is_at_the_top else (rng.choice(SUSPECT[:-1]).item(),)
            tree = {prefix[0]: params} if prefix else dict(params)
            tree |= {"opt_state": state, "n_updates": STEP}
            expected = {prefix + key for key in flat(params)[0]}
            self.assertEqual(weights(tree), expected, [*flat(tree)[0]])


def replicated(tree):
    return jax.tree.map(lambda x: array(8, *x.shape, dtype=x.dtype), tree)


def buffer(rows=64):
    actions = array(rows, dtype=np.int32)
    return {"obs": array(rows, 7), "reward": array(rows), "action": actions}


class KnownStatesTest(common.TestCase):
    @parameterized.parameters("cls_tokens", "register_tokens", "time_decay", "lr_head")
    def test_an_array_beside_a_step_is_a_weight(self, name):
        tree = {"step": STEP, name: array(1, 4), **PARAMS}
        self.assertEqual(weights(tree), {(name,), *flat(PARAMS)[0]})

    @common.named(
        a_buffer=({"params": PARAMS, "x": buffer()},),
        a_buffer_of_floats=(
            {"params": PARAMS, "x": {"s": array(9, 7), "r": array(9)}},
        ),
        a_buffer_beside_twins=({"actor": PARAMS, "critic": PARAMS, "x": buffer()},),
        a_buffer_with_priorities=(
            {"params": PARAMS, "opt": ADAM, "x": buffer() | {"weights": array(64)}},
        ),
        a_queue=(
            {"net": PARAMS, "step": STEP, "x": {"data": array(9, 7), "at": STEP}},
        ),
        a_bare_buffer=({"net": PARAMS, "step": STEP, "replay_data": array(99, 7)},),
        gradients_of_any_network=({"net": PARAMS, "step": STEP, "grads": PARAMS},),
        keras=(
            {
                "trainable_variables": jax.tree.leaves(PARAMS),
                "optimizer_variables": jax.tree.leaves(ADAM),
            },
        ),
        a_sum_of_gradients=({"params": PARAMS, "grad_accum": PARAMS},),
        gradients_of_a_model=({"model": PARAMS, "grads": PARAMS},),
        gradients_named_as_weights=({"params": PARAMS, "grad_params": PARAMS},),
        pmap=(replicated({"params": PARAMS, "step": STEP, "loss_scale": array()}),),
        pmap_with_adam=(
            replicated({"params": PARAMS, "o": ADAM, "loss_scale": array()}),
        ),
        pmap_without_a_counter=(replicated({"params": PARAMS, "loss_scale": array()}),),
        flat_moments=({"params": PARAMS, "x": jax.tree.leaves(ADAM)[1:]},),
        flat_moments_and_count=({"net": PARAMS, "x": jax.tree.leaves(ADAM)},),
        listed_moments=({"params": PARAMS, "x": [PARAMS, PARAMS]},),
        welford=(
            {"net": PARAMS, "x": {"count": array(), "mean": array(7), "m2": array(7)}},
        ),
    )
    def test_it_is_copied_or_refused(self, tree):
        names = "x", "grad_accum", "grads", "grad_params", "loss_scale"
        names += "replay_data", "optimizer_variables"
        others = {kind for key, kind in kinds(tree).items() if key[0] in names}
        self.assertNotEmpty(others)
        self.assertNotIn(Kind.WEIGHT, others)

    @common.named(
        stacked_layers=(
            {"step": STEP, "layers": {"wq": array(4, 8, 8), "ln": array(4, 8)}},
        ),
        a_crf_head=(
            {"model": PARAMS, "crf": {"moves": array(9, 9), "ends": array(9)}},
        ),
        a_listed_copy=(
            {"step": STEP, **dict.fromkeys(("params", "ema"), jax.tree.leaves(PARAMS))},
        ),
        a_layer_named_like_a_sum=(
            {"head": PARAMS, "net": {"count": STEP, "sum_proj": PARAMS}},
        ),
    )
    def test_all_its_floats_are_weights(self, tree):
        floats = {key for key, spec in flat(tree)[0].items() if spec.is_float}
        self.assertEqual(weights(tree), floats)

    @parameterized.parameters(*SUSPECT)
    def test_another_networks_optimizer_demotes_no_array(self, name):
        backbone = {name: array(6, 7), "kernel": array(2, 2)}
        tree = {"step": STEP, "backbone": backbone, "head": PARAMS, "head_opt": ADAM}
        self.assertIn(kinds(tree)["backbone", name], (Kind.WEIGHT, Kind.UNCLEAR))

    def test_a_whole_state_in_a_flat_list_is_refused(self):
        leaves = jax.tree.leaves((PARAMS, ADAM))
        self.assertIsNone(weights(leaves))
        self.assertIsNone(weights({f"arr_{n}": x for n, x in enumerate(leaves)}))

    @parameterized.parameters([array()], [dict.fromkeys(("hi", "lo"), STEP)])
    def test_all_of_braxs_normalizer_comes_from_one_input(self, count):
        """Its fields are those of `RunningStatisticsState` in Brax 0.14.2."""
        normalizer = dict.fromkeys(("mean", "std", "summed_variance"), array(7))
        tree = [normalizer | {"count": count, "std_eps": array()}, {"params": PARAMS}]
        self.assertEqual(weights(tree), {("1", "params", *x) for x in flat(PARAMS)[0]})


if __name__ == "__main__":
    absltest.main()
