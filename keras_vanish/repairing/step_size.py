"""Find a step size, or failing that an optimizer, under which a mended model learns."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from keras_vanish import _cloning, _optimizers
from keras_vanish._backend import keras_internals
from keras_vanish.diagnosis.examination import Examination
from keras_vanish.diagnosis.trial import ENOUGH_STEPS, Trainer, Trial
from keras_vanish.initializers import mirrored
from keras_vanish.repairing.result import Change

# A trial's skill at which the search stops, and the gain that is worth a further change.
GOOD, WORTHWHILE = 0.88, 0.04
# Deeper than this, fast SGD does well in a trial but its accuracy swings from epoch to epoch.
_FAST_SGD_DEPTH = 9


class _Attempt(NamedTuple):
    rate: float
    use_adam: bool = False
    clip: bool = False


def depth_factor(depth: int) -> float:
    """Twice a stack's update scale, because a lower rate slows the first and last layers too."""
    return min(1.0, 2 * mirrored.update_scale(max(depth, 1)))


def recompiled(model: keras.Model, rate: float, use_adam: bool = False, clip: bool = False) -> Any:
    """Return the model's optimizer with these changes."""
    optimizer = keras_internals.compile_arguments(model)["optimizer"]
    return _optimizers.adjusted(optimizer, float(f"{rate:.2g}"), use_adam, clip)


def tune(exam: Examination) -> list[Change]:
    """Try other settings on a model of our own, and recompile it if one does better."""
    own, winner = exam.trial, None
    if own is None:
        return []
    best, trainer = own, exam.trainer
    must_change = any(finding.kind == "learning_rate" for finding in exam.report.findings)
    is_adaptive = _optimizers.is_adaptive(exam.model.optimizer)
    for attempt in _attempts(exam, own, must_change):
        # Adam at an ordinary rate is not worth changing for a faster start alone.
        is_settled = is_adaptive or (winner is not None and winner.use_adam)
        if best.skill >= (0.75 if is_settled else GOOD) and (winner or not must_change):
            break
        optimizer = recompiled(exam.model, *attempt)
        runner = (
            Trainer(exam.probe, optimizer) if attempt.use_adam or attempt.clip else exam.trainer
        )
        tried = runner.run(_optimizers.rates(optimizer)[1], exam.steps, good_enough=GOOD)
        margin = 0.1 if is_settled else WORTHWHILE
        if (
            tried.skill > max(best.skill, 0) + margin
            or tried.skill >= GOOD
            or (must_change and not winner)
        ):
            best, trainer, winner = tried, runner, attempt
    if winner is None:
        return []
    change = _describe(exam.model.optimizer, winner, own, best)
    _cloning.compile_like(exam.model, exam.model, optimizer=recompiled(exam.model, *winner))
    exam.adopt(trainer, best)
    return [change]


def _attempts(exam: Examination, own: Trial, must_change: bool) -> Iterator[_Attempt]:
    optimizer = exam.model.optimizer
    depth = int(sum(exam.evidence.has_kernel))
    factor = depth_factor(depth)
    usual = _optimizers.usual_rate(optimizer) * factor
    is_adaptive = _optimizers.is_adaptive(optimizer)
    if must_change:
        yield _Attempt(exam.better.rate if exam.better else usual)
    if exam.steps < ENOUGH_STEPS:
        return
    if is_adaptive:
        known = (own.rate, exam.better.rate if must_change and exam.better else own.rate)
        for rate in (usual, 5 * usual, usual / 4):
            if not any(math.isclose(rate, other, rel_tol=0.4) for other in known):
                yield _Attempt(rate)
    else:
        # Clipping keeps one small or odd batch from undoing the training at the higher rate.
        if depth <= _FAST_SGD_DEPTH:
            yield _Attempt(10 * usual, clip=True)
        yield _Attempt(1e-3 * factor, use_adam=True)


def _describe(optimizer: keras.Optimizer, attempt: _Attempt, own: Trial, best: Trial) -> Change:
    name = type(_optimizers.core(optimizer)).__name__
    if attempt.use_adam:
        description = f"Replaced {name} with Adam at a rate of {best.rate:.2g}"
    else:
        description = f"Set the learning rate to {best.rate:.2g}" + ", with clipping" * attempt.clip
    if best.progress == "unknown":
        return Change(description, f"{own.rate:.2g} is far from what {name} usually takes")
    return Change(
        description,
        f"a trial then removed {max(best.skill, 0):.0%} of a constant prediction's loss, against "
        f"{max(own.skill, 0):.0%} with {name} at {own.rate:.2g}",
    )
