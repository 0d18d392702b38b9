"""Apply the rules to what `GradientMonitor` recorded."""

import math
from dataclasses import dataclass, replace

import keras
import numpy as np

from keras_vanish import _metrics, _optimizers, _progress
from keras_vanish._progress import Progress, Standing
from keras_vanish._structure import LayerTable
from keras_vanish.diagnosis import flow_rules, heads, readings
from keras_vanish.diagnosis.evidence import Evidence
from keras_vanish.diagnosis.report import Finding, Report
from keras_vanish.diagnosis.standing import Measured
from keras_vanish.diagnosis.trial import MAX_STEPS
from keras_vanish.history import GradientHistory

# A gradient this much smaller than its weights is lost in their rounding, and in Adam's epsilon.
_NEGLIGIBLE = 1e-8
# Growth since the first step that explains a later overflow.
_RUNAWAY = 1e3
_DIAGNOSE = "kv.diagnose(fresh_model, x, y)"


@dataclass(frozen=True)
class Setting:
    """The little that the rules need to know about the model."""

    is_classifier: bool = False
    adaptive: bool = True
    scales_loss: bool = False
    has_kernel: np.ndarray | bool = True

    @classmethod
    def of(cls, model: keras.Model, table: LayerTable) -> "Setting":
        losses = keras.tree.flatten(getattr(model, "loss", None))
        return cls(
            all(_metrics.loss_name(loss).endswith("crossentropy") for loss in losses),
            model.optimizer is None or _optimizers.is_adaptive(model.optimizer),
            _optimizers.scales_loss(model.optimizer),
            readings.has_kernel(table),
        )


def judge(history: GradientHistory, setting: Setting, measured: Measured) -> Report:
    standing, first = measured.standing, history.records[0]
    had_time = sum(record.steps for record in history.records[-MAX_STEPS:]) >= MAX_STEPS
    progress = _progress.stage(standing.skill, True, had_time or _progress.learned(standing.skill))
    # Targets that the loss was not made for can drive it down for ever, whatever the model does.
    is_suspect = progress != "learns" or history.records[-1].loss < 0
    findings = _mismatches(measured.heads) if is_suspect else []
    if findings:
        progress = "unknown"
    flow, evidence = gradient_findings(history, setting, progress)
    findings += flow
    losses = [record.loss for record in history.records]
    is_finite = math.isfinite(losses[-1])
    if (
        not findings
        and is_finite
        and _progress.diverged(first.first_loss, losses, lambda: standing, True)
    ):
        text = f"The loss rose from {first.first_loss:.3g} to {losses[-1]:.3g}."
        findings = [Finding("exploding", [], text, _DIAGNOSE, {"loss": losses[-1]})]
    if not findings and progress == "stalls":
        text = "The model does no better than a constant prediction. Its gradients do not show why."
        findings = [Finding("unexplained", [], text, _DIAGNOSE, {"skill": standing.skill})]
    notes = [
        _describe(standing),
        "The monitor sees only gradients. kv.diagnose also checks data, outputs and the rate.",
    ]
    learned = _progress.verdict(standing.skill, progress)
    return Report(findings, history.layers, evidence.measurements(), notes, learned)


def gradient_findings(
    history: GradientHistory, setting: Setting, progress: Progress
) -> tuple[list[Finding], Evidence]:
    first, last = history.records[0], history.records[-1]
    now = Evidence(
        history.layers,
        last.norms,
        last.weight_norms,
        last.loss,
        progress,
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
        adaptive=setting.adaptive and not setting.is_classifier,
    )
    findings = [finding for finding in flow_rules.judge(start) if finding.kind == "exploding"]
    # Loss scaling overflows now and then by design.
    if last.non_finite_steps > (last.steps / 2 if setting.scales_loss else 0):
        evidence = f"{last.non_finite_steps} of the last {last.steps} gradients were not finite."
        non_finite = Finding("non_finite", [], evidence, _DIAGNOSE)
        return [*(findings or _runaway(history)), non_finite], start
    if not findings:
        # Zeros in a model that learns mean a break in the graph; elsewhere dead units are likelier.
        zero, learns = last.norms == 0, progress == "learns"
        unreached = np.isnan(last.norms) | (zero & (first.first_step == 0) & learns)
        now.unreached = np.flatnonzero(unreached).tolist()
        findings = flow_rules.judge(now) or ([] if learns else _negligible(now))
    return findings, now


def _mismatches(found: list[heads.Head]) -> list[Finding]:
    paired = [h for h in found if h.loss is not None and h.targets is not None]
    finite = [h for h in paired if np.isfinite(h.predictions).all() and np.ndim(h.predictions)]
    return [result[0] for head in finite if (result := heads.mismatch(head, learns=False))]


def _describe(standing: Standing) -> str:
    if math.isnan(standing.skill):
        return f"It is not known whether the model learned, because {standing.obstacle}."
    return (
        f"On training rows, the model removed {max(standing.skill, 0):.0%} of the loss of the best "
        "constant prediction."
    )


def _negligible(now: Evidence) -> list[Finding]:
    """Find gradients that move nothing. This needs no loss, so it serves a GAN too."""
    zero = now.gradient_norms == 0
    tiny = (now.gradient_norms < _NEGLIGIBLE * now.weight_norms) & now.has_kernel
    # A model that has learned what there is to learn has no gradient left either.
    tiny &= now.progress != "slow"
    evidence = (
        "The gradient was exactly zero for a whole epoch: the units are dead, the weights are all "
        "zero, or a later step has no derivative."
        if zero.any()
        else f"The gradient is below {_NEGLIGIBLE:g} times the weights, so these layers no longer "
        "learn. A loss near zero may have saturated, as a GAN's does when one side wins."
    )
    names = [name for name, is_still in zip(now.layers, zero | tiny) if is_still]
    return [Finding("vanishing", names, evidence, _DIAGNOSE)] if names else []


def _runaway(history: GradientHistory) -> list[Finding]:
    """Find gradients that grew step by step until they overflowed."""
    with np.errstate(all="ignore"):
        growth = np.fmax.reduce(history.norms) / history.first_step
    growth = np.nan_to_num(growth, nan=1.0, posinf=1.0)
    if growth.max() < _RUNAWAY:
        return []
    return [
        Finding(
            "exploding",
            [name for name, value in zip(history.layers, growth) if value >= _RUNAWAY],
            f"The gradient grew {growth.max():.1e} times since the first step, then overflowed.",
            "keras.optimizers.SGD(learning_rate=1e-3, clipnorm=1.0)  # a lower rate, and clipping",
            {"gradient_growth": float(growth.max())},
        )
    ]
