"""Draws evidence.png and prints the tables of evidence.md, from evidence.json."""

import json
import pathlib

import matplotlib.pyplot as plt
import numpy as np

HERE = pathlib.Path(__file__).parent
TITLES = {"language": "Byte-level transformer", "flow": "Flow matching on MNIST"}
METHODS = {
    "live": ("Constant rate, no average", "0.45"),
    "search 16": ("Search over 16 checkpoints", "tab:blue"),
    "search 64": ("Search over 64 checkpoints", "tab:blue"),
    "tracked": ("Search with the tracker", "tab:blue"),
    "decay": ("Tuned decay", "tab:orange"),
    "decay, searched": ("Tuned decay, then a search", "tab:orange"),
}


def losses(result, method):
    return [seed[method]["loss"] for seed in result["seeds"]]


def draw(results):
    figure, panels = plt.subplots(
        1, 2, figsize=(9, 3.2), sharey=True, layout="constrained"
    )
    for panel, (task, title) in zip(panels, TITLES.items(), strict=True):
        for row, (method, (_, color)) in enumerate(METHODS.items()):
            own = losses(results[task], method)
            panel.plot(own, [row] * len(own), "o", color=color, alpha=0.45, ms=5)
            panel.plot(mean := np.mean(own), row, "|", color=color, ms=14, mew=2.5)
            panel.text(mean, row - 0.27, f"{mean:.3f}", ha="center", fontsize=9)
        panel.set(title=title, ylim=(len(METHODS) - 0.5, -0.7))
        panel.set_yticks(range(len(METHODS)), [label for label, _ in METHODS.values()])
        panel.margins(x=0.1)
        panel.locator_params(axis="x", nbins=6)
        panel.grid(axis="y", color="0.92")
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Test loss (lower is better): three seeds and their mean", size=10)
    figure.savefig(HERE / "evidence.png", dpi=120)


def summarise(result):
    live, decay = (np.mean(losses(result, x)) for x in ("live", "decay"))
    for method in METHODS:
        own = losses(result, method)
        share = (live - np.mean(own)) / (live - decay)
        spread = abs(own - np.mean(own)).max()
        print(
            f"  {method:<16}{np.mean(own):.4f} +-{spread:.4f}{share:6.0%} of the gain"
        )
    for end, row in result["seeds"][0]["cooldowns"].items():
        means = {
            k: np.mean([x["cooldowns"][end][k] for x in result["seeds"]]) for k in row
        }
        print(f"  at step {end}:", *(f"{k} {x:.4f}" for k, x in means.items()))


if __name__ == "__main__":
    results = json.loads((HERE / "evidence.json").read_text())
    draw(results)
    for task, title in TITLES.items():
        print(title, results[task]["rates"])
        summarise(results[task])
