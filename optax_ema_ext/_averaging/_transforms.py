"""The public averagers.

Each spells out its options, because `optax.inject_hyperparams` reads signatures.
"""

import optax
from jax.typing import DTypeLike

from optax_ema_ext import schedules
from optax_ema_ext._arguments import _decay
from optax_ema_ext._averaging import _kernel
from optax_ema_ext._tree._selectors import Mask


def ema_params(
    decay: optax.ScalarOrSchedule = 0.999,
    *,
    debias: bool = True,
    start_step: int = 0,
    every: int = 1,
    mask: Mask = None,
    accumulator_dtype: DTypeLike | None = None,
    offload: bool = False,
    name: str = "ema",
) -> optax.GradientTransformationExtraArgs:
    """Keeps an exponential moving average of the weights.

    Put it last in the chain, and read it with `get_ema`. Updates pass through
    untouched. With p_n the weights after update n = 1, 2, ...:

        a_n = d * a_(n-1) + (1 - d) * p_n

    To average values that no optimizer updates, call `tx.update(None, state, values)`.

    Args:
      decay: d, in [0, 1]; or a schedule, whose count is 0 at the first update
        that is averaged.
      debias: Whether to remove the initial weights from the average, like Adam's
        bias correction. Use False for a teacher network.
      start_step: The first update to average. Until then the average is a copy
        of the live weights.
      every: With `every=k`, only every k-th update is sampled. It uses the product
        of the k decays, so the average spans the same number of steps.
      mask: The leaves to average: a selector (see `label_tree`), a tree of bools
        or a prefix of one, or a function `params -> tree`. It is applied at `init`.
      accumulator_dtype: The dtype of the average. By default the leaf's, widened
        to at least float32. bfloat16 halves the memory.
      offload: Whether to keep the average in pinned host memory.
      name: Identifies the average when an optimizer has several.

    Returns:
      An `optax.GradientTransformationExtraArgs`.

    Examples:
      >>> tx = optax.chain(optax.sgd(1.0), oe.ema_params(0.5))
      >>> params = jnp.zeros(())
      >>> state = tx.init(params)
      >>> for _ in range(2):
      ...     updates, state = tx.update(-jnp.ones(()), state, params)
      ...     params = optax.apply_updates(params, updates)
      >>> print(f"{params:.3f} {oe.get_ema(state, params):.3f}")
      2.000 1.667
    """
    return _kernel.averager(
        decay,
        debias=debias,
        start_step=start_step,
        every=every,
        mask=mask,
        accumulator_dtype=accumulator_dtype,
        offload=offload,
        name=name,
    )


def dynamic_ema(
    decay: optax.ScalarOrSchedule = 0.999,
    *,
    start_step: int = 0,
    every: int = 1,
    mask: Mask = None,
    accumulator_dtype: DTypeLike | None = None,
    offload: bool = False,
    name: str = "ema",
) -> optax.GradientTransformationExtraArgs:
    """Keeps a moving average whose decay ramps up, as in TensorFlow.

        d = min(decay, (1 + x) / (10 + x)),  x = n - start_step

    Here n is the number of the update, from 1. There is no `debias`, because the low
    early decays soon erase the initial weights. The other arguments are those of
    `ema_params`.

    Args:
      decay: The maximum decay, in [0, 1], or a schedule that gives it.

    Examples:
      >>> tx, params = oe.dynamic_ema(0.999), jnp.zeros(2)
      >>> _, state = tx.update(None, tx.init(params), params)
      >>> print(f"{oe.ema_info(state).decay:.4f}")  # 2 / 11
      0.1818
    """
    return _kernel.averager(
        _decay.dynamic(decay, start_step),
        start_step=start_step,
        every=every,
        mask=mask,
        accumulator_dtype=accumulator_dtype,
        offload=offload,
        name=name,
    )


def masked_ema(
    decay: optax.ScalarOrSchedule,
    mask: Mask,
    *,
    debias: bool = True,
    start_step: int = 0,
    every: int = 1,
    accumulator_dtype: DTypeLike | None = None,
    offload: bool = False,
    name: str = "ema",
) -> optax.GradientTransformationExtraArgs:
    """Averages, and stores, only the leaves that `mask` selects.

    This is `ema_params` with a required mask, and takes the same arguments.
    `get_ema` gives the other leaves their live values.

    Examples:
      >>> params = {"base": jnp.ones(1000), "lora": jnp.ones(8)}
      >>> state = oe.masked_ema(0.999, "lora").init(params)
      >>> jax.tree.map(jnp.shape, oe.get_ema(state))
      {'base': None, 'lora': (8,)}
    """
    if mask is None:
        raise ValueError(
            "masked_ema needs a mask; got None. To average every leaf, use ema_params."
        )
    return _kernel.averager(
        decay,
        debias=debias,
        start_step=start_step,
        every=every,
        mask=mask,
        accumulator_dtype=accumulator_dtype,
        offload=offload,
        name=name,
    )


def power_ema(
    sigma_rel: float = 0.1,
    *,
    start_step: int = 0,
    every: int = 1,
    mask: Mask = None,
    accumulator_dtype: DTypeLike | None = None,
    offload: bool = False,
    name: str = "ema",
) -> optax.GradientTransformationExtraArgs:
    """Keeps an average whose window is a fixed share of the run so far.

        d = (1 - 1/m) ** (gamma + 1)

    where m counts the averaged updates from 1, and gamma is
    `schedules.sigma_rel_to_gamma(sigma_rel)`. The other arguments are those of
    `ema_params`.

    Args:
      sigma_rel: The window's standard deviation, as a fraction of the length of the
        run, in (0, 0.288675]. The largest value weights all steps equally.

    Examples:
      >>> tx = oe.power_ema(0.1)
      >>> state = tx.init(jnp.zeros(()))
      >>> for n in range(1, 101):
      ...     _, state = tx.update(None, state, jnp.float32(n))
      >>> print(f"{oe.get_ema(state):.1f}")
      89.3

    References:
      Karras et al., Analyzing and Improving the Training Dynamics of Diffusion
      Models, 2024. https://arxiv.org/abs/2312.02696
    """
    return _kernel.averager(
        schedules.power(sigma_rel),
        start_step=start_step,
        every=every,
        mask=mask,
        accumulator_dtype=accumulator_dtype,
        offload=offload,
        name=name,
    )


def swa(
    *,
    start_step: int = 0,
    every: int = 1,
    mask: Mask = None,
    accumulator_dtype: DTypeLike | None = None,
    offload: bool = False,
    name: str = "ema",
) -> optax.GradientTransformationExtraArgs:
    """Keeps the plain mean of the sampled weights (stochastic weight averaging).

    The arguments are those of `ema_params`.

    Examples:
      >>> tx = oe.swa(start_step=3)
      >>> state = tx.init(jnp.zeros(()))
      >>> for n in range(1, 6):
      ...     _, state = tx.update(None, state, jnp.float32(n))
      >>> print(f"{oe.get_ema(state):.1f}")  # The mean of 3, 4 and 5.
      4.0
    """
    return _kernel.averager(
        schedules.uniform(),
        start_step=start_step,
        every=every,
        mask=mask,
        accumulator_dtype=accumulator_dtype,
        offload=offload,
        name=name,
    )
