"""Decide how long a trial goes on, and which experiment comes next."""

import math
from collections.abc import Sequence
from dataclasses import replace

from keras_vanish import _progress
from keras_vanish._evidence import Change, Evidence
from keras_vanish._rules import data, rate, recurrence, scale
from keras_vanish._rules.suspicion import Level, Rule
from keras_vanish._rules.table import RULES
from keras_vanish._rules.weighing import GLARING, WELL, Case, bar_of, cases, control_of, merit_of

# An experiment that gains this much has explained the trouble, even if the model is not yet well.
_CURE = 0.45


def is_certain(evidence: Evidence) -> bool:
    """Say whether a fault is known that makes any trial pointless."""
    return bool(evidence.loss_error) or any(c.level is Level.CERTAIN for c in cases(evidence))


def goal(evidence: Evidence) -> float:
    """Return the merit at which a trial may stop."""
    if evidence.trial:
        return max(WELL, evidence.trial.merit + 0.2)
    # With any of these, a model that has learned may yet collapse.
    is_own = any(not head.loss.is_stock for head in evidence.heads)
    is_own |= any(layer.class_name == "Lambda" for layer in evidence.graph)
    risks = (scale.outliers(evidence), recurrence.exploding_in_time(evidence))
    if is_own or rate.is_high(evidence) or any(map(any, risks)):
        return math.inf
    is_glaring = any(
        case.level is Level.GLARING for case in cases(replace(evidence, progress="learns"))
    )
    return GLARING.ceiling if is_glaring else WELL


def _is_cured(evidence: Evidence, case: Case) -> bool:
    if case.proof is None:
        return False
    experiment, outcome = case.proof
    return case.gain >= _CURE or outcome.merit >= WELL or experiment.change.rows == "balanced"


def next_experiment(evidence: Evidence, rules: Sequence[Rule] = RULES) -> Change | None:
    """Return the likeliest change that has not been tried, until one explains the trouble."""
    trial, found = evidence.trial, cases(evidence, rules)
    if trial is None or any(case.level is Level.CERTAIN for case in found):
        return None
    if control := due_control(evidence, rules):
        return control
    is_short = evidence.progress == "unknown"
    is_trained = any(layer.is_trained for layer in evidence.graph)
    if is_short and not (is_trained and trial.steps >= _progress.TO_COMPARE_TRAINED):
        return None
    if any(_is_cured(evidence, case) for case in found):
        return None
    # Ordinary settings are not to blame once an unusual one is, or if there is nothing to learn.
    is_known = is_short or any(case.proof or case.rule.kind == "no_signal" for case in found)
    is_known |= any(
        case.rule.kind in ("disconnected", "exploding") and not case.suspicion.experiments
        for case in found
    )
    # Of ordinary settings, none is likelier than another, so each gets its first turn in order.
    queue = [
        (case.level is Level.ORDINARY and turn + 1, case, experiment.change)
        for case in found
        for turn, experiment in enumerate(case.suspicion.experiments)
    ]
    has_learned = _progress.learned(trial.merit, trial.best.rows)
    is_memorised = data.memorises(evidence) or not evidence.is_untried(data.MEMORISE)
    by_heart = None if is_known or has_learned or is_memorised else data.MEMORISE
    for turn, case, change in sorted(queue, key=lambda entry: entry[0]):
        if turn > 1 and by_heart:
            break
        is_due = merit_of(trial, change) < bar_of(evidence, case.level, change).ceiling
        is_needed = not (turn and is_known) or case.proof
        if is_due and is_needed and evidence.is_untried(change):
            return change
    return by_heart


def due_control(evidence: Evidence, rules: Sequence[Rule] = RULES) -> Change | None:
    controls = (
        control_of(evidence, c.level, e)
        for c in cases(evidence, rules)
        for e in c.suspicion.experiments
    )
    return next((control for control in controls if control and evidence.is_untried(control)), None)
