"""Drawing. Imported on first use, so that `import keras_vanish` does not load pyplot."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import FuncFormatter, MaxNLocator

from keras_vanish import _checks, _tables

_POWER_OF_TEN = FuncFormatter(lambda exponent, _: f"$10^{{{exponent:g}}}$")


def history(history: Any, ax: Any) -> np.ndarray:
    heat, profile = axes = _pair(ax)
    exponents = np.ma.log10(np.ma.masked_invalid(history.norms.T))
    low, high = (exponents.min(), exponents.max()) if exponents.count() else (0, 0)
    low, high = np.floor(low), np.floor(high) + 1
    # Exact zeros lie under the scale, in black. Layers without a gradient are grey.
    exponents[history.norms.T == 0] = low - 1
    colours = plt.get_cmap("viridis").with_extremes(under="black", bad="lightgrey")
    epochs = history.epochs
    image = heat.imshow(
        exponents,
        cmap=colours,
        vmin=low,
        vmax=high,
        aspect="auto",
        interpolation="nearest",
        extent=(epochs[0] + 0.5, epochs[-1] + 1.5, len(history.layers) - 0.5, -0.5),
    )
    heat.figure.colorbar(
        image,
        ax=heat,
        label="gradient norm",
        format=_POWER_OF_TEN,
        ticks=MaxNLocator(6, integer=True),
        extend="min" if (history.norms == 0).any() else "neither",
    )
    heat.set(xlabel="epoch", title="Gradient by layer and epoch")
    heat.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _name_layers(heat.yaxis, history.layers, 16)
    lines = {"first step": history.first_step, f"epoch {epochs[-1] + 1}": history.norms[-1]}
    _profiles(profile, history.layers, lines, "gradient norm", "Gradient over depth")
    return axes


def report(report: Any, ax: Any) -> np.ndarray:
    gradients, activations = axes = _pair(ax)
    layers = report.layers
    columns = report.measurements
    lines = {"gradient": columns["gradient_norm"], "weights": columns["weight_norm"]}
    title = f"Cause: {report.findings[0].kind}" if report.findings else "No findings"
    _profiles(gradients, layers, lines, "L2 norm", title)
    if "output_rms" in columns:
        lines = {"size": columns["output_rms"], "spread between samples": columns["output_spread"]}
        _profiles(activations, layers, lines, "root mean square", "Layer outputs")
    else:
        lines = {"gradient / weights": columns["gradient_over_weight"]}
        _profiles(activations, layers, lines, "ratio", "Gradient over weight")
    return axes


def comparison(comparison: Any, ax: Any) -> np.ndarray:
    curves, profiles = axes = _pair(ax)
    handles = []
    for name, runs in comparison.runs.items():
        longest = max(len(run.curve) for run in runs)
        values = np.ma.masked_all((len(runs), longest))
        for row, run in zip(values, runs):
            row[: len(run.curve)] = np.ma.masked_invalid(run.curve)
        known = max((run.epochs or [] for run in runs), key=len)
        epochs = np.array(known or range(longest)) + 1
        (line,) = curves.plot(epochs, values.mean(0), marker=".", label=name)
        handles.append(line)
        colour = line.get_color()
        curves.fill_between(epochs, values.min(0), values.max(0), color=colour, alpha=0.15, lw=0)
        first_steps = [run.gradients.first_step for run in runs if run.gradients.records]
        if first_steps:
            exponents = np.ma.log10(np.ma.masked_invalid(first_steps)).mean(0)
            depth = np.linspace(0, 1, len(exponents))
            profiles.plot(depth, exponents, color=colour, marker=_marker(depth))
    curves.set(xlabel="epoch", title="Learning curves: mean and range over seeds")
    curves.set_ylabel(comparison.monitor, parse_math=False)
    curves.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for text in curves.legend(handles, [_short(name) for name in comparison.runs]).get_texts():
        text.set_parse_math(False)
    profiles.set(xlabel="depth, from input (0) to output (1)", title="Gradient at the first step")
    _log_axis(profiles, "gradient norm")
    return axes


def _pair(ax: Any) -> np.ndarray:
    if ax is None:
        return plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")[1]
    if np.size(ax) != 2:
        raise _checks.refusal("ax", "a pair of axes", ax, "Try ax=plt.subplots(1, 2)[1].")
    return np.ravel(ax)


def _profiles(ax: Any, layers: Sequence[str], lines: dict, label: str, title: str) -> None:
    for name, values in lines.items():
        (line,) = ax.plot(np.ma.log10(np.ma.masked_invalid(values)), marker=_marker(values))
        line.set_label(name)
        zeros = np.flatnonzero(values == 0)
        if len(zeros):
            style = {"color": line.get_color(), "transform": ax.get_xaxis_transform()}
            ax.plot(zeros, np.full(len(zeros), 0.02), "v", label=f"{name}: exactly 0", **style)
    _name_layers(ax.xaxis, layers, 12, rotation=30, ha="right")
    ax.set(title=title, xlabel="layer, from input to output")
    _log_axis(ax, label)
    ax.legend()


def _log_axis(ax: Any, label: str) -> None:
    """Label an axis of exponents. It spans whole decades, so a flat profile looks flat."""
    low, high = ax.get_ylim()
    ax.set(ylabel=label, ylim=(np.floor(low), np.ceil(high)))
    ax.yaxis.set(major_locator=MaxNLocator(8, integer=True), major_formatter=_POWER_OF_TEN)
    ax.grid(alpha=0.3)


def _name_layers(axis: Any, layers: Sequence[str], limit: int, **style: Any) -> None:
    ticks = _tables.spread(len(layers), limit)
    labels = [_short(layers[tick]) for tick in ticks]
    axis.set_ticks(ticks, labels, fontsize="small", parse_math=False, **style)


def _marker(values: np.ndarray) -> str:
    return "." if len(values) <= 60 else ""


def _short(name: str) -> str:
    return name if len(name) <= 30 else f"{name[:12]}...{name[-15:]}"
