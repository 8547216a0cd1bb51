"""Averages as files: what an output holds, and the account of it that is returned."""

import dataclasses
import zlib
from collections.abc import Collection, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from etils import epath

from optax_ema_ext._checkpoints import _vocabulary, formats
from optax_ema_ext._checkpoints.engine import _plan
from optax_ema_ext._checkpoints.engine._executor import Progress
from optax_ema_ext._checkpoints.engine._plan import Plan
from optax_ema_ext._checkpoints.outputs import _provenance, _report, _writing
from optax_ema_ext._checkpoints.outputs._publish import Destination
from optax_ema_ext._checkpoints.rules import _completeness
from optax_ema_ext._checkpoints.rules._roles import CODES, Kind
from optax_ema_ext._checkpoints.runs import _mixing
from optax_ema_ext._checkpoints.runs._mixing import Recipe
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.storage._team import Team
from optax_ema_ext._checkpoints.stored import _leaves, _names
from optax_ema_ext._checkpoints.stored._contents import Contents, Fate, FileKind
from optax_ema_ext._checkpoints.stored._leaves import Spec
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key, Tree

if TYPE_CHECKING:
    from optax_ema_ext._checkpoints.outputs._extracting import Model

_DTYPES = ("bfloat16", "float16", "float32", "float64")


class Export(NamedTuple):
    """What `Run.export` and `Run.extract` return. It prints as the command's report.

    Subtrees go by their paths in the last input, and are followed by files.

    Attributes:
      path: The output's full path.
      inputs: The path of each input, and its weight, by step.
      averaged: The subtrees that were averaged.
      copied: What was copied from the last input.
      left_out: What the last input has, and the output lacks.
      unread: The files that may hold weights, and were not averaged.
      drop_in_keeps_more: Whether a drop-in output would have some of `left_out`.

    Examples:
      >>> run = oe.posthoc.load("ckpts")
      >>> done = run.export(run.fit(last=2), "mean.safetensors")
      >>> done.averaged, list(done.inputs)
      (['w'], [300, 400])
    """

    path: str
    inputs: dict[int, tuple[str, float]]
    averaged: list[str]
    copied: list[str]
    left_out: list[str]
    unread: list[str]
    drop_in_keeps_more: bool

    def __repr__(self) -> str:
        rows = [(step, f"{x:.4g}", path) for step, (path, x) in self.inputs.items()]
        table = _messages.table([("step", "weight", "input"), *rows], ">><")
        lines = _report.shortened(table)
        advice = ""
        if self.drop_in_keeps_more:
            advice = " To keep all that the trainer needs, pass --drop_in."
        for title, names, end in (
            ("Averaged", self.averaged, ""),
            ("Copied from the last input", self.copied, ""),
            ("Left out", self.left_out, advice),
            ("Not averaged, though they may hold weights", self.unread, ""),
        ):
            if names:
                lines.append(f"{title}: {_report.listed(names)}.{end}")
        lines.append(f"Wrote {self.path}.")
        return "\n".join(map(_messages.printable, lines))


class Form(NamedTuple):
    """What an output is to hold; see `Run.export`."""

    dtype: Any = None
    drop_in: bool = False
    optimizer: bool = True

    def check(self, path: epath.Path) -> None:
        """Raises if no run could be written to `path` in this form."""
        checked_dtype(self.dtype)
        if self.drop_in and formats.by_suffix(path):
            raise ValueError(
                f"A drop-in output is a folder, as the run is, and {path.name} names a "
                "file. Leave out the suffix, or --drop_in."
            )


class Job(NamedTuple):
    """An export that has been worked out, but not written."""

    recipe: Recipe
    plan: Plan
    contents: Contents
    destination: Destination

    def write(self, progress: Progress | None, team: Team | None = None) -> Export:
        """Writes the output. Every process of `team` must have the same job."""
        contents = dataclasses.replace(self.contents, team=team or Team())
        digests = contents.team.gather(self._digest())
        if len(set(digests)) > 1:
            raise ValueError(
                "The processes see different checkpoints, or were given different "
                "arguments. If the run is still saving, name the last step with --step "
                "(in Python, step=)."
            )
        done = _account(self.recipe, self.plan, contents, self.destination.path)
        _writing.write(self.plan, contents, self.destination, progress)
        return done

    def _digest(self) -> int:
        """A hash that differs between jobs that would not write parts of one output."""
        contents = self.contents
        (mixes,) = self.plan.results
        arrays = [
            (key, spec, mixes[key].base, sorted(mixes[key].weights.items()))
            for key, spec in sorted(contents.specs.items())
        ]
        inputs = [str(view.checkpoint.path) for view in self.plan.inputs]
        form = contents.provenance, contents.drop_in, contents.memory
        files = str(self.destination.path), sorted(self.destination.files)
        return zlib.crc32(repr((arrays, inputs, form, files)).encode())


class Request(NamedTuple):
    """An export, as it is asked for.

    Attributes:
      path: The output.
      form: What it is to hold.
      overwrite: Whether it may replace an earlier output.
      is_scored: Whether it is a candidate of a search; see `_mixing.plan`.
      model: For `extract`, the stored leaves that it is a copy of.
    """

    path: epath.Path
    form: Form
    overwrite: bool = False
    is_scored: bool = False
    model: "Model | None" = None


def job(
    points: Sequence[Point],
    inputs: Collection[epath.Path],
    recipe: Recipe,
    request: Request,
) -> Job:
    """Works out an export, and reads no weights. `inputs` are the user's paths."""
    if request.form.drop_in:
        recipe = recipe._replace(last=recipe.live or recipe.last)
        recipe.last.check_drop_in()
    request.form.check(request.path)
    if request.model is None:
        plan, tree = _plan_an_average(recipe, request)
    else:
        plan, tree = _plan_a_copy(recipe.last, request.model, request.form)
    contents = _contents(recipe, request, plan, tree)
    _mixing.warn_if_rough(recipe)
    if request.model is None:
        _check_completeness(points, recipe.last, contents)
    place = _writing.destination(
        plan, contents, request.path, inputs, request.overwrite
    )
    return Job(recipe, plan, contents, place)


def _plan_an_average(recipe: Recipe, request: Request) -> tuple[Plan, Tree]:
    """The plan for an export of an average, and the structure of its output."""
    last = recipe.last
    form = request.form
    kept = last.kept(whole=form.drop_in, optimizer=form.optimizer)
    tree = _tree(last, kept, form.drop_in, form.optimizer)
    paths = last.checkpoint.names_in_one_file()
    if paths and formats.by_suffix(request.path) and not last.options.root:
        kept = [key for key in kept if key in paths]
        tree = _keys.nest({paths[key]: last.checkpoint.leaves[key] for key in kept})
    specs = {key: last.specs[key] for key in kept if key in last.specs}
    weights = {key: spec for key, spec in last.weights.items() if key in specs}
    specs |= cast(weights, last.codes, checked_dtype(form.dtype))
    return _mixing.plan([recipe], last, specs, request.is_scored), tree


def _plan_a_copy(last: Point, model: "Model", form: Form) -> tuple[Plan, Tree]:
    """The plan that copies the leaves of `model`, and the structure of its output."""
    leaves = _leaves.leaves_of(model.tree).values()
    view = last.checkpoint.view({leaf.key: leaf for leaf in leaves})
    weights = {}
    codes = set()
    for key, spec in view.specs.items():
        if key in model.averaged or last.roles[key].kind is Kind.WEIGHT:
            weights[key] = spec
        if spec.dtype.itemsize == 1 or last.roles[key] == CODES:
            codes.add(key)
    specs = {**view.specs, **cast(weights, codes, checked_dtype(form.dtype))}
    plan = _plan.copying(view, specs)
    return plan._replace(memory=last.options.memory), model.tree


def _contents(recipe: Recipe, request: Request, plan: Plan, tree: Tree) -> Contents:
    last = recipe.last
    form = request.form
    inputs = [(x.checkpoint.name, x.step, share) for x, share in recipe.shares.items()]
    return Contents(
        tree=tree,
        specs=plan.specs,
        unchanged=plan.specs.keys() - last.weights.keys() if form.drop_in else (),
        provenance=_provenance.record(inputs, recipe.name, last.options.root or None),
        memory=plan.room,
        root=last.options.root,
        is_file=formats.by_suffix(request.path) is not None,
        drop_in=form.drop_in,
        optimizer=form.optimizer,
        dtype=checked_dtype(form.dtype),
        overruled=last.file_fates,
    )


def _check_completeness(
    points: Sequence[Point], last: Point, contents: Contents
) -> None:
    """Compares a trainer's last step with the step before it, if there is one."""
    earlier = [x for x in points if x.named_step < last.named_step and not x.is_gone]
    if earlier and last.is_the_trainers:
        previous = earlier[-1].checkpoint
        _completeness.check(last.checkpoint, previous, contents, last.options.strict)


def checked_dtype(dtype: Any) -> np.dtype | None:
    """The dtype that the user asked for, which must be one that an output can have."""
    if dtype is None:
        return None
    try:
        name = np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = repr(dtype)
    if name not in _DTYPES:
        raise ValueError(f"`dtype` must be one of {', '.join(_DTYPES)}; got {name}.")
    return np.dtype(dtype)


def cast(
    weights: Mapping[Key, Spec], codes: Collection[Key], dtype: np.dtype | None
) -> dict[Key, Spec]:
    """The weights that take `dtype`. Quantized codes and their scales do not."""
    if dtype is None:
        return {}
    fixed = _quantized(weights, codes)
    specs = {}
    for key, spec in weights.items():
        if key not in fixed and spec.dtype.kind != "c":
            specs[key] = Spec(spec.shape, dtype)
    return specs


def _quantized(weights: Collection[Key], codes: Collection[Key]) -> set[Key]:
    """The codes and their scales. Without any scale, nothing counts as quantized."""
    if not codes:
        return set()
    layers = {_keys.bare(_names.parts(key))[:-1] for key in codes}
    scales = {key for key in weights if _is_a_scale(key, layers)}
    return scales.union(codes) if scales else set()


def _is_a_scale(key: Key, layers: Collection[Key]) -> bool:
    """Whether a leaf is named as a scale, one or two levels below one of `layers`."""
    path = _keys.bare(_names.parts(key))
    for levels in (1, 2):
        layer = path[:-levels]
        name = "/".join(path[-levels:])
        if layer in layers and _vocabulary.QUANTIZATION_SCALE.search(name):
            return True
    return False


def _tree(last: Point, kept: Sequence[Key], drop_in: bool, optimizer: bool) -> Tree:
    """The output's structure, with the lists and empty nodes that the input has."""
    tree = last.checkpoint.tree
    leaves = last.checkpoint.leaves
    if not drop_in:
        first = kept[0]
        root = first[: len(first) - len(last.paths[first])]
        if any(root + last.paths[key] != key for key in kept):
            # The root ends inside a name such as "a.b".
            return _keys.nest({last.paths[key]: leaves[key] for key in kept})
        for name in root:
            tree = tree[name] if isinstance(tree, dict) else tree[int(name)]
        optimizer = optimizer and last.options.root is not None
    return _leaves.pruned(tree, set(kept), by_name=not optimizer)


def _account(
    recipe: Recipe, plan: Plan, contents: Contents, path: epath.Path
) -> Export:
    """Names what an output has of the last input, and what it lacks."""
    last = recipe.last
    template = last.checkpoint
    kept, averaged = _kept_and_averaged(recipe, plan, contents)
    lost = template.leaves.keys() - kept

    fates = template.fates(contents)
    copied_files = []
    lost_files = []
    unread_files = []
    for name, file in template.files.items():
        if file.kind is FileKind.STORE:
            continue
        if fates[name] is Fate.COPIED:
            copied_files.append(name)
        elif fates[name] is Fate.LEFT_OUT:
            lost_files.append(name)
        if file.kind in (FileKind.WEIGHTS, FileKind.SMALL_PICKLE):
            unread_files.append(name)
    lost_kinds = {template.files[name].kind for name in lost_files}
    has_more = bool(lost or lost_kinds - {FileKind.WEIGHTS, FileKind.UNRELATED})

    inputs = {}
    for point, share in recipe.shares.items():
        inputs[point.step] = (str(point.checkpoint.path), share)
    return Export(
        path=str(path),
        inputs=inputs,
        averaged=last.subtrees(averaged),
        copied=last.subtrees(kept - averaged) + _report.folders(template, copied_files),
        left_out=last.subtrees(lost) + _report.folders(template, lost_files),
        unread=_report.folders(template, unread_files),
        drop_in_keeps_more=has_more and last.is_the_trainers and not contents.drop_in,
    )


def _kept_and_averaged(
    recipe: Recipe, plan: Plan, contents: Contents
) -> tuple[Set[Key], Set[Key]]:
    """The last input's leaves that an output has, and which of them are averages."""
    kept = contents.leaves.keys()
    if not recipe.ema:
        (mixes,) = plan.results
        return kept, {key for key, mix in mixes.items() if mix.weights}
    # The leaves of a stored average are named as the weights that they follow.
    last = recipe.last
    try:
        _, by_weight = last.source(recipe.ema)
    except ValueError:
        by_weight = {key: last.checkpoint.leaves[key] for key in kept}
    if not kept & by_weight.keys():
        followed = {leaf.key: weight for weight, leaf in by_weight.items()}
        kept = {followed.get(key, key) for key in kept}
    return kept, kept & by_weight.keys()
