"""Which leaves are weights, on random training states and random models."""

import collections
import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._io._leaves import Spec
from optax_ema_ext._io.inputs import _roles
from optax_ema_ext._io.inputs._roles import Kind
from tests import common

AWKWARD = [
    "optimizer",
    "opt",
    "count",
    "mu",
    "nu",
    "step",
    "loss",
    "lr",
    "state",
    "trace",
    "momentum",
    "v",
    "m",
    "best",
    "history",
    "ema",
    "target",
    "scale",
    "value",
    "tx",
    "inner_state",
    "exp_avg",
    "z",
    "metrics",
]
ORDINARY = [
    "encoder",
    "decoder",
    "head",
    "dense",
    "embed",
    "attn",
    "mlp",
    "norm",
    "proj",
    "lm_head",
    "block",
]
WRAPPERS = (
    lambda tx: tx,
    lambda tx: optax.chain(optax.clip_by_global_norm(1), tx),
    lambda tx: optax.MultiSteps(tx, 2).gradient_transformation(),
    lambda tx: optax.apply_if_finite(tx, 3),
    lambda tx: optax.named_chain(("clip", optax.clip(1)), ("main", tx)),
    lambda tx: optax.chain(tx, oe.ema_params(), optax.contrib.reduce_on_plateau()),
    lambda tx: optax.masked(tx, lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
    lambda tx: optax.multi_transform(
        {"a": tx, "b": optax.set_to_zero()},
        lambda p: jax.tree.map(lambda x: "a" if x.ndim else "b", p),
    ),
)


@functools.cache
def optimizers():
    """Every function of optax that takes a learning rate or an optimizer to wrap."""
    base, found = optax.sgd(0.1, 0.9), {}
    inner = "base_optimizer", "optimizer", "adv_optimizer"
    given = dict.fromkeys(inner, base) | {"learning_rate": 0.1, "key": 0}
    given |= {"l2_norm_clip": 1.0, "noise_multiplier": 1.0, "seed": 0}
    for module in (optax, optax.contrib):
        for name, fn in inspect.getmembers(module, inspect.isfunction):
            signature = inspect.signature(fn)
            names = signature.parameters.keys()
            is_optimizer = not name.startswith(("_", "scale_by", "selective"))
            if is_optimizer and names & {"learning_rate", "max_learning_rate", *inner}:
                with warnings.catch_warnings(action="ignore"):
                    own = names & given.keys() - ({"seed"} if "key" in names else set())
                    found[name] = fn(**{k: given[k] for k in own})
    schedule = optax.linear_schedule(1, 0, 9)
    return found | {
        "momentum": base,
        "scheduled": optax.sgd(schedule),
        "injected": optax.inject_hyperparams(optax.adamw)(schedule),
        "flattened": optax.flatten(optax.adam(0.1)),
        "centered": optax.rmsprop(0.1, centered=True, momentum=0.9),
        "factored": optax.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.9),
    }


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def word(rng):
    return "".join(rng.choice(list("abcdefghijkpqruxy"), 5))


def network(rng, names, depth=2):
    """Layers in dicts and lists. Their widths often agree."""
    if not depth or rng.random() < 0.25:
        a, b = rng.integers(2, 5, 2).tolist()
        return [
            {"kernel": array(a, b), "bias": array(b)},
            {"weight": array(a, b)},
            {"w": array(a, b), "b": array(b), "alpha": array()},
        ][rng.integers(3)]
    if rng.random() < 0.2:
        return [network(rng, names, depth - 1)] * rng.integers(1, 4)
    chosen = rng.choice(names, rng.integers(1, 5), replace=False).tolist()
    return {name: network(rng, names, depth - 1) for name in chosen}


def flat(tree, keeps_empty=True):
    """The leaves, and the empty nodes as Orbax stores them, by path."""

    def is_empty(node):
        return not jax.tree_util.tree_structure(node).children() and not hasattr(
            node, "shape"
        )

    rows = jax.tree.leaves_with_path(tree, is_leaf=is_empty)
    rows = {
        tuple(jax.tree_util.keystr([x], simple=True) for x in k): v for k, v in rows
    }
    specs = {
        key: Spec(x.shape, np.dtype("uint32" if "key" in str(x.dtype) else x.dtype))
        for key, x in rows.items()
        if hasattr(x, "shape")
    }
    return specs, [key for key in rows if key not in specs and keeps_empty]


def weights(tree, keeps_empty=True):
    """The paths of the weights, or None if the tree is refused."""
    specs, empty = flat(tree, keeps_empty)
    kinds = {key: role.kind for key, role in _roles.assign(specs, (), empty).items()}
    if Kind.UNCLEAR in kinds.values():
        return None
    return {key for key, kind in kinds.items() if kind is Kind.WEIGHT}


def training_state(rng, tx):
    """A tree, and the same with None for all that is not a weight."""

    def name(*usual):
        return rng.choice(usual).item() if rng.random() < 0.5 else word(rng)

    params = {
        "first": network(rng, ORDINARY, 0),
        "net": network(rng, AWKWARD + ORDINARY),
    }
    if rng.random() < 0.3:
        params["logit_scale"] = array()
    state = jax.eval_shape(tx.init, params)

    def only_z(node):
        is_free = isinstance(node, optax.contrib.ScheduleFreeState)
        return {"z": node.z} if is_free else None

    z = jax.tree.map(
        only_z, state, is_leaf=lambda x: isinstance(x, optax.contrib.ScheduleFreeState)
    )
    stats = {"bn": {"mean": array(3), "var": array(3)}}
    parts = {
        name("params", "model", "weights"): (params, params),
        name("opt_state", "opt", "tx_state", "opt_g", "optimizer"): (state, z),
        name("step", "global_step"): (array(dtype=np.int32), None),
    }
    scale = {"fin_steps": array(dtype=np.int32), "scale": array()}
    for key, part in (
        (name("batch_stats"), (stats, stats)),
        ("ema_params", (params, params)),
        (name("dynamic_scale", "loss_scale"), (scale, None)),
        (name("lr", "tokens_seen", "best_loss"), (array(), None)),
        (name("rng"), (array(2, dtype=np.uint32), None)),
        ("metrics", ({"acc": array(), "per_class": array(7)}, None)),
    ):
        if rng.random() < 0.4:
            parts[key] = part
    trees = [{key: part[n] for key, part in parts.items()} for n in (0, 1)]
    if rng.random() < 0.2 and "metrics" not in parts and "ema_params" not in parts:
        trees = [list(tree.values()) for tree in trees]
    for _ in range(rng.integers(3)):
        key = name("state", "items", "train_state", "model")
        trees = [{key: tree} for tree in trees]
    return trees


class RolesTest(common.TestCase):
    def test_the_optimizers_are_found(self):
        names = {"adam", "muon", "schedule_free", "sam", "lbfgs", "cocob", "dog"}
        self.assertContainsSubset(names, optimizers())
        self.assertGreater(len(optimizers()), 45)

    @parameterized.product(seed=[0, 1], keeps_empty=[True, False])
    def test_a_training_state_gives_its_weights_or_is_refused(self, seed, keeps_empty):
        """Orbax and msgpack keep empty nodes. safetensors, .npz and NNX drop them."""
        rng, outcomes = (
            np.random.default_rng([seed, keeps_empty]),
            collections.Counter(),
        )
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


if __name__ == "__main__":
    absltest.main()
