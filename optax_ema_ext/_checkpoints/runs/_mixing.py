"""From a fit to a plan for the engine, with the checks that the inputs agree."""

import collections
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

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
_SUM_TOLERANCE = 1e-6  # How far from 1 the sum of a fit's coefficients may be.
_SETTINGS_THREADS = 8  # How many inputs have their settings read at once.

Source = tuple[Point, float | str | None]  # A point, and an argument for its `source`.


class Recipe(NamedTuple):
    """An average of one run's points.

    Attributes:
      name: What it is called, such as "last=5".
      terms: The coefficient of each source.
      live_terms: The terms for the weights that a tracked or stored average leaves out.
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
    """The recipe that applies a fit to a run. A fit of another run is an error."""
    if not isinstance(fit, Fit):
        raise TypeError(f"Expected a Fit, such as run.fit(last=5); got {fit!r}.")
    table = np.asarray(fit.coefficients, float)
    if fit.steps is None:  # A fit that was built by hand goes by position.
        steps = [point.step for point in points[: len(table)]]
        widths = tuple(points[-1].tracked.averages)
    else:
        steps = fit.steps
        widths = tuple(fit._sigma_rels)
    _check_table(points, table, steps, widths)

    terms = _terms(points, table, steps, columns=[*widths, fit._ema])
    # A shell's * gives 1000 before 500, so the names in a list say which is the latest.
    last = max((point for point, _ in terms), key=lambda x: (x.named_step, x.step))
    uses_tracked_averages = table[:, :-1].any()
    if uses_tracked_averages:
        last = _by_step(points).get(steps[-1], last)
    live = table.sum(1) if fit._untracked is None else fit._untracked
    live_terms = _terms(points, live[:, None], steps, columns=[None])
    recipe = Recipe(fit.name, terms, live_terms, last, error=fit.error, ema=fit._ema)
    return recipe if fit._ema else _with_stand_ins(recipe, points)


def _by_step(points: Sequence[Point]) -> dict[int, Point]:
    return {point.step: point for point in points}


def _check_table(
    points: Sequence[Point],
    table: np.ndarray,
    steps: Sequence[int],
    widths: tuple[float, ...],
) -> None:
    """Raises unless coefficients for these steps and tracked widths suit a run."""
    run_widths = tuple(points[-1].tracked.averages)
    has_its_shape = table.shape == (len(steps), len(widths) + 1)
    if not (has_its_shape and abs(table.sum() - 1) < _SUM_TOLERANCE):
        raise ValueError(
            f"A Fit for this run has up to {len(points)} rows of {len(run_widths) + 1} "
            f"coefficients, which sum to 1; got {table.shape}, with the sum "
            f"{table.sum():g}. Use this run's own fit()."
        )
    if table[:, :-1].any() and widths != run_widths:
        raise ValueError(
            f"This Fit is of another run: it uses the tracked widths {widths}, "
            f"and this run has {run_widths}. Use this run's own fit()."
        )


def _terms(
    points: Sequence[Point],
    table: np.ndarray,
    steps: Sequence[int],
    columns: Sequence[float | str | None],
) -> dict[Source, float]:
    """The coefficients that matter, by source. The table has a row for each step."""
    by_step = _by_step(points)
    terms = {}
    for row, column in np.argwhere(abs(table) > _NEGLIGIBLE):
        step = steps[row]
        if step not in by_step:
            raise ValueError(
                f"This Fit is of another run: it uses step {step}, where this "
                f"run has no {points[-1].noun}. Use this run's own fit()."
            )
        terms[by_step[step], columns[column]] = float(table[row, column])
    return terms


def _with_stand_ins(recipe: Recipe, points: Sequence[Point]) -> Recipe:
    """The recipe over the points that must be read instead of its own, if any."""
    last = recipe.last
    run = points[: points.index(last) + 1]
    shares = last.stand_ins(run, recipe.shares, recipe.name)
    if shares is None:
        return recipe
    terms = of_shares(recipe.name, shares).terms
    live = None if last.is_gone else last
    return recipe._replace(terms=terms, live_terms=terms, last=last.lasting, live=live)


def warn_if_rough(recipe: Recipe) -> None:
    """Warns if an average of a tracked run has a large estimated error."""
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
    views = _open_views(recipes, model, specs)
    others = dict.fromkeys(point for point, _ in views if point is not model)
    _check_sameness([*others, model])
    for recipe in recipes:
        _check_order(recipe)

    results = [_mixes(recipe, views, specs, model.weights) for recipe in recipes]
    compared = _greatest_shares(recipes, list(views), is_scored)
    if model.tracked.averages:
        # The inputs are known to be of one run, in which the constants may be trained.
        compared = {}
    return Plan(
        inputs=list(views.values()),
        specs=specs,
        results=results,
        compared=compared,
        memory=model.options.memory,
        constants=model.constants,
        strict=model.options.strict,
    )


def _open_views(
    recipes: Sequence[Recipe], model: Point, specs: Mapping[Key, Spec]
) -> dict[Source, View]:
    """Opens the sources that the recipes need. The live leaves of `model` come last."""
    last_points = {recipe.last for recipe in recipes}
    needed = {*specs, *model.weights, *model.constants}
    leaves = model.checkpoint.leaves
    model_view = model.checkpoint.view({key: leaves[key] for key in needed})
    model_source = (model, None)
    views: dict[Source, View] = {}

    def open_view(source: Source) -> View:
        point, _ = source
        copied = specs if point in last_points else ()
        return _aligned(source, model, model_view, copied)

    def open_all(sources: Iterable[Source]) -> None:
        distinct = dict.fromkeys(sources)
        new = [x for x in distinct if x not in views and x != model_source]
        views.update(zip(new, _concurrency.each(open_view, new), strict=True))

    sources = []
    live_sources = []
    for recipe in recipes:
        sources.extend(recipe.terms)
        sources.append((recipe.last, None))
        live_sources.extend(recipe.live_terms)
    open_all(sources)
    # The weights that an average leaves out are averaged from the live ones.
    if any(model.weights.keys() - view.specs.keys() for view in views.values()):
        open_all(live_sources)
    views[model_source] = model_view
    return views


def _greatest_shares(
    recipes: Sequence[Recipe], sources: Sequence[Source], is_scored: bool
) -> dict[int, float]:
    """Each live input's greatest share in any result, by its index in `sources`.

    A share is a weight over its recipe's largest weight, or 0 if results are scored.
    """
    shares = {}
    for recipe in recipes:
        largest = max(map(abs, recipe.terms.values()))
        for index, source in enumerate(sources):
            _, column = source
            if source in recipe.terms and column is None:
                share = 0 if is_scored else abs(recipe.terms[source]) / largest
                shares[index] = max(shares.get(index, 0), share)
    return shares


def _check_sameness(points: Sequence[Point]) -> None:
    """Checks that the points which are not yet vetted are of one model."""
    unvetted = [point for point in points if not point.is_vetted]
    if not unvetted:
        return
    settings = _concurrency.each(lambda x: x.settings, unvetted, _SETTINGS_THREADS)
    paths = [point.checkpoint.path for point in unvetted]
    by_path = dict(zip(paths, settings, strict=True))
    _sameness.check(by_path, strict=unvetted[-1].options.strict)


def _check_order(recipe: Recipe) -> None:
    """Checks that no input is left from before a rollback, unless that is known."""
    if not any(point.has_known_order for point in recipe.shares):
        checkpoints = [point.checkpoint for point in recipe.shares]
        _order.check(checkpoints, recipe.last.options.strict)


def _aligned(
    source: Source, model: Point, model_view: View, copied: Iterable[Key]
) -> View:
    """The arrays of a source that a plan needs, by the paths of `model`.

    These are the weights and the constants, and the leaves in `copied`.
    """
    point, column = source
    needed = {*model.weights, *model.constants}
    checkpoint, leaves = point.source(column)
    paths = _names.match(leaves, model.checkpoint.leaves)
    wanted = needed.union(copied) & model_view.specs.keys()
    chosen = {path: leaves[key] for key, path in paths.items() if path in wanted}
    view = checkpoint.view(chosen)
    unmatched = [key for key in leaves if key not in paths and key in point.paths]
    extra = [key for key in unmatched if point.roles[key].kind is Kind.WEIGHT]
    required = needed if column is None else view.specs.keys()
    return _alignment.aligned(view, model_view, required, extra, model.options.strict)


def _mixes(
    recipe: Recipe,
    views: Mapping[Source, View],
    keys: Iterable[Key],
    weights: Container[Key],
) -> dict[Key, Mix]:
    """A sum for each weight that the recipe's sources all have, and else a copy."""
    sums = _sums(recipe, views, weights)
    lacking = sorted(key for key in keys if key in weights and key not in sums)
    if lacking:
        _messages.warn(
            f"Some inputs lack {len(lacking)} of the weights, so those come from the "
            f"last input and are not averaged: {_messages.listing(lacking)}."
        )
    base = (recipe.last, None)
    base_index = list(views).index(base)
    model_index = len(views) - 1
    mixes = {}
    for key in keys:
        if key in sums:
            mixes[key] = sums[key]
        elif key in views[base].specs:
            mixes[key] = Mix(base_index, {})
        else:
            mixes[key] = Mix(model_index, {})
    return mixes


def _sums(
    recipe: Recipe, views: Mapping[Source, View], weights: Container[Key]
) -> dict[Key, Mix]:
    """The mix of each weight that can be averaged: by `terms`, or else `live_terms`."""
    index = {source: n for n, source in enumerate(views)}
    base = (recipe.last, None)
    sums = {}
    for terms in (recipe.live_terms, recipe.terms):  # The second overrules the first.
        if not terms.keys() <= views.keys():
            continue
        if recipe.ema and terms is recipe.terms:  # A stored average is only copied.
            mix = Mix(index[next(iter(terms))], {})
        else:
            mix = Mix(index[base], {index[source]: x for source, x in terms.items()})
        in_all = set(views[base].specs)
        for source in terms:
            in_all.intersection_update(views[source].specs)
        sums |= {key: mix for key in in_all if key in weights}
    return sums
