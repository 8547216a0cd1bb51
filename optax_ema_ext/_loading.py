"""The average in a training checkpoint on disk."""

from etils import epath

from optax_ema_ext._access import _placement, _view
from optax_ema_ext._io import _names, _storage
from optax_ema_ext._io._checkpoint import Checkpoint, Contents
from optax_ema_ext._io._storage import Location
from optax_ema_ext._io.engine import _executor, _plan
from optax_ema_ext._io.formats import _hugging_face
from optax_ema_ext._io.inputs import _discovery
from optax_ema_ext._io.outputs import _like, _provenance
from optax_ema_ext._io.outputs._writing import Export
from optax_ema_ext._tree import _keys, _messages, _overlay, _paths
from optax_ema_ext._tree._keys import Tree
from optax_ema_ext._tree._matching import Rename


def _find(
    location: Location, name: str | None
) -> tuple[int, Checkpoint, _view.Average]:
    """The latest step, its checkpoint, and the average in that."""
    step, checkpoint = _discovery.checkpoints_in(_storage.locate(location)).popitem()
    if isinstance(checkpoint, _hugging_face.Folder) or not _view.averagers(
        checkpoint.tree
    ):
        raise ValueError(
            f"{checkpoint.path} holds no averager's state. Pass a training checkpoint "
            "that has the optimizer's state; to average plain checkpoints, use "
            "posthoc.load or `optax-ema average`."
        )
    average = _view.Average(checkpoint.tree, name)
    _placement.warn(average)
    return step, checkpoint, average


def load_ema(
    checkpoint: Location,
    params: Tree = None,
    *,
    name: str | None = None,
    rename: Rename = None,
) -> Tree:
    """Returns the averaged weights in an Orbax training checkpoint, as `get_ema` would.

    It reads only that average, and needs neither the optimizer nor the run's devices.

    Args:
      checkpoint: A checkpoint that holds the optimizer's state, or the folder of a
        `CheckpointManager` for its latest step.
      params: A pytree or an NNX Module, real or abstract. It gives the result its
        structure, dtypes and sharding, and the leaves that have no average.
      name: The average to read; see `get_ema`.
      rename: Maps the average's paths to those of `params`, as in `set_ema`.

    Returns:
      A copy of `params`; without it, the stored averages as NumPy arrays.

    Warns:
      UnfilledWarning: If a weight of `params` has no average.

    Examples:
      >>> import tempfile, orbax.checkpoint as ocp
      >>> state = oe.ema_params().init({"w": jnp.ones(2)})
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     ocp.PyTreeCheckpointer().save(f"{folder}/run", {"opt_state": state})
      ...     oe.load_ema(f"{folder}/run")
      {'w': array([1., 1.], dtype=float32)}
    """
    _, stored, average = _find(checkpoint, name)
    tree = average.tree()
    paths = _like.renamed(_paths.present(tree), rename)
    view = stored.view(_paths.present(tree)).renamed(paths)
    if params is None:
        result = _like.Memory(view.specs, {})
        _executor.execute(_plan.copying(view, view.specs), [result], memory=None)
        arrays = result.whole()
        if rename is not None:
            return _keys.nest(arrays)
        return _paths.map_leaves(lambda leaf: arrays.get(leaf.key), tree)
    live = _paths.present(_overlay.state(params))
    places = _names.match(view.specs, live)
    if unplaced := [key for key in view.specs if key not in places]:
        raise ValueError(
            f"The stored average has {_messages.listing(unplaced)}, and `params` has "
            f"no such leaf; it has {_messages.listing(live)}. Pass a tree like the one "
            "that was trained, or use `rename` to move or drop leaves."
        )
    form = _like.Like(params, view.specs, places, "params")
    result, plan = (
        _like.Memory(form.specs, form.shards),
        _plan.copying(view, form.specs),
    )
    _executor.execute(plan, [result], memory=None, shards=form.shards)
    return form.build(result, {})


def extract(
    checkpoint: Location,
    output: Location,
    *,
    name: str | None,
    overwrite: bool,
    memory: int | None,
    progress: _executor.Progress | None,
) -> tuple[str, epath.Path]:
    """Writes what `load_ema` returns. Gives the average's name and the full path."""
    step, stored, average = _find(checkpoint, name)
    # A leaf with no average is left out of a dict, and is None in a list.
    leaves = {
        leaf.path: leaf.value
        for leaf in _paths.leaves(average.tree())
        if leaf.value is not None or isinstance(leaf.path[-1], int)
    }
    tree, path = _names.build_tree(leaves), _storage.locate(output)
    view = stored.view(_paths.present(tree))
    plan = _plan.copying(view, view.specs)
    made = _provenance.record(
        [(stored.path, step, 1)], f"the stored average {average.name!r}", None
    )
    contents = Contents(tree, view.specs, (), made, _executor.budget(plan, memory))
    Export(plan, stored, contents, [_storage.locate(checkpoint)]).write(
        path, overwrite, progress
    )
    return average.name, path
