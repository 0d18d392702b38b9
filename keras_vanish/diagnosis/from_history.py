"""Apply the rules to what `GradientMonitor` recorded."""

import math
from dataclasses import dataclass, replace

import keras
import numpy as np

from keras_vanish import _metrics, _optimizers
from keras_vanish._structure import LayerTable
from keras_vanish.diagnosis import flow_rules, readings
from keras_vanish.diagnosis.evidence import Evidence, Progress
from keras_vanish.diagnosis.report import Finding, Report
from keras_vanish.diagnosis.trial import MAX_STEPS
from keras_vanish.history import GradientHistory


@dataclass(frozen=True)
class Setting:
    """The little that the rules need to know about the model."""

    chance: float = math.nan
    adaptive: bool = True
    scales_loss: bool = False
    has_kernel: np.ndarray | bool = True

    @classmethod
    def of(cls, model: keras.Model, table: LayerTable) -> "Setting":
        return cls(
            _metrics.chance_loss(model),
            model.optimizer is None or _optimizers.is_adaptive(model.optimizer),
            isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer),
            readings.has_kernel(table),
        )


def judge(history: GradientHistory, setting: Setting) -> Report:
    first, last = history.records[0], history.records[-1]
    now = Evidence(
        history.layers,
        last.norms,
        last.weight_norms,
        last.loss,
        _progress(history, setting.chance),
        setting.adaptive,
        has_kernel=setting.has_kernel,
    )
    # An explosion ends in NaN or in a dead network, so its cause shows only at the first step.
    # Adam absorbs the huge gradients of huge targets, but a classifier has no such excuse.
    start = replace(
        now,
        gradient_norms=first.first_step,
        weight_norms=first.first_weight_norms,
        loss=first.first_loss,
        adaptive=setting.adaptive and math.isnan(setting.chance),
    )
    findings = [finding for finding in flow_rules.judge(start) if finding.kind == "exploding"]
    # Loss scaling overflows now and then by design.
    is_broken = last.non_finite_steps > (last.steps / 2 if setting.scales_loss else 0)
    if is_broken:
        evidence = f"{last.non_finite_steps} of the last {last.steps} gradients were not finite."
        non_finite = Finding("non_finite", [], evidence, "kv.diagnose(fresh_model, x, y)")
        findings = [*(findings or _runaway(history)), non_finite]
    elif not findings:
        # Zeros in a model that learns mean a break in the graph; elsewhere dead units are likelier.
        zero, learns = last.norms == 0, now.progress == "learns"
        unreached = np.isnan(last.norms) | (zero & (first.first_step == 0) & learns)
        now.unreached = np.flatnonzero(unreached).tolist()
        findings = flow_rules.judge(now) or ([] if learns else _zeros(history, zero))
    note = "The monitor sees only gradients. kv.diagnose also checks data, outputs and the rate."
    return Report(findings, history.layers, (start if is_broken else now).measurements(), [note])


def _zeros(history: GradientHistory, zero: np.ndarray) -> list[Finding]:
    evidence = (
        "The gradient was exactly zero for a whole epoch: the units are dead, the weights are all "
        "zero, or a later step has no derivative."
    )
    names = [name for name, is_zero in zip(history.layers, zero) if is_zero]
    return [Finding("vanishing", names, evidence, "kv.diagnose(model, x, y)")] if names else []


def _runaway(history: GradientHistory) -> list[Finding]:
    """Find gradients that grew step by step until they overflowed."""
    with np.errstate(all="ignore"):
        growth = np.fmax.reduce(history.norms) / history.first_step
    growth = np.nan_to_num(growth, nan=1.0, posinf=1.0)
    if growth.max() < 1e3:
        return []
    return [
        Finding(
            "exploding",
            [name for name, value in zip(history.layers, growth) if value >= 1e3],
            f"The gradient grew {growth.max():.1e} times since the first step, then overflowed.",
            "keras.optimizers.SGD(learning_rate=1e-3, clipnorm=1.0)  # a lower rate, and clipping",
            {"gradient_growth": float(growth.max())},
        )
    ]


def _progress(history: GradientHistory, chance: float) -> Progress:
    first, last = history.records[0], history.records[-1]
    # A loss this close to zero has no gradient left to give.
    if last.loss < 0.7 * chance or abs(last.loss) < 1e-6:
        return "learns"
    if math.isnan(chance):
        # A falling loss may be the output's bias alone, or the end of an explosion.
        return "unknown"
    steps = sum(record.steps for record in history.records[-MAX_STEPS:])
    stalled = steps >= MAX_STEPS and not _metrics.fell(first.first_loss, last.loss, chance)
    return "stalls" if stalled and last.loss > 0.97 * chance else "unknown"
