"""The record in an output of what made it. It is a stored format.

People publish these files, so it holds no whole path and no time.
"""

import re
from collections.abc import Iterable
from typing import Any

from etils import epath

from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._util import _messages
from optax_ema_ext._version import __version__

FORMAT = 1


def file_name(path: epath.Path) -> str:
    """The name under which a drop-in output holds its copy of this input."""
    return re.sub(r".*@", "", path.name) if _storage.is_on_hub(path) else path.name


def record(
    inputs: Iterable[tuple[str, int, float]], target: str, root: str | None
) -> dict[str, Any]:
    """The record for these inputs, each by its name, with its step and its weight."""
    return {
        "format": FORMAT,
        "version": __version__,
        "target": target,
        "root": root,
        "inputs": [
            {"name": name, "step": step, "weight": float(f"{weight:.12g}")}
            for name, step, weight in inputs
        ],
    }


def describe(stored: Any) -> list[str]:
    """A stored record as lines of text. The record may be damaged, or too new."""
    try:
        if stored["format"] > FORMAT:
            return ["A later release made this. Upgrade optax_ema_ext to see how."]
        root = "" if stored["root"] is None else f", under the root {stored['root']!r}"
        rows = [(x["step"], f"{x['weight']:.4g}", x["name"]) for x in stored["inputs"]]
        return [
            f"Made by optax_ema_ext {stored['version']} as {stored['target']}{root}, "
            "from:",
            *_messages.table([("step", "weight", "input"), *rows], ">><"),
        ]
    except (KeyError, TypeError, ValueError):
        return ["Its record of what made it cannot be read."]
