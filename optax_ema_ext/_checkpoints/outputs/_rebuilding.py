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


class Builder:
    """Builds averages in the form that the user asked for.

    Args:
      model: The point that decides which leaves there are.
      like: As in `Run.reconstruct`.
      rename: Likewise.
      at_once: As in `Run.reconstruct_all`.

    Attributes:
      is_shared: Whether several processes build each result together.
      form: The path and the dtype of each array in a result.
    """

    def __init__(
        self, model: Point, like: Tree, rename: Rename, at_once: int | None
    ) -> None:
        if at_once is not None and not (
            isinstance(at_once, numbers.Integral) and at_once > 0
        ):
            raise ValueError(f"`at_once` must be None or at least 1; got {at_once!r}.")
        self._model, self._at_once, _ = model, at_once, model.weights
        below = {key: model.paths[key] for key in model.kept()}
        moved = _like.renamed(below.values(), rename)
        self._paths = {key: moved[path] for key, path in below.items() if path in moved}
        self._specs = {
            key: model.specs[key] for key in self._paths if key in model.specs
        }
        self._form, self._shards = None, {}
        if like is not None:
            self._form = _like.Like(like, self._specs, self._places(like))
            self._specs, self._shards = self._form.specs, self._form.shards
        self.is_shared = bool(self._shards)
        self.form = sorted(
            (self._paths[k], x.dtype.name) for k, x in self._specs.items()
        )

    def _places(self, like: Tree) -> dict[Key, Key]:
        """Matches the stored paths to those of `like`, or says why it cannot."""
        live = _paths.present(_overlay.state(like))
        matched = _names.match(self._paths.values(), live)
        places = {
            key: matched[new] for key, new in self._paths.items() if new in matched
        }
        wanted = {key for key, value in live.items() if _arrays.is_weight(value)}
        weights = [key for key in self._specs if key in self._model.weights]
        unplaced = [key for key in weights if key not in places]
        unfilled = wanted.difference(places.values())
        # One side may have extra leaves. If both do, the trees do not match.
        # A tracker holds only weights that were trained, so all must have a place.
        is_other = unplaced and (unfilled or self._model.is_only_tracked)
        if len(unplaced) < len(weights) and not is_other:
            return places
        stored = self._model.checkpoint.leaves
        root, count = _names.best_root(stored, wanted)
        is_better = count > len(wanted - unfilled) or (count and not unfilled and root)
        if is_better and self._holds_the_chosen_weights(root, wanted):
            others = [x for x in _copies.roots(self._model) if x != root]
            also = f" There are also weights under {others}." if others else ""
            raise ValueError(
                f"`like` matches what is stored under {root!r}. Pass root={root!r} to "
                f"load.{also}"
            )
        shown = [
            f"{_keys.spell(self._paths[k])!r} with shape {self._specs[k].shape}"
            for k in unplaced
        ]
        raise ValueError(
            f"The {self._model.noun} has {', '.join(shown[:6]) or 'no weights'}, and "
            f"`like` has {_messages.listing(sorted(unfilled)) or 'nothing'} instead. "
            "Pass a tree like the one that was saved, the root that holds it, or "
            "`rename`."
        )

    def _holds_the_chosen_weights(self, root: str, wanted: Collection[Key]) -> bool:
        """Whether `like` would get the user's weights from there, not another copy."""
        below = (_names.below(key, root) for key in self._model.paths)
        return bool(_names.match(filter(None, below), wanted))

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
        sinks = [_like.Memory(self._specs, self._shards) for _ in recipes]
        failed = _executor.execute(plan, sinks, shards=self._shards)
        for n, recipe in enumerate(recipes):
            leaves = recipe.last.checkpoint.leaves
            texts = {k: x.value for k, x in leaves.items() if isinstance(x.value, str)}
            if n in failed:
                del sinks[0]
                yield failed[n]
            else:
                yield self._tree(sinks.pop(0), texts)

    def _tree(self, result: _like.Memory, texts: Mapping[Key, str]) -> Tree:
        if self._form:
            return self._form.build(result, texts)
        leaves = result.whole() | dict(texts)
        return _keys.nest(
            {self._paths[k]: x for k, x in leaves.items() if k in self._paths}
        )

    def _affordable(self) -> int:
        """How many results fit in half the free memory."""
        size = sum(
            _regions.size(box) * spec.dtype.itemsize
            for key, spec in self._specs.items()
            for box in self._shards.get(key, [_regions.whole(spec.shape)])
        )
        sums = 16 * _regions.PIECE
        return max(psutil.virtual_memory().available // 2 // (size + sums), 1)


def _agree(recipes: Sequence[Recipe], at_once: int) -> int:
    """The smallest `at_once` of any process, if all of them see the same run."""
    seen = [[(x.step, x.checkpoint.path.name) for x in own.shares] for own in recipes]
    sizes, views = zip(*Team(is_shared=True).gather([int(at_once), seen]), strict=True)
    if any(view != views[0] for view in views):
        raise ValueError(
            "The processes see different checkpoints, or ask for different averages. "
            "Wait until every save has finished, then load the run again in all of "
            "them."
        )
    return min(sizes)
