"""Draws windows.png: the weight that each averager puts on each step of a run."""

import pathlib

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import optax_ema_ext as oe

STEPS = 5000
SCHEMES = {
    "ema_params(0.999)": oe.ema_params(0.999),
    "dynamic_ema(0.999)": oe.dynamic_ema(0.999),
    "power_ema(0.05)": oe.power_ema(0.05),
    "power_ema(0.2)": oe.power_ema(0.2),
    "swa(start_step=3500)": oe.swa(start_step=3500),
    "schedules.half_life(300)": oe.ema_params(oe.schedules.half_life(300)),
    "schedules.inverse_power(0.9999)": oe.ema_params(
        oe.schedules.inverse_power(0.9999)
    ),
    "schedules.polynomial(4)": oe.ema_params(oe.schedules.polynomial(4)),
    "schedules.cosine(0.996, 5000)": oe.ema_params(oe.schedules.cosine(0.996, STEPS)),
}


def weights(tx):
    """Averaging one-hot vectors leaves each step's weight in its own entry."""

    def update(n, state):
        return tx.update(None, state, jax.nn.one_hot(n, STEPS))[1]

    return oe.get_ema(jax.lax.fori_loop(0, STEPS, update, tx.init(jnp.zeros(STEPS))))


figure, axes = plt.subplots(
    3, 3, figsize=(9, 5.5), sharex=True, sharey=True, layout="constrained"
)
for panel, (name, tx) in zip(axes.flat, SCHEMES.items(), strict=True):
    panel.fill_between(range(1, STEPS + 1), 1000 * weights(tx))
    panel.set_title(name, fontsize=10)
figure.supxlabel("step")
figure.supylabel("weight in the final average (thousandths)")
figure.savefig(pathlib.Path(__file__).with_name("windows.png"), dpi=100)
