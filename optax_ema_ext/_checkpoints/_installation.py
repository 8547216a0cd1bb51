"""Checks what the file code needs, which is more than training does.

Each check raises an ImportError of one line.
"""

import functools
import importlib.metadata
import importlib.util
import platform
import re
import sys

_PACKAGES = ("etils", "psutil", "rich", "tensorstore", "zstandard")
_APART = (
    "The optax-ema command can be installed apart from the trainer, in an environment "
    "of its own: run `pip install '.[posthoc]'` there, in a clone."
)


def check_reading() -> None:
    if sys.version_info < (3, 11):
        raise ImportError(
            "Reading checkpoints needs Python 3.11 or newer; this is "
            f"{platform.python_version()}. {_APART}"
        )
    missing = [name for name in _PACKAGES if not importlib.util.find_spec(name)]
    if missing:
        raise ImportError(
            f"Reading checkpoints needs {', '.join(missing)}. Install this package "
            f"with its `posthoc` extra. {_APART}"
        )
    _require("Reading checkpoints", "tensorstore", "0.1.74", _APART)


def check_writing(purpose: str = "Writing an average") -> None:
    """An older TensorStore puts a new store's manifest in the working folder."""
    _require(purpose, "tensorstore", "0.1.84", _APART)


def check_joining() -> None:
    """With an older jax, the default port would be the trainer's."""
    _require("--distributed", "jax", "0.8.1", _APART)


def check_snapshots() -> None:
    """An older Orbax does not mark a snapshot as finished."""
    advice = "Without it, the tracker's averages are still in your own checkpoints."
    _require("SnapshotWriter", "orbax-checkpoint", "0.12.13", advice)


@functools.cache
def _require(purpose: str, package: str, oldest: str, advice: str) -> None:
    installed = importlib.metadata.version(package)
    if _numbers(installed) < _numbers(oldest):
        raise ImportError(
            f"{purpose} needs {package} {oldest} or newer; this is {installed}. "
            + advice
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
