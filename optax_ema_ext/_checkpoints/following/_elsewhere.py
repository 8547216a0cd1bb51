"""Tells the user of a search that its record has a better score at another step."""

from etils import epath

from optax_ema_ext._checkpoints.history import _best
from optax_ema_ext._checkpoints.search import _record
from optax_ema_ext._checkpoints.search._trials import Search, Trials
from optax_ema_ext._util import _messages


def warn_of_a_better_step(
    history: epath.Path | None, trials: Trials, result: Search
) -> None:
    """Warns if the record beats `result` at another step, and says where that model is.

    Without `history`, the follower's history is taken to be the record's folder.
    """
    record = trials.record
    if record is None:
        return
    try:
        kept = _best.model_in(history or record.path.parent)
    except (ValueError, OSError):  # Other programs write a best.json too.
        kept = None
    curve = record.curve(trials.mode, trials.points[-1].saves)
    rows = [x for x in record.rows if kept and x.inputs == kept.inputs]
    rows += [scores.best for scores in curve.values()]
    rivals = (x for x in rows if x.step != trials.points[-1].step)
    rival = _record.best_of(rivals, trials.mode)
    sign = 1 if trials.mode == "min" else -1
    if rival is None or sign * rival.score.value >= sign * result.score:
        return
    if kept and kept.inputs == rival.inputs and kept.is_intact():
        where = f"That model is at {kept.path}."
    else:
        where = (
            "No follower holds that model. If its checkpoints remain, `optax-ema "
            f"average` writes it with --{rival.name} --step={rival.step}."
        )
    _messages.warn(
        f"The record holds a better {result.label} at step {rival.step}: "
        f"{rival.score.value:.7g} for {rival.name}, against {result.score:.7g} here. "
        f"{where}"
    )
