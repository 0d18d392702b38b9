"""Rules about how signals and gradients cross the layers. Pure NumPy.

A symptom alone is no finding: some networks train with tiny gradients or many dead units. So
the bar depends on progress. It is out of reach for a model that learns, high where progress is
slow or unknown, and lower for a model that was trained a while and stalled.
"""

from typing import Any

import numpy as np

from keras_vanish.diagnosis.evidence import Evidence, Signal
from keras_vanish.diagnosis.report import Finding

_HE_RELU = 'Dense(units, activation="relu", kernel_initializer="he_normal")'
# Beyond this a float32 signal or gradient is about to round to zero.
_UNDERFLOW = 1e-12


def judge(evidence: Evidence) -> list[Finding]:
    """Return the findings, causes before their symptoms."""
    if evidence.progress == "learns":
        return list(filter(None, [_disconnected(evidence)]))
    rules = (_faded_on_arrival, _symmetric, _saturated, _exploding, _dead_units, _vanishing)
    findings = [finding for rule in rules if (finding := rule(evidence))]
    # Each of these can zero a gradient without any break in the graph.
    if not any(f.kind != "vanishing" for f in findings) and (broken := _disconnected(evidence)):
        findings.insert(0, broken)
    return findings


def _bar(evidence: Evidence, stalled: float, otherwise: float) -> float:
    return stalled if evidence.progress == "stalls" else otherwise


def _hidden(evidence: Evidence) -> list[Signal]:
    return [signal for signal in evidence.signals if not signal.is_output]


def _names(evidence: Evidence, rows: Any) -> list[str]:
    return [evidence.layers[row] for row in np.arange(len(evidence.layers))[rows]]


def _faded_on_arrival(evidence: Evidence) -> Finding | None:
    """Find frozen or weightless first layers that leave the others nothing to learn from."""
    fixed = [signal for signal in evidence.signals if signal.row < 0]
    limit = _bar(evidence, 1e-2, 1e-4)
    if not fixed or evidence.input_size < 10 * limit:
        return None
    # A layer that does not vary at all may be a constant side branch.
    judged = fixed[-1:] if fixed[-1].spread else evidence.signals[len(fixed) :]
    if not all(signal.spread < limit for signal in judged):
        return None
    return Finding(
        "vanishing",
        [signal.name for signal in fixed if signal.spread < limit],
        "The signal fades before the first trainable layer, where it differs between samples by "
        f"only {fixed[-1].spread:.1e}.",
        "scale the inputs once; give frozen layers pretrained weights, or unfreeze them",
        {"spread": fixed[-1].spread},
    )


def _symmetric(evidence: Evidence) -> Finding | None:
    if not evidence.symmetric:
        return None
    return Finding(
        "symmetric",
        _names(evidence, evidence.symmetric),
        "All units of these layers have the same weights and get the same updates, so each layer "
        "acts as a single unit.",
        'Dense(units, kernel_initializer="he_normal")  # random, not zeros or a constant',
        {"layers": len(evidence.symmetric)},
    )


def _saturated(evidence: Evidence) -> Finding | None:
    flat = [s for s in _hidden(evidence) if s.saturated > _bar(evidence, 0.4, 0.6)]
    if not flat:
        return None
    share = max(signal.saturated for signal in flat)
    return Finding(
        "saturated",
        [signal.name for signal in flat],
        f"Up to {share:.0%} of the outputs lie on the flat ends of the activation, where almost "
        "no gradient passes.",
        'Dense(units, activation, kernel_initializer="glorot_normal", bias_initializer="zeros")',
        {"saturated": share},
    )


def _exploding(evidence: Evidence) -> Finding | None:
    # Before the first kernel, a large signal is a raw input that was joined to an embedding.
    mixed = [s for s in evidence.signals if s.row >= np.argmax(evidence.has_kernel)]
    sizes = np.array([signal.rms for signal in mixed])
    sizes = sizes[~np.isnan(sizes)]
    limit = _bar(evidence, 1e2, 1e3)
    # Growth is counted from 1 at least: a norm layer that lifts a tiny signal is no explosion.
    start = max(min([evidence.input_size, *sizes[:1]]), 1.0)
    if len(sizes) and not (sizes <= limit * start).all():
        growth = float(sizes.max() / start)
        verb = f"grow {growth:.1e} times" if np.isfinite(growth) else "overflow"
        return Finding(
            "exploding",
            [signal.name for signal in mixed if signal.rms > limit * start],
            f"The outputs {verb} on their way through the layers, and the gradients follow.",
            f"{_HE_RELU}  # smaller starting weights",
            {"output_growth": growth},
        )
    values = evidence.sensitivity
    if np.isnan(values).all():
        return None
    with np.errstate(all="ignore"):
        ratios = np.where(np.isnan(values), np.nan, evidence.gradient_norms / evidence.weight_norms)
    known = np.flatnonzero(~np.isnan(values))
    worst, growth = np.nanargmax(values), float(np.nanmax(values) / values[known[-1]])
    grows_backward = min(growth, values[worst]) > _bar(evidence, 3e2, 1e4)
    # Without outputs to look at, a forward explosion shows as gradients that dwarf every weight.
    dwarfs = not evidence.signals and np.nanmedian(ratios) > 1e3 and not evidence.adaptive
    if not (grows_backward or dwarfs):
        return None
    return Finding(
        "exploding",
        _names(evidence, ratios > 1e3 if dwarfs else values > values[worst] / 100),
        f"The gradient of {evidence.layers[worst]} is {ratios[worst]:.1e} times its weights"
        + (f"; it grows {growth:.1e} times toward the input." if grows_backward else "."),
        "kv.models.residual_mlp(...)  # or add skips: a long BatchNormalization chain explodes"
        if grows_backward
        else f"{_HE_RELU}  # smaller starting weights; standardise inputs and targets",
        {"gradient_growth": growth, "gradient_over_weight": float(ratios[worst])},
    )


def _dead_units(evidence: Evidence) -> Finding | None:
    dead: list[Signal] = []
    previous = 1.0
    for signal in _hidden(evidence):
        if previous < _UNDERFLOW and not dead:
            return None
        if signal.dead >= _bar(evidence, 0.85, 0.95):
            dead.append(signal)
        previous = signal.rms or previous
    if not dead:
        return None
    share = max(signal.dead for signal in dead)
    return Finding(
        "dead_units",
        [signal.name for signal in dead],
        f"Up to {share:.0%} of the units give zero for every sample, and so pass no gradient.",
        'Dense(units, "leaky_relu", kernel_initializer="he_normal", bias_initializer="zeros")',
        {"dead": share},
    )


def _vanishing(evidence: Evidence) -> Finding | None:
    values = evidence.sensitivity
    known = values[~np.isnan(values)]
    if len(evidence.layers) < 2 or not len(known):
        return None
    if evidence.unreached and _has_faded(evidence):
        values[evidence.unreached] = 0
        known = values[~np.isnan(values)]
    # Adam and its kin rescale a small gradient, until it drops below their epsilon.
    loose, strict = (
        (1e-2, 1e-6) if evidence.adaptive else (np.clip(known.max() / 10, 0.05, 0.3), 1e-4)
    )
    # A shallow network has no depth for a gradient to fade in.
    limit = _bar(evidence, loose, strict) if len(known) >= 4 else strict
    # One weak layer may be a side branch. The signal is cut if a quarter of them are weak.
    level = float(np.quantile(known, 0.25, method="lower"))
    # With gradients alone to go by, equally small ones everywhere may mean a converged model.
    converged = (
        not evidence.signals and evidence.progress != "stalls" and level > 1e-3 * known.max()
    )
    if level >= limit or converged:
        return None
    weak = values < limit
    weakest, last = int(np.nanargmin(values)), np.flatnonzero(~np.isnan(values))[-1]
    norms = evidence.gradient_norms
    return Finding(
        "vanishing",
        _names(evidence, weak),
        f"The gradient norm is {norms[weakest]:.1e} in {evidence.layers[weakest]} and "
        f"{norms[last]:.1e} in {evidence.layers[last]}. Changing the former's weights by 1% "
        f"moves the loss by at most {values[weakest]:.1e}%.",
        f"{_HE_RELU}  # or kv.models.mlp(...)",
        {"sensitivity": level, "smallest_norm": float(norms[weakest])},
    )


def _has_faded(evidence: Evidence) -> bool:
    """Say whether exact zeros may be small numbers that were rounded away."""
    tiny_outputs = any(0 < signal.rms < _UNDERFLOW for signal in evidence.signals)
    return tiny_outputs or bool((evidence.sensitivity < 1e-5).any())


def _disconnected(evidence: Evidence) -> Finding | None:
    # A perfect fit has no gradient anywhere, and a dead layer passes none.
    explained = evidence.progress == "learns" and (
        len(evidence.unreached) == len(evidence.layers)
        or any(s.dead == 1 for s in evidence.signals)
    )
    if not evidence.unreached or _has_faded(evidence) or explained:
        return None
    return Finding(
        "disconnected",
        _names(evidence, evidence.unreached),
        "No gradient reaches these trainable layers. They are unused, or a step after them, such "
        "as stop_gradient, round, argmax or a cast to integers, has no derivative.",
        "remove that step, or set layer.trainable = False if it is meant",
        {"layers": len(evidence.unreached)},
    )
