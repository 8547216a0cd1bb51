"""Random models and training states, and the roles that their leaves get."""

import functools
import inspect
import warnings

import jax
import numpy as np
import optax
import optax.contrib

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.rules import _leaf_rules
from optax_ema_ext._checkpoints.rules._roles import Kind
from optax_ema_ext._checkpoints.stored._leaves import Spec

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


def kinds(tree, keeps_empty=True):
    specs, empty = flat(tree, keeps_empty)
    roles = _leaf_rules.assign(specs, (), empty)
    return {key: role.kind for key, role in roles.items()}


def weights(tree, keeps_empty=True):
    """The paths of the weights, or None if the tree is refused."""
    by_path = kinds(tree, keeps_empty)
    if Kind.UNCLEAR in by_path.values():
        return None
    return {key for key, kind in by_path.items() if kind is Kind.WEIGHT}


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
