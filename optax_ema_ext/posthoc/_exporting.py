"""Averages as files: which leaves an output has, and which of them are averaged."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath
from jax.typing import DTypeLike

from optax_ema_ext._io import _checkpoint, _names, _storage, formats
from optax_ema_ext._io._checkpoint import Checkpoint, Contents, Spec, Stored, Unreadable
from optax_ema_ext._io._storage import Location
from optax_ema_ext._io.engine import _executor
from optax_ema_ext._io.engine._plan import Mix, Plan
from optax_ema_ext._io.inputs import _sameness
from optax_ema_ext._io.outputs import _provenance, _publish
from optax_ema_ext._io.outputs._writing import Export
from optax_ema_ext._tree import _arrays, _keys
from optax_ema_ext._tree._keys import Key, Tree
from optax_ema_ext.posthoc import _mixing
from optax_ema_ext.posthoc._series._types import Series
from optax_ema_ext.posthoc._snapshots import _folder
from optax_ema_ext.posthoc._solver import Fit

_DTYPES = ("bfloat16", "float16", "float32", "float64")


class Form(NamedTuple):
    """The arguments of `Run.export` that say what an output is like."""

    dtype: DTypeLike | None = None
    overwrite: bool = False
    drop_in: bool = False
    optimizer: bool = True


def prepare(series: Series, fit: Fit, form: Form) -> Export:
    """Works out the output for a fit. It reads no weights."""
    if form.drop_in and series.is_snapshots:
        raise ValueError(
            "A drop-in output is a copy of a training checkpoint, and snapshots hold "
            "only weights. Export without drop_in, or lay the average over your state "
            "with reconstruct(like=...)."
        )
    dtype = None if form.dtype is None else _checked(form.dtype)
    table = _mixing.coefficients(series, fit)
    end = len(table) - 1
    template, specs = series.points[end].checkpoint, series.default_specs(end)
    model: dict[Key, Stored] = _names.within(template.leaves, series.root)
    state = (
        _optimizer_state(template, model)
        if form.drop_in or not form.optimizer
        else set()
    )
    ignored = {key for key, leaf in model.items() if leaf.key in state}
    if form.drop_in:  # A Python float is a timer or a learning rate, and not a weight.
        ignored |= {
            k for k, x in specs.items() if model[k].is_number and x.dtype == float
        }
    specs = {key: x for key, x in specs.items() if key not in ignored}
    plan = _mixing.plan(series, [table], specs, end, ignored)
    averaged = {key for key, mix in plan.results[0].items() if mix.weights}
    for key in (averaged if form.drop_in else specs) if dtype is not None else ():
        if _arrays.is_weight(specs[key]) and specs[key].dtype.kind != "c":
            specs[key] = Spec(specs[key].shape, dtype)
    plan, unchanged = plan._replace(specs=specs), set()

    if form.drop_in:
        kept = {
            k: x for k, x in template.leaves.items() if form.optimizer or k not in state
        }
        tree = _checkpoint.pruned(
            template.tree, set(kept.values()), by_name=not form.optimizer
        )
        plan = _in_place(plan, {key: model[key].key for key in specs}, kept)
        unchanged = plan.specs.keys() - {model[key].key for key in averaged}
    else:
        kept = {key: leaf for key, leaf in model.items() if key not in ignored}
        tree = _subtree(template.tree, kept, series.root is None or not form.optimizer)
    rows = zip(series.points, table, strict=False)
    inputs = [(x.checkpoint.path, x.step, row.sum()) for x, row in rows if row.any()]
    contents = Contents(
        tree,
        plan.specs,
        unchanged,
        _provenance.record(inputs, fit._target, series.root or None),
        _executor.budget(plan, series.memory),
        series.root,
        form.drop_in,
        form.optimizer,
        dtype,
    )
    # The previous step shows whether the last one's save is unfinished. The average may
    # not use that step, so it need not be readable. The Hub is skipped, since opening a
    # step there downloads it, and a revision is always complete.
    if end and not series.is_snapshots and not _storage.is_on_hub(template.path):
        with contextlib.suppress(Unreadable, FileNotFoundError):
            _sameness.check_complete(template, series.points[end - 1].checkpoint)
    return Export(plan, template, contents, series.inputs)


def _optimizer_state(template: Checkpoint, model: Mapping[Key, Stored]) -> set[Key]:
    """The stored paths of the optimizer's state. The root's own name does not count."""
    names = {key: key for key in template.leaves} | {x.key: k for k, x in model.items()}
    named = {key for key, name in names.items() if _names.is_optimizer(name)}
    return named | _names.unnamed_optimizer(template.leaves)


def _in_place(plan: Plan, paths: Mapping[Key, Key], kept: Mapping[Key, Stored]) -> Plan:
    """`plan` by stored paths, and with copies of the last input's other leaves."""
    *earlier, last = plan.inputs
    whole = last.checkpoint.view(kept)
    inputs = [
        x.renamed({k: v for k, v in paths.items() if k in x.specs}) for x in earlier
    ]
    mixes = dict.fromkeys(whole.specs, Mix(len(earlier), {}))
    mixes |= {paths[key]: mix for key, mix in plan.results[0].items()}
    specs = {**whole.specs, **{paths[key]: x for key, x in plan.specs.items()}}
    return Plan([*inputs, whole], specs, [mixes], plan.compared)


def _subtree(tree: Tree, leaves: Mapping[Key, Stored], drop_optimizer: bool) -> Tree:
    """The tree of `leaves`, with the lists and empty nodes that `tree` has there."""
    new, leaf = next(iter(leaves.items()))
    above = leaf.key[: len(leaf.key) - len(new)]
    if any(above + key != x.key for key, x in leaves.items()):
        return _keys.nest(leaves)  # The root ends inside a name such as "a.b".
    for part in above:
        tree = tree[part] if isinstance(tree, dict) else tree[int(part)]
    return _checkpoint.pruned(tree, set(leaves.values()), by_name=drop_optimizer)


def _checked(dtype: DTypeLike) -> np.dtype:
    try:
        name = np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = repr(dtype)
    if name not in _DTYPES:
        raise ValueError(f"`dtype` must be one of {', '.join(_DTYPES)}; got {name}.")
    return np.dtype(dtype)


def locate(output: Location) -> epath.Path:
    path = _storage.locate(output)
    if any(map(_folder.parse, _publish.real(path).parts)):
        raise ValueError(f"{path} is part of a snapshot. Choose another output.")
    return path


def export(
    series: Series,
    fit: Fit,
    path: epath.Path,
    form: Form,
    progress: _executor.Progress | None = None,
) -> list[str]:
    """See `Run.export`. It returns the names of what was left out of the output."""
    job = prepare(series, fit, form)
    _mixing.warn_if_rough(series, fit)
    job.write(path, form.overwrite, progress)
    return left_behind(job, files=not formats.by_suffix(path))


def left_behind(job: Export, *, files: bool = True) -> list[str]:
    """The subtrees, items and files of the last input that an output lacks."""
    paths = job.contents.paths
    kept = {x[:n] for x in map(_names.parts, paths) for n in range(len(x))}
    tops = set()
    for path in (_names.parts(key) for key in job.template.leaves if key not in paths):
        tops.add(
            next((path[:n] for n in range(len(path)) if path[:n] not in kept), path)
        )
    names = sorted(map(_keys.spell, tops))
    return names + (job.template.left_behind(job.contents) if files else [])


def listed(names: Sequence[str], most: int = 12) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
