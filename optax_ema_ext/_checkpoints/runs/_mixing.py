"""From a fit to a plan for the engine, with the checks that the inputs agree."""

import collections
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optax_ema_ext._checkpoints.engine._plan import Mix, Plan
from optax_ema_ext._checkpoints.rules import _alignment, _order, _sameness
from optax_ema_ext._checkpoints.rules._roles import Kind
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.runs._solver import Fit
from optax_ema_ext._checkpoints.storage import _concurrency
from optax_ema_ext._checkpoints.stored import _names
from optax_ema_ext._checkpoints.stored._checkpoint import View
from optax_ema_ext._checkpoints.stored._leaves import Spec
from optax_ema_ext._util import _messages
from optax_ema_ext._util._keys import Key

ROUGH = 0.1  # The estimated error above which a tracked run warns.
_NEGLIGIBLE = 1e-8  # A coefficient below this is not worth reading its arrays.

Source = tuple[Point, float | str | None]  # A point, and an argument for its `source`.


class Recipe(NamedTuple):
    """An average of one run's points.

    Attributes:
      name: What it is called, such as "last=5".
      terms: The coefficient of each source.
      live_terms: Those for the weights that a tracked or a stored average leaves out.
      last: The latest point that it uses. Whatever is not averaged comes from there.
      live: That step's own checkpoint, if `last` stands in for one that is still there.
      error: As in `Fit`.
      ema: The name of the optimizer's own average, if it takes that.
    """

    name: str
    terms: Mapping[Source, float]
    live_terms: Mapping[Source, float]
    last: Point
    live: Point | None = None
    error: float = 0.0
    ema: str | None = None

    @property
    def shares(self) -> dict[Point, float]:
        """The total coefficient of each point."""
        shares = collections.defaultdict(float)
        for (point, _), coefficient in self.terms.items():
            shares[point] += coefficient
        return shares


def of_shares(name: str, shares: Mapping[Point, float]) -> Recipe:
    """The weighted mean of these points, which are in order of step."""
    terms: dict[Source, float] = {(point, None): x for point, x in shares.items()}
    return Recipe(name, terms, terms, list(shares)[-1])


def resolve(points: Sequence[Point], fit: Fit) -> Recipe:
    if not isinstance(fit, Fit):
        raise TypeError(f"Expected a Fit, such as run.fit(last=5); got {fit!r}.")
    table, widths = np.asarray(fit.coefficients, float), (*points[-1].tracked.averages,)
    steps, columns = fit.steps, (*fit._sigma_rels, fit._ema)
    if steps is None:
        steps, columns = [x.step for x in points[: len(table)]], (*widths, fit._ema)
    if table.shape != (len(steps), len(columns)) or not abs(table.sum() - 1) < 1e-6:
        raise ValueError(
            f"A Fit for this run has up to {len(points)} rows of {len(widths) + 1} "
            f"coefficients, which sum to 1; got {table.shape}, with the sum "
            f"{table.sum():g}. Use this run's own fit()."
        )
    if table[:, :-1].any() and columns[:-1] != widths:
        raise ValueError(
            f"This Fit is of another run: it uses the tracked widths {columns[:-1]}, "
            f"and this run has {widths}. Use this run's own fit()."
        )
    by_step = {point.step: point for point in points}

    def terms_of(table: np.ndarray, columns: Sequence[Any]) -> dict[Source, float]:
        used = np.argwhere(abs(table) > _NEGLIGIBLE)
        if missing := [steps[row] for row, _ in used if steps[row] not in by_step]:
            raise ValueError(
                f"This Fit is of another run: it uses step {missing[0]}, where this "
                f"run has no {points[-1].noun}. Use this run's own fit()."
            )
        return {(by_step[steps[n]], columns[k]): float(table[n, k]) for n, k in used}

    terms: Mapping[Source, float] = terms_of(table, columns)
    live = table.sum(1) if fit._untracked is None else fit._untracked
    # A shell's * gives 1000 before 500, so the names in a list say which is the latest.
    last = max((point for point, _ in terms), key=lambda x: (x.named_step, x.step))
    if widths and table[:, :-1].any():
        last = by_step.get(steps[-1], last)
    live_terms = terms_of(live[:, None], [None])
    recipe = Recipe(fit.name, terms, live_terms, last, error=fit.error, ema=fit._ema)
    return recipe if fit._ema else _with_stand_ins(recipe, points)


def _with_stand_ins(recipe: Recipe, points: Sequence[Point]) -> Recipe:
    last = recipe.last
    run = points[: points.index(last) + 1]
    shares = last.stand_ins(run, recipe.shares, recipe.name)
    if shares is None:
        return recipe
    terms = of_shares(recipe.name, shares).terms
    live = None if last.is_gone else last
    return recipe._replace(terms=terms, live_terms=terms, last=last.lasting, live=live)


def warn_if_rough(recipe: Recipe) -> None:
    if recipe.last.tracked.averages and recipe.error > ROUGH:
        _messages.warn(
            "This average is rebuilt with an estimated error of "
            f"{recipe.error:.2f} of its distance to the live weights. Choose a "
            "wider window, or save snapshots more often."
        )


def plan(
    recipes: Sequence[Recipe], model: Point, specs: Mapping[Key, Spec], is_scored: bool
) -> Plan:
    """The plan that gives a result for each recipe.

    Args:
      recipes: What to compute.
      model: The point whose leaves and roles the results have.
      specs: The leaves to compute.
      is_scored: Whether the results are being scored. Then inputs that are far apart
        need no warning.
    """
    lasts = {recipe.last for recipe in recipes}
    last = model.checkpoint.view(
        {
            k: model.checkpoint.leaves[k]
            for k in {*specs, *model.weights, *model.constants}
        }
    )
    views: dict[Source, View] = {}

    def open_view(source: Source) -> View:
        return _aligned(source, model, last, specs if source[0] in lasts else ())

    def open_all(sources: Iterable[Source]) -> None:
        new = [
            x for x in dict.fromkeys(sources) if x not in views and x != (model, None)
        ]
        views.update(zip(new, _concurrency.each(open_view, new), strict=True))

    open_all(x for recipe in recipes for x in (*recipe.terms, (recipe.last, None)))
    if any(model.weights.keys() - view.specs.keys() for view in views.values()):
        open_all(source for recipe in recipes for source in recipe.live_terms)
    views[model, None] = last
    others = dict.fromkeys(point for point, _ in views if point is not model)
    _check_sameness([*others, model])
    for recipe in recipes:
        _check_order(recipe)

    results = [_mixes(recipe, views, specs, model.weights) for recipe in recipes]
    shares = {}  # Each live input's greatest weight in any result, over the largest.
    for recipe in recipes:
        largest = max(map(abs, recipe.terms.values()))
        for n, source in enumerate(views):
            if source in recipe.terms and source[1] is None:
                share = 0 if is_scored else abs(recipe.terms[source]) / largest
                shares[n] = max(shares.get(n, 0), share)
    if model.tracked.averages:
        shares = {}  # They are known to be of one run, in which these may be trained.
    options, inputs = model.options, list(views.values())
    return Plan(
        inputs, specs, results, shares, options.memory, model.constants, options.strict
    )


def _check_sameness(points: Sequence[Point]) -> None:
    points = [point for point in points if not point.is_vetted]
    if points:
        settings = _concurrency.each(lambda point: point.settings, points, 8)
        paths = [point.checkpoint.path for point in points]
        by_path = dict(zip(paths, settings, strict=True))
        _sameness.check(by_path, strict=points[-1].options.strict)


def _check_order(recipe: Recipe) -> None:
    if not any(point.has_known_order for point in recipe.shares):
        checkpoints = [point.checkpoint for point in recipe.shares]
        _order.check(checkpoints, recipe.last.options.strict)


def _aligned(source: Source, model: Point, last: View, copied: Iterable[Key]) -> View:
    """The arrays of a source that a plan needs, by the paths of `model`."""
    (point, column), needed = source, {*model.weights, *model.constants}
    checkpoint, leaves = point.source(column)
    paths = _names.match(leaves, model.checkpoint.leaves)
    wanted = needed.union(copied) & last.specs.keys()
    view = checkpoint.view({x: leaves[k] for k, x in paths.items() if x in wanted})
    extra = [key for key in leaves if key not in paths and key in point.paths]
    extra = [key for key in extra if point.roles[key].kind is Kind.WEIGHT]
    required = needed if column is None else view.specs.keys()
    return _alignment.aligned(view, last, required, extra, model.options.strict)


def _mixes(
    recipe: Recipe,
    views: Mapping[Source, View],
    keys: Iterable[Key],
    weights: Container[Key],
) -> dict[Key, Mix]:
    """A sum for each weight that the recipe's sources all have, and else a copy."""
    index = {source: n for n, source in enumerate(views)}
    base, found = (recipe.last, None), {}
    for terms in (recipe.live_terms, recipe.terms):
        if terms.keys() <= views.keys():
            mix = Mix(index[base], {index[source]: x for source, x in terms.items()})
            if recipe.ema and terms is recipe.terms:
                mix = Mix(index[next(iter(terms))], {})
            shared = set(views[base].specs).intersection(
                *(views[x].specs for x in terms)
            )
            found |= {key: mix for key in shared if key in weights}
    if lacking := sorted(key for key in keys if key in weights and key not in found):
        _messages.warn(
            f"Some inputs lack {len(lacking)} of the weights, so those come from the "
            f"last input and are not averaged: {_messages.listing(lacking)}."
        )
    copy, own = len(views) - 1, views[base].specs
    return {k: found.get(k, Mix(index[base] if k in own else copy, {})) for k in keys}
