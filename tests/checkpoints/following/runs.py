"""A run that overfits, whose weights at step n are all n, and a follower for it."""

import json
import pathlib

import numpy as np

import optax_ema_ext as oe
from tests import commands, stored

P = pathlib.Path
IDEAL = 5.25  # The weights with the lowest loss.


def save(step, value=None, keep=3):
    w = np.full(4, step if value is None else value, np.float32)
    stored.live_step(P("run"), step, {"w": w})
    for old in sorted(P("run").iterdir(), key=lambda x: int(x.stem))[:-keep]:
        old.unlink()


def weight(path):
    return float(oe.load_weights(path)["w"][0])


def evaluate(path):
    w = weight(path)
    return {"val loss": abs(w - IDEAL), "w": w}


def follow(**options):
    """Follows the steps that are there now, and returns the lines that it reports."""
    lines = []
    usual = {"evaluate": evaluate, "score": "val loss", "once": True}
    oe.posthoc.follow("run", "history", report=lines.append, **usual | options)
    return lines


def train(*steps, **options):
    for step in steps:
        save(step)
        follow(**options)


def rows(record="history/scores.jsonl"):
    return list(map(json.loads, commands.lines(record)))


def info():
    return oe.posthoc.load("run", history="history").describe()
