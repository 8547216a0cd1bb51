"""Checks the packages that checkpoint files need, beyond those that training needs.

Each check raises an ImportError of one line.
"""

import functools
import importlib.metadata
import importlib.util
import platform
import re
import sys

_PACKAGES = ("etils", "psutil", "rich", "tensorstore", "zstandard")
_INSTALL_APART = (
    "The optax-ema command can be installed apart from the trainer, in an environment "
    "of its own: run `pip install '.[posthoc]'` there, in a clone."
)


def check_reading() -> None:
    """Checks the release of Python, and the packages of the `posthoc` extra."""
    if sys.version_info < (3, 11):
        raise ImportError(
            "Reading checkpoints needs Python 3.11 or newer; this is "
            f"{platform.python_version()}. {_INSTALL_APART}"
        )
    missing = [name for name in _PACKAGES if not importlib.util.find_spec(name)]
    if missing:
        raise ImportError(
            f"Reading checkpoints needs {', '.join(missing)}. Install this package "
            f"with its `posthoc` extra. {_INSTALL_APART}"
        )
    _require("Reading checkpoints", "tensorstore", "0.1.74", _INSTALL_APART)


def check_writing(purpose: str = "Writing an average") -> None:
    """Refuses a TensorStore that puts a new store's manifest in the working folder."""
    _require(purpose, "tensorstore", "0.1.84", _INSTALL_APART)


def check_joining() -> None:
    """Refuses a jax whose default port for a job would be the trainer's."""
    _require("--distributed", "jax", "0.8.1", _INSTALL_APART)


def check_snapshots() -> None:
    """Refuses an Orbax that does not mark a snapshot as finished."""
    advice = "Without it, the tracker's averages are still in your own checkpoints."
    _require("SnapshotWriter", "orbax-checkpoint", "0.12.13", advice)


@functools.cache
def _require(purpose: str, package: str, oldest: str, advice: str) -> None:
    """Raises if the installed release of `package` is older than `oldest`."""
    installed = importlib.metadata.version(package)
    if _version_numbers(installed) < _version_numbers(oldest):
        raise ImportError(
            f"{purpose} needs {package} {oldest} or newer; this is {installed}. "
            + advice
        )


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
