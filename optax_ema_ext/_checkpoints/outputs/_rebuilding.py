"""Averages as trees in memory."""

import itertools
import numbers
from collections.abc import Collection, Iterator, Mapping, Sequence

import psutil

from optax_ema_ext._checkpoints.engine import _executor
from optax_ema_ext._checkpoints.engine._executor import NotFinite
from optax_ema_ext._checkpoints.engine._plan import Plan
from optax_ema_ext._checkpoints.outputs import _like
from optax_ema_ext._checkpoints.rules import _copies
from optax_ema_ext._checkpoints.runs import _mixing
from optax_ema_ext._checkpoints.runs._mixing import Recipe
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.storage._team import Team
from optax_ema_ext._checkpoints.stored import _names, _regions
from optax_ema_ext._tree import _arrays, _overlay, _paths
from optax_ema_ext._tree._matching import Rename
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key, Tree

_MOST_NAMED = 6  # The most stored weights that an error names.
_SUM_BYTES = 16  # What a result's running sum may need for each element of a piece.


class Builder:
    """Builds averages in the form that the user asked for.

    Args:
      model: The point that decides which leaves there are.
      like: As in `Run.reconstruct`.
      rename: As in `Run.reconstruct`.
      at_once: As in `Run.reconstruct_all`.

    Attributes:
      is_shared: Whether several processes build each result together.
      form: The path and the dtype of each array in a result.
    """

    def __init__(
        self, model: Point, like: Tree, rename: Rename, at_once: int | None
    ) -> None:
        is_a_count = isinstance(at_once, numbers.Integral) and at_once > 0
        if at_once is not None and not is_a_count:
            raise ValueError(f"`at_once` must be None or at least 1; got {at_once!r}.")
        self._model = model
        self._at_once = at_once
        _ = model.weights  # This raises if there are no weights, or a role is unclear.
        self._paths = _result_paths(model, rename)
        self._specs = {k: model.specs[k] for k in self._paths if k in model.specs}
        self._layout = None
        self._shards = {}
        if like is not None:
            self._layout = _like.Like(like, self._specs, self._places(like))
            self._specs = self._layout.specs
            self._shards = self._layout.shards
        self.is_shared = bool(self._shards)
        self.form = sorted(
            (self._paths[key], spec.dtype.name) for key, spec in self._specs.items()
        )

    def _places(self, like: Tree) -> dict[Key, Key]:
        """Matches the stored paths to those of `like`, or says why it cannot."""
        live = _paths.present(_overlay.state(like))
        matched = _names.match(self._paths.values(), live)
        places = {}
        for key, path in self._paths.items():
            if path in matched:
                places[key] = matched[path]
        if places:
            places |= self._places_in_params(places, live)
        wanted = {key for key, value in live.items() if _arrays.is_weight(value)}
        weights = [key for key in self._specs if key in self._model.weights]
        unplaced = [key for key in weights if key not in places]
        unfilled = wanted.difference(places.values())
        # One side may have extra leaves. If both do, the trees do not match.
        # A tracker holds only weights that were trained, so all must have a place.
        is_another_tree = unplaced and (unfilled or self._model.is_only_tracked)
        if len(unplaced) < len(weights) and not is_another_tree:
            return places
        self._raise_if_a_root_would_match(wanted, unfilled)
        raise self._mismatch(unplaced, unfilled)

    def _places_in_params(
        self, places: Mapping[Key, Key], live: Collection[Key]
    ) -> dict[Key, Key]:
        """`extract` writes linen's `params` at the top, beside other collections."""
        paths = {
            key: ("params", *path)
            for key, path in self._paths.items()
            if key not in places
        }
        matched = _names.match(paths.values(), set(live).difference(places.values()))
        return {key: matched[path] for key, path in paths.items() if path in matched}

    def _raise_if_a_root_would_match(
        self, wanted: set[Key], unfilled: set[Key]
    ) -> None:
        """Advises a root, if one would match more of the `wanted` weights of `like`."""
        root, count = _names.best_root(self._model.checkpoint.leaves, wanted)
        fills_more = count > len(wanted - unfilled)
        is_an_inner_match = count > 0 and root != "" and not unfilled
        if not (fills_more or is_an_inner_match):
            return
        if self._holds_the_chosen_weights(root, wanted):
            others = [other for other in _copies.roots(self._model) if other != root]
            also = f" There are also weights under {others}." if others else ""
            raise ValueError(
                f"`like` matches what is stored under {root!r}. Pass root={root!r} to "
                f"load.{also}"
            )

    def _mismatch(self, unplaced: Sequence[Key], unfilled: set[Key]) -> ValueError:
        """The error that names the weights which only one of the two trees has."""
        shown = [
            f"{_keys.spell(self._paths[key])!r} with shape {self._specs[key].shape}"
            for key in unplaced[:_MOST_NAMED]
        ]
        stored = ", ".join(shown) or "no weights"
        expected = _messages.listing(sorted(unfilled)) or "nothing"
        return ValueError(
            f"The {self._model.noun} has {stored}, and `like` has {expected} instead. "
            "Pass a tree like the one that was saved, the root that holds it, or "
            "`rename`."
        )

    def _holds_the_chosen_weights(self, root: str, wanted: Collection[Key]) -> bool:
        """Whether `like` would get the user's weights from `root`, not another copy."""
        below = [_names.below(key, root) for key in self._model.paths]
        inside = [path for path in below if path]
        return bool(_names.match(inside, wanted))

    def build(
        self, recipes: Sequence[Recipe], is_scored: bool = False
    ) -> Iterator[Tree | NotFinite]:
        """Each average in turn, or the error if it is not finite."""
        at_once = self._at_once or self._affordable()
        if self.is_shared:
            at_once = _agree(recipes, at_once)
        batches = [recipes[n : n + at_once] for n in range(0, len(recipes), at_once)]
        plans = [_mixing.plan(x, self._model, self._specs, is_scored) for x in batches]
        return itertools.chain.from_iterable(map(self._run, plans, batches))

    def _run(self, plan: Plan, recipes: Sequence[Recipe]) -> Iterator[Tree | NotFinite]:
        """Computes one batch in one pass, and yields each of its results."""
        sinks = [_like.Memory(self._specs, self._shards) for _ in recipes]
        failed = _executor.execute(plan, sinks, shards=self._shards)
        # Each sink leaves the list at its turn, so that its memory can be freed.
        for index, recipe in enumerate(recipes):
            leaves = recipe.last.checkpoint.leaves
            texts = {k: x.value for k, x in leaves.items() if isinstance(x.value, str)}
            if index in failed:
                del sinks[0]
                yield failed[index]
            else:
                yield self._tree(sinks.pop(0), texts)

    def _tree(self, result: _like.Memory, texts: Mapping[Key, str]) -> Tree:
        """A result with its string leaves, in the form of `like` or as nested dicts."""
        if self._layout:
            return self._layout.build(result, texts)
        leaves = result.whole() | dict(texts)
        by_path = {self._paths[k]: x for k, x in leaves.items() if k in self._paths}
        return _keys.nest(by_path)

    def _affordable(self) -> int:
        """How many results fit in half the free memory."""
        bytes_per_result = _SUM_BYTES * _regions.PIECE
        for key, spec in self._specs.items():
            for box in self._shards.get(key, [_regions.whole(spec.shape)]):
                bytes_per_result += _regions.size(box) * spec.dtype.itemsize
        room = psutil.virtual_memory().available // 2
        return max(room // bytes_per_result, 1)


def _result_paths(model: Point, rename: Rename) -> dict[Key, Key]:
    """Maps each stored leaf that a result keeps to its path in that result."""
    below_root = {key: model.paths[key] for key in model.kept()}
    moved = _like.renamed(below_root.values(), rename)
    return {key: moved[path] for key, path in below_root.items() if path in moved}


def _agree(recipes: Sequence[Recipe], at_once: int) -> int:
    """The smallest `at_once` of any process, if all of them see the same run."""
    seen = []
    for recipe in recipes:
        seen.append([(x.step, x.checkpoint.path.name) for x in recipe.shares])
    answers = Team(is_shared=True).gather([int(at_once), seen])
    sizes, views = zip(*answers, strict=True)
    if any(view != views[0] for view in views):
        raise ValueError(
            "The processes see different checkpoints, or ask for different averages. "
            "Wait until every save has finished, then load the run again in all of "
            "them."
        )
    return min(sizes)
