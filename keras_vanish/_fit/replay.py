"""Run the model's own step on recent batches again, and put everything back afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras
import numpy as np

from keras_vanish import _backend, _seeds
from keras_vanish._evidence import Steps
from keras_vanish._fit import detour
from keras_vanish._fit.batches import Call
from keras_vanish._fit.recorder import Recorder
from keras_vanish._fit.snapshot import Snapshot
from keras_vanish._rules import outliers


class Replay:
    """Use it just after a reading, when the ring is empty.

    The step is compiled already, serves any `train_step`, and tells every worker the same figures.

    Args:
        hooks: All that take part in the step, the recorder first.
    """

    def __init__(self, model: keras.Model, recorder: Recorder, hooks: list) -> None:
        self._model, self._recorder, self._hooks = model, recorder, hooks

    @contextmanager
    def starting_from(self, snapshot: Snapshot | None) -> Iterator[None]:
        """Give the model these values for a while. Then the run is as it was, to the last bit."""
        model, gate = self._model, self._recorder.gate
        present = Snapshot.of([*self._recorder.changing.variables(), *model.metrics_variables])
        cells = [(cell, cell.get()) for cell in gate.cells]
        try:
            with _seeds.preserved_random_state():
                if snapshot:
                    snapshot.restore(model)
                yield
        finally:
            present.restore(model)
            for cell, value in cells:
                cell.set(value)

    def train(self, calls: list[Call], limits: np.ndarray) -> Steps:
        """Inside `starting_from`, make these calls."""
        self._recorder.gate.limits.set(limits)
        step, found = detour.twin(self._hooks), []
        size = self._recorder.calls_per_reading
        for start in range(0, len(calls), size):
            _backend.replay(self._model, step, [call.data for call in calls[start : start + size]])
            found.append(self._recorder.ring.read((0, 0, 0)))
        return found[0].followed_by(*found[1:])

    def evaluate(self, snapshot: Snapshot | None, calls: list[Call]) -> Steps:
        """Return the figures of these calls for fixed weights: each step is made, and skipped."""
        with self.starting_from(snapshot):
            return self.train(calls, outliers.HALTED)
