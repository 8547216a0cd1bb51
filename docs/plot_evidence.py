"""Draws evidence.png from evidence.json, which benchmarks/evidence.py writes."""

import json
import pathlib

import matplotlib.pyplot as plt
import numpy as np

HERE = pathlib.Path(__file__).parent
TITLES = {"language": "Byte-level transformer", "flow": "Flow matching on MNIST"}
METHODS = {
    "live": ("Live weights, constant rate", "0.45"),
    "last": ("Mean of the last checkpoints", "tab:blue"),
    "anneal": ("Checkpoints, annealed", "tab:blue"),
    "tracked": ("Tracked, best window", "tab:blue"),
    "cosine": ("A second run, with cosine decay", "tab:orange"),
}

results = json.loads((HERE / "evidence.json").read_text())
figure, panels = plt.subplots(1, 2, figsize=(9, 2.9), sharey=True, layout="constrained")
for panel, (task, seeds) in zip(panels, results.items(), strict=True):
    for row, (method, (_, color)) in enumerate(METHODS.items()):
        losses = [seed[method]["loss"] for seed in seeds]
        panel.plot(losses, [row] * len(losses), "o", color=color, alpha=0.45, ms=5)
        panel.plot(mean := np.mean(losses), row, "|", color=color, ms=14, mew=2.5)
        panel.text(mean, row - 0.27, f"{mean:.3f}", ha="center", fontsize=9)
    panel.set(title=TITLES[task], ylim=(4.5, -0.7))
    panel.set_yticks(range(len(METHODS)), [label for label, _ in METHODS.values()])
    panel.margins(x=0.1)
    panel.locator_params(axis="x", nbins=6)
    panel.grid(axis="y", color="0.92")
    panel.spines[["top", "right"]].set_visible(False)
figure.supxlabel("Test loss (lower is better): three seeds and their mean", size=10)
figure.savefig(HERE / "evidence.png", dpi=120)
