"""Agreement between the processes of one job. All must make each exchange."""

import sys
from collections.abc import Callable, Sequence

import numpy as np

_MESSAGE_BYTES = 4096


def index() -> int:
    """This process's number. Outside a job, it leaves JAX's devices alone."""
    jax = sys.modules.get("jax")
    return jax.process_index() if jax and jax.distributed.is_initialized() else 0


def gather(numbers: Sequence[int]) -> np.ndarray:
    """Each process's numbers modulo 2**32, a row for each process."""
    from jax.experimental import multihost_utils

    row = np.array([n % 2**32 for n in numbers], np.uint32)
    return np.asarray(multihost_utils.process_allgather(row), np.int64)


def from_first(number: float) -> float:
    """The number that process 0 has, bit for bit."""
    words = gather(np.array([number]).view(np.uint32).tolist())[0]
    return float(words.astype(np.uint32).view(np.float64)[0])


def decided_by_first(decide: Callable[[], str]) -> str:
    """Calls `decide` in process 0 alone. All get its short text, or all fail."""
    import jax
    from jax.experimental import multihost_utils

    if jax.process_count() == 1:
        return decide()
    text, failure = "", None
    if jax.process_index() == 0:
        try:
            text = f"+{decide()}"
        except Exception as error:
            text, failure = f"-{error}", error
    data = text.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    shared = multihost_utils.broadcast_one_to_all(np.frombuffer(data, np.uint8))
    text = np.asarray(shared, np.uint8).tobytes().decode(errors="replace").rstrip()
    if text.startswith("-"):
        raise failure or ValueError(f"In process 0: {text[1:]}")
    return text[1:]
