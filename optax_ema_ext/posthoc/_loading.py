"""Weights from a checkpoint on disk: an averager's, or those in any field."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from optax_ema_ext._checkpoints.engine import _executor, _plan
from optax_ema_ext._checkpoints.outputs import _like
from optax_ema_ext._checkpoints.rules import _averages, _discovery
from optax_ema_ext._checkpoints.rules._options import Options
from optax_ema_ext._checkpoints.rules._roles import Kind
from optax_ema_ext._checkpoints.rules._selection import RoleError, Selection
from optax_ema_ext._checkpoints.runs import _embedded
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.storage._storage import Location
from optax_ema_ext._checkpoints.stored import _names
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint, View
from optax_ema_ext._checkpoints.stored._leaves import Stored
from optax_ema_ext._tree import _overlay, _paths
from optax_ema_ext._tree._matching import Rename
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key, Tree
from optax_ema_ext.posthoc import _run


def load_weights(
    path: Location,
    like: Tree = None,
    *,
    root: str | None = None,
    step: int | None = None,
    rename: Rename = None,
) -> Tree:
    """Returns the weights in a checkpoint, such as an average in a field of its own.

    It reads only the arrays that it returns, and needs neither the optimizer nor the
    run's devices. For an average that is inside the optimizer's state, see `load_ema`.

    Args:
      path: A checkpoint in any format that `posthoc.load` reads, an output of this
        library, or a run's folder.
      like: A pytree or an NNX Module, real or abstract. It gives the result its
        structure, dtypes and sharding, and any leaf that the checkpoint lacks.
      root: The subtree to read, such as "ema_params". By default it is everything but
        the optimizer's state.
      step: The step to read from a run's folder, as `optax-ema info` lists them. By
        default it is the latest.
      rename: Maps the stored paths to those of `like`, as in `set_ema`.

    Returns:
      A copy of `like`; without it, nested dicts of NumPy arrays.

    Raises:
      ValueError: If the weights hold NaN.

    Warns:
      UnfilledWarning: If the checkpoint has no value for a weight of `like`.

    Examples:
      >>> oe.load_weights("ckpts", {"w": jnp.zeros(1)}, step=300)
      {'w': Array([300.], dtype=float32)}
    """
    if isinstance(like, str):
        raise TypeError(f"`like` must be a tree or a Module. Write root={like!r}.")

    def read(include: Sequence[str]) -> Tree:
        run = _run.load(path, root=root, include=include)
        try:
            return run.reconstruct(last=1, step=step, like=like, rename=rename)
        except _executor.NotFinite as error:
            raise ValueError(f"{error.cause} Read an earlier step=.") from None

    try:
        return read(include=())
    except RoleError as error:  # One checkpoint is read whatever its leaves' roles.
        return read(include=error.subtrees)


def load_ema(
    checkpoint: Location,
    params: Tree = None,
    *,
    name: str | None = None,
    rename: Rename = None,
) -> Tree:
    """Returns the averaged weights in an Orbax training checkpoint, as `get_ema` would.

    It needs neither the optimizer nor the run's devices. The leaves of `params` that
    have no average, such as BatchNorm statistics, get the checkpoint's live values.

    Args:
      checkpoint: A checkpoint that holds the optimizer's state, or the folder of a
        `CheckpointManager` for its latest step.
      params: A pytree or an NNX Module, real or abstract. It gives the result its
        structure, dtypes and sharding, and any leaf that the checkpoint lacks.
      name: The average to read; see `get_ema`.
      rename: Maps the average's paths to those of `params`, as in `set_ema`.

    Returns:
      A copy of `params`; without it, the stored averages as NumPy arrays.

    Warns:
      UnfilledWarning: If the checkpoint has no value for a weight of `params`.

    Examples:
      >>> import os, orbax.checkpoint as ocp
      >>> state = oe.ema_params().init({"w": jnp.ones(2)})
      >>> ocp.PyTreeCheckpointer().save(os.path.abspath("run"), {"opt_state": state})
      >>> oe.load_ema("run")
      {'w': array([1., 1.], dtype=float32)}
    """
    _, stored = _discovery.checkpoints_in(_storage.locate(checkpoint)).popitem()
    name, tree = _embedded.stored_average(stored, name)
    if params is None:
        return _read_as_stored(stored, tree, rename)
    view = _view_for(params, stored, name, _paths.present(tree), rename)
    return _read_like(params, view)


def _read_as_stored(stored: Checkpoint, tree: Tree, rename: Rename) -> Tree:
    """The leaves of `tree` as NumPy arrays: in that tree, or in dicts if renamed."""
    averages = _paths.present(tree)
    view = stored.view(averages).renamed(_like.renamed(averages, rename))
    result = _like.Memory(view.specs, {})
    _executor.execute(_plan.copying(view, view.specs), [result])
    arrays = result.whole()
    if rename is not None:
        return _keys.nest(arrays)
    return _paths.map_leaves(lambda leaf: arrays.get(leaf.key), tree)


def _read_like(params: Tree, view: View) -> Tree:
    """A copy of `params` with the arrays of `view`, which has the same paths."""
    same_paths = {key: key for key in view.specs}
    form = _like.Like(params, view.specs, same_paths, "params")
    result = _like.Memory(form.specs, form.shards)
    _executor.execute(_plan.copying(view, form.specs), [result], shards=form.shards)
    return form.build(result, {})


def _view_for(
    params: Tree,
    stored: Checkpoint,
    name: str,
    averages: Mapping[Key, Stored],
    rename: Rename,
) -> View:
    """The leaves of the innermost stored model that fits `params`, by its paths."""
    live = _paths.present(_overlay.state(params))
    errors = []
    for leaves, averaged in _models(Selection(stored, Options()), name, averages):
        try:
            return _placed(stored.view(leaves), averaged, live, rename)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _models(
    selection: Selection, name: str, averages: Mapping[Key, Stored]
) -> Iterator[tuple[Mapping[Key, Stored], Collection[Key]]]:
    """Each model that `params` may stand for, as its leaves and its averaged paths.

    The first is the subtree that the average follows. Then come the subtrees around
    that, such as linen's `{"params": ..., "batch_stats": ...}`.
    """
    leaves = selection.checkpoint.leaves
    roles = selection.roles
    try:
        subtrees, averaged = _averages.follow(selection, leaves.values(), name)
        (followed,) = subtrees  # This raises too, unless there is exactly one.
    except ValueError:
        if any(role.kind is Kind.WEIGHT for role in roles.values()):
            _messages.warn(
                f"It is unclear which weights in {selection.checkpoint.path} the "
                f"average {name!r} follows, so leaves with no average keep the values "
                "that they have in `params`. Restore those as usual.",
                _messages.UnfilledWarning,
            )
        yield averages, averages
        return
    model = {key: leaves[key] for key in selection.kept()} | averaged
    for depth in range(len(followed), -1, -1):
        root = followed[:depth]
        inside = {key[depth:]: x for key, x in model.items() if key[:depth] == root}
        yield inside, {key[depth:] for key in averaged}


def _placed(
    view: View, averaged: Collection[Key], live: Mapping[Key, Any], rename: Rename
) -> View:
    """`view` by the paths of `live`. Every average must have a place there."""
    paths = _like.renamed(view.specs, rename)
    places = _names.match(paths.values(), live)
    averaged_paths = [path for key, path in paths.items() if key in averaged]
    unplaced = [path for path in averaged_paths if path not in places]
    if unplaced:
        raise ValueError(
            f"The stored average has {_messages.listing(unplaced)}, and `params` has "
            f"no such leaf; it has {_messages.listing(live)}. Pass a tree like the one "
            "that was trained, or use `rename` to move or drop leaves."
        )
    moves = {}
    for key, path in paths.items():
        if path not in places:
            continue
        place = places[path]
        if key in averaged or _like.has_shape(live[place], view.specs[key]):
            moves[key] = place
    return view.renamed(moves)
