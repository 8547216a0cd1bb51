"""Draws evidence.png and prints the tables of evidence.md, from evidence.json."""

import json
import pathlib

import matplotlib.pyplot as plt
import numpy as np

HERE = pathlib.Path(__file__).parent
TITLES = {"language": "Byte-level transformer", "flow": "Flow matching on MNIST"}
LIVE, AVERAGE = "0.45", "tab:blue"
METHODS = {
    "live": ("Constant rate", LIVE),
    "search 64": ("Constant rate, searched", AVERAGE),
    "history": ("The same from 3 checkpoints and a history", AVERAGE),
    "tracked": ("The same with the tracker", AVERAGE),
    "100 from live": ("2% cooldown from the live weights", LIVE),
    "100 from average": ("2% cooldown from the average", AVERAGE),
    "cosine10": ("Cosine to 10%", LIVE),
    "cosine10, searched": ("Cosine to 10%, searched", AVERAGE),
    "linear": ("Linear to zero", LIVE),
    "linear, searched": ("Linear to zero, searched", AVERAGE),
}


def losses(result, method):
    return [seed["loss"] for seed in result["methods"][method]["seeds"]]


def draw(results):
    figure, panels = plt.subplots(
        1, 2, figsize=(9.5, 4.8), sharey=True, layout="constrained"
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
    live, decay = (np.mean(losses(result, x)) for x in ("live", "linear"))
    for method, found in result["methods"].items():
        own = np.array(losses(result, method))
        share = (live - own.mean()) / (live - decay)
        choices = [seed["choice"] for seed in found["seeds"]]
        print(
            f"  {method:<20}{own.mean():.4f}{share:6.0%}", own, found["rates"], *choices
        )
    for end, row in result["cooldowns"][0].items():
        means = {k: np.mean([x[end][k] for x in result["cooldowns"]]) for k in row}
        print(f"  at step {end}:", *(f"{k} {x:.4f}" for k, x in means.items()))


if __name__ == "__main__":
    results = json.loads((HERE / "evidence.json").read_text())
    draw(results)
    for task, title in TITLES.items():
        print(title)
        summarise(results[task])
