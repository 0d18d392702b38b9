"""`repair`: try edits from the smallest up, measure each, and keep the smallest that works."""

import math
import random
from dataclasses import dataclass
from typing import Any

import keras

from keras_vanish import _checks, _data, _seeds
from keras_vanish._backend import keras_internals
from keras_vanish.diagnosis.examination import Examination, draw_sample
from keras_vanish.initializers import from_data
from keras_vanish.repairing import body, ends, step_size
from keras_vanish.repairing.edit import Edit, apply, is_frozen, swappable
from keras_vanish.repairing.result import Change, Repair
from keras_vanish.repairing.step_size import GOOD, WORTHWHILE


@dataclass
class _Candidate:
    exam: Examination
    changes: list[Change]

    @property
    def skill(self) -> float:
        return self.exam.trial.skill if self.exam.trial else -math.inf

    @property
    def is_clean(self) -> bool:
        return not self.exam.report.findings

    @property
    def is_good(self) -> bool:
        """Where a model is too large for a long trial, a clean report has to do."""
        tried = self.exam.trial
        is_short = tried is not None and tried.progress == "unknown"
        return self.is_clean and (self.skill >= GOOD or is_short)

    def beats(self, other: "_Candidate") -> bool:
        if self.is_clean != other.is_clean:
            return self.is_clean
        return self.is_good or self.skill > max(other.skill, 0) + WORTHWHILE


def repair(
    model: keras.Model,
    x: Any,
    y: Any = None,
    batch_size: int | None = None,
    seed: int | None = None,
) -> Repair:
    """Return a mended copy of a model that will not learn. The original is not changed.

    The copy takes the same raw inputs and targets and predicts in the same units. Each candidate
    change is checked by a short training trial, and the smallest that works is kept. Depth,
    hidden widths and frozen weights stay.

    Args:
        model, x, y, batch_size: As for `diagnose`.
        seed: Makes any new weights repeatable.

    Returns:
        A `Repair`, with `.model`, `.changes`, `.before` and `.after`.
    """
    _checks.model(model, compiled=True)
    seed = _checks.seed(seed)
    with _seeds.preserved_random_state():
        if seed is not None:
            # Unseeded initializers take their seeds from here.
            random.seed(seed)
        sample = draw_sample(model, x, y, batch_size)
        before = Examination(model, sample)
        best = _search(_Candidate(before, []), sample) if before.report.findings else None
        if best is None or not best.changes:
            return Repair(_exact_copy(before), [], before.report, before.report, _limits(before))
        return Repair(
            best.exam.model, best.changes, before.report, best.exam.report, _limits(best.exam)
        )


def _exact_copy(exam: Examination) -> keras.Model:
    copy, optimizer = apply(Edit(), exam), exam.model.optimizer
    if optimizer.built and len(keras_internals.optimized_variables(optimizer)) == len(
        copy.trainable_variables
    ):
        copy.optimizer.build(copy.trainable_variables)
        for old, new in zip(optimizer.variables, copy.optimizer.variables):
            new.assign(old.numpy())
    return copy


def _limits(exam: Examination) -> list[str]:
    in_graph = swappable(exam.model)
    if all(id(part.layer) in in_graph for part in exam.probe.parts) or not exam.report.findings:
        return list(exam.notes)
    return [
        *exam.notes,
        "The structure of a subclassed model or layer cannot be rebuilt: only its weights, its "
        "optimizer and the layers around it can change. Make the remaining fixes in its code.",
    ]


def _search(best: _Candidate, sample: _data.Sample) -> _Candidate:
    def edited(base: _Candidate, edit: Edit) -> _Candidate:
        exam = Examination(apply(edit, base.exam), sample, GOOD)
        return _Candidate(exam, [*base.changes, *edit.changes])

    if best.exam.broken_weights:
        parts = [part for part in best.exam.probe.parts if not is_frozen(part)]
        edit = body.reinitialise(parts, {}, "the old ones were NaN or infinite")
        best = edited(best, edit) if edit.changes else best
    # One fault at the ends can hide another: a wrong loss hides the scale of the targets.
    for _ in range(3):
        if not best.exam.has_look or not (edit := ends.mend(best.exam)).changes:
            break
        best = edited(best, edit)
    if best.exam.trial is None or (best.exam.trial.steps == 1 and best.exam.head_fixes):
        return best

    base = best
    if base.is_clean or base.exam.report.findings[0].kind == "learning_rate":
        best = _tuned(base if base.changes else edited(base, Edit()))
    for edit in () if best.is_good else body.ladder(base.exam, is_slow=best.skill < 0.75):
        candidate = _tuned(edited(base, edit))
        if candidate.beats(best):
            best = candidate
        elif best.is_clean:
            break
        if best.is_good:
            break
    still_sick = not best.is_good and (not best.is_clean or best.skill < 0.5)
    if still_sick and (centred := _centred(base, sample)) and centred.beats(best):
        best = centred
    if best.changes and not best.is_good and (edit := ends.standardise(best.exam)).changes:
        candidate = edited(best, edit)
        best = candidate if candidate.beats(best) else best
    return best


def _centred(base: _Candidate, sample: _data.Sample) -> _Candidate | None:
    """The last resort, for activations that cannot be swapped: weights fitted to the data."""
    names = [
        part.name
        for part in base.exam.probe.parts
        if isinstance(part.layer, from_data.LINEAR_LAYERS) and not is_frozen(part)
    ]
    if not names or not (reason := body.reason(base.exam)):
        return None
    model = apply(Edit(), base.exam)
    try:
        from_data.rescale(model, sample, random.getrandbits(30), center=True)
    except ValueError:
        return None  # Some layer's output is constant, so it cannot be rescaled.
    change = Change("Drew new weights that centre each layer on the data (LSUV)", reason, names)
    return _tuned(_Candidate(Examination(model, sample, GOOD), [*base.changes, change]))


def _tuned(candidate: _Candidate) -> _Candidate:
    if candidate.is_good:
        return candidate
    return _Candidate(candidate.exam, [*candidate.changes, *step_size.tune(candidate.exam)])
