"""The public function."""

import math
import random
from typing import Any

import keras

from keras_vanish import _backend, _checks
from keras_vanish._backend import keras_internals
from keras_vanish._data import Job
from keras_vanish._diagnose.study import Study
from keras_vanish._diagnose.verb import examine, undisturbed
from keras_vanish._graph import cloning
from keras_vanish._repair import applying, script
from keras_vanish._repair.result import Repair
from keras_vanish._repair.search import Candidate, Search


def repair(
    model: keras.Model,
    x: Any,
    y: Any = None,
    batch_size: int | None = None,
    seed: int | None = None,
    *,
    epochs: int | None = None,
    sample_weight: Any = None,
    class_weight: dict | None = None,
    validation_data: Any = None,
    validation_split: float = 0.0,
    shuffle: bool = True,
    verbose: int = 1,
) -> Repair:
    """Return a mended copy of a model that will not learn, and its code. The original is kept.

    The copy takes the same inputs and targets and predicts in the same units. Each change is
    checked by a short trial on held-out rows, and one that does not help is not made. Trained
    weights are kept, unless the model has collapsed.

    Args:
        model, x, y, batch_size: As for `diagnose`.
        seed: Makes any new weights repeatable.
        epochs, sample_weight, class_weight, validation_data, validation_split, shuffle, verbose:
            As for `diagnose`.

    Returns:
        A `Repair`, with `.model`, `.code`, `.changes`, `.before` and `.after`.
    """
    _checks.model(model, compiled=True)
    _backend.keras_version.require(model, "repair")
    seed = _checks.seed(seed)
    with undisturbed("repair", verbose) as line:
        if seed is not None:
            # Unseeded initializers take their seeds from here.
            random.seed(seed)
        job = Job.of(
            model,
            x,
            y,
            batch_size,
            epochs=epochs,
            sample_weight=sample_weight,
            class_weight=class_weight,
            validation_data=validation_data,
            validation_split=validation_split,
            shuffle=shuffle,
        )
        before = examine(model, job, line)
        # First, because it refuses a model that cannot be copied.
        copy = _exact_copy(before)
        best = Candidate(before) if before.given else Search(before, line).run()
        mended = best.study.model if best.edits else copy
        trained = {layer.name for layer in before.evidence.graph if layer.is_trained}
        return Repair(
            mended,
            list(best.changes),
            before.report,
            best.study.report,
            _limits(best.study),
            script.program(mended, before, best.edits, best.changes, best.study),
            _score(before),
            _score(best.study),
            [name for change in best.changes for name in change.discarded if name in trained],
        )


def _exact_copy(study: Study) -> keras.Model:
    model, optimizer = study.model, study.model.optimizer
    if applying.can_wrap(model):
        copy = applying.apply(None, model, study.job.sample)[0]
    else:
        copy = cloning.whole_copy(model)
    count = len(copy.trainable_variables)
    if optimizer.built and len(keras_internals.optimized_variables(optimizer)) == count:
        with _backend.scope_of(model):
            copy.optimizer.build(copy.trainable_variables)
        for old, new in zip(optimizer.variables, copy.optimizer.variables):
            new.assign(old.numpy())
    return copy


def _score(study: Study) -> float:
    trial = study.evidence.trial or study.trial_anyway()
    if trial is None or not trial.has_yardstick or study.given:
        return math.nan
    merit = trial.score.merit if study.evidence.budget.is_whole else trial.merit
    # A loss that was not made for these targets may fall far below that of a perfect prediction.
    return math.nan if merit > 1.1 else min(max(merit, 0.0), 1.0)


def _limits(study: Study) -> list[str]:
    notes = list(study.report.notes)
    if study.report.findings and not all(layer.is_swappable for layer in study.evidence.graph):
        notes.append(
            "The structure of a subclassed model or layer cannot be rebuilt: only its weights, its "
            "optimizer and the layers around it can change. Make the remaining fixes in its code."
        )
    return notes
