"""The public function."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import keras

from keras_vanish import _backend, _checks, _seeds
from keras_vanish._backend.keras_internals import has_own
from keras_vanish._data.job import Job
from keras_vanish._diagnose import own_step, study
from keras_vanish._show.progress import ProgressLine
from keras_vanish.diagnosis.report import Report


def diagnose(
    model: keras.Model,
    x: Any,
    y: Any = None,
    batch_size: int | None = None,
    *,
    epochs: int | None = None,
    sample_weight: Any = None,
    class_weight: dict | None = None,
    validation_data: Any = None,
    validation_split: float = 0.0,
    shuffle: bool = True,
    verbose: int = 1,
) -> Report:
    """Say whether a compiled model will learn, and if not, why. The model is not changed.

    It checks the data, measures every layer's output and gradient, and trains a copy for a few
    seconds. If that goes badly, it changes one thing at a time to see what makes a copy learn.

    Args:
        model: A compiled Keras model, fresh or trained.
        x: Inputs, or a dataset of batches, in any form that `fit` takes.
        y: Targets, unless `x` is a dataset or the model needs none.
        batch_size: The one you train with. The default is 32, or the dataset's own.
        epochs: How long you train. With it, being too slow for that many epochs is a fault.
        sample_weight, class_weight, validation_data, validation_split, shuffle: As for `fit`.
        verbose: 1 shows progress once the call has taken three seconds; 0 is silent.

    Returns:
        A `Report`. Its `ok` is true for a model that was shown to learn, with no finding.
    """
    _checks.model(model, compiled=True)
    _backend.keras_version.require(model, "diagnose")
    with undisturbed("diagnose", verbose) as line:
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
        return examine(model, job, line).report


def examine(model: keras.Model, job: Job, line: ProgressLine) -> study.Study:
    if has_own(model, "train_step"):
        return own_step.examine(model, job, line)
    return study.explained(study.begin(model, job, line), line)


@contextmanager
def undisturbed(title: str, verbose: int) -> Iterator[ProgressLine]:
    """Leave the user's random numbers and devices as they are, and clear the line of progress."""
    line = ProgressLine(title, _checks.choice("verbose", verbose, (1, 0)))
    with _seeds.preserved_random_state(), _backend.one_device(), closing(line):
        yield line
