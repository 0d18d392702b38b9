"""The stages of a diagnosis. Each adds measurements, and the rules say whether more are needed."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import keras
import numpy as np

from keras_vanish._data import Job
from keras_vanish._evidence import Change, Evidence, Trial
from keras_vanish._measure import survey
from keras_vanish._measure.lab import Lab
from keras_vanish._rules import judge, plan, verdict, weighing
from keras_vanish._show.progress import ProgressLine
from keras_vanish.diagnosis.report import Report

# No experiment starts after this many seconds, as estimated, or so many trials if that is more.
_EXPERIMENT_SECONDS, _EXPERIMENT_TRIALS = 12.0, 3
# A trial this cheap runs to its end, in case the model learns and then collapses.
_CHEAP_SECONDS = 0.5
# Once the rate is to blame, the sweep is filled in for the plot while it costs less than this.
_SWEEP_SECONDS, _SWEEP = 1.5, (1 / 100, 1 / 10, 1 / 3, 3, 10, 100)


@dataclass(frozen=True)
class Study:
    """A model and what is known of it. `lab` is None if the model could not be run.

    Attributes:
        model: The user's, or a built copy if that had no weights yet.
        given: A report that does not come from `evidence` alone.
    """

    model: keras.Model
    job: Job
    evidence: Evidence
    lab: Lab | None = None
    notes: tuple[str, ...] = ()
    given: Report | None = None

    @cached_property
    def report(self) -> Report:
        return self.given or verdict.report(self.evidence, self.notes)

    def trial_anyway(self) -> Trial | None:
        """Run the trial that a plain fault made needless, if the model can take a step at all."""
        if self.lab is None or not math.isfinite(self.evidence.loss):
            return None
        return self.lab.run(Change(), weighing.WELL).trial


def begin(model: keras.Model, job: Job, line: ProgressLine, goal: float | None = None) -> Study:
    """Look at the model, and unless a fault is plain already, give it a trial."""
    model, notes = survey.built(model, job)
    evidence, lab = survey.look(model, job)
    if lab and evidence.layers:
        evidence = survey.first_step(evidence, lab)
    if lab and evidence.layers and not (evidence.obstacle or plan.is_certain(evidence)):
        is_cheap = lab.budget.steps * lab.seconds_per_step < _CHEAP_SECONDS
        goal = goal or (math.inf if is_cheap else plan.goal(evidence))
        run = lab.run(Change(), goal, partial(line.show, "trial"))
        evidence = survey.with_trial(evidence, lab, run)
    return Study(model, job, evidence, lab, notes)


def explained(study: Study, line: ProgressLine) -> Study:
    """Run experiments until one explains the model's trouble, or the time for them is spent."""
    evidence, lab = study.evidence, study.lab
    if lab is None or evidence.trial is None:
        return study
    if evidence.trial.merit < weighing.WELL:
        evidence = survey.second_opinions(evidence, lab, verdict.is_modest(evidence.trial))
    whole = lab.budget.steps * lab.seconds_per_step
    allowed, notes = max(_EXPERIMENT_SECONDS, _EXPERIMENT_TRIALS * whole), study.notes
    while change := plan.next_experiment(evidence):
        if lab.seconds_spent > allowed and change != plan.due_control(evidence):
            notes += ("There was no time for every experiment.",)
            break
        evidence = _with_experiment(evidence, lab, change, line)
    if [finding.kind for finding in judge.findings(evidence)[:1]] == ["learning_rate"]:
        evidence = _swept(evidence, lab, line)
    if count := len(evidence.could_not_run):
        notes += (f"{count} of the experiments could not be run on this model.",)
    return replace(study, evidence=evidence, notes=notes)


def _with_experiment(evidence: Evidence, lab: Lab, change: Change, line: ProgressLine) -> Evidence:
    tick = partial(line.show, f"experiment {len(evidence.experiments) + 1}")
    try:
        outcome = lab.run(change, plan.goal(evidence), tick).trial
    except Exception:  # Not every change suits every model: a wider layer may not fit its skip.
        logging.getLogger(__name__).debug("Could not try %s", change, exc_info=True)
        return replace(evidence, could_not_run=(*evidence.could_not_run, change))
    return replace(evidence, experiments=(*evidence.experiments, (change, outcome)))


def _swept(evidence: Evidence, lab: Lab, line: ProgressLine) -> Evidence:
    end = lab.seconds_spent + _SWEEP_SECONDS - lab.budget.steps * lab.seconds_per_step
    swept = {c.rate: t.merit for c, t in evidence.experiments if c == Change(rate=c.rate)}
    # Go outward from the best rate, which is the part of the curve that the user needs.
    best = max(swept, key=swept.__getitem__, default=1.0)
    for factor in sorted(_SWEEP, key=lambda factor: abs(np.log(factor))):
        rate = float(f"{best * factor:.3g}")
        is_new = all(abs(np.log(rate / known)) > 0.5 for known in (1.0, *swept))
        if is_new and lab.seconds_spent <= end and evidence.progress != "unknown":
            evidence = _with_experiment(evidence, lab, Change(rate=rate), line)
    return evidence
