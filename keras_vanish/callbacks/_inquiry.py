"""The guard's experiments. They leave the run as it was, and say what is to blame."""

import math
from functools import cached_property
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from keras_vanish import _backend, _data, _progress
from keras_vanish._evidence import Steps
from keras_vanish._fit.batches import Call, RecentCalls
from keras_vanish._fit.replay import Replay
from keras_vanish._fit.running import RunningFit
from keras_vanish._fit.snapshot import Snapshot
from keras_vanish._progress import Standing
from keras_vanish._rules import curve, oddity, outliers
from keras_vanish.callbacks._good_states import State

# Two sets of weights are compared on about this many steps, from all over the recent ones.
_COMPARED_STEPS = 48
# A second attempt trains for at most this many passes over the recent batches.
_MOST_PASSES = 4
# A suspect's targets are measured among this many ordinary batches.
_COMPANIONS = 7


class Attempt(NamedTuple):
    """The run made again from a good state, without the wild batches."""

    snapshot: Snapshot
    level: float
    skill: float


class Wreck(NamedTuple):
    """A batch wrecked the model, and an attempt without such batches went well."""

    step: Steps
    good: State
    limits: np.ndarray
    attempt: Attempt


class Inquiry:
    """Experiments on the batches that followed one step, from the last good state before it.

    Attributes:
        batch_at: Returns the batch of a step, or None if it was not kept.
    """

    def __init__(self, fit: RunningFit, recent: RecentCalls, good: State, step: int) -> None:
        assert fit.recorder
        model = fit.synced_model()
        self.good, self._model, self._fit, self._recent = good, model, fit, recent
        self._replay = Replay(model, fit.recorder, fit.hooks)
        self._changing, self.batch_at = fit.recorder.changing, recent.batch_at
        # After the last step of a fit, those before it must serve.
        self._calls = recent.after(step) or recent.after(-1)[:-1] or recent.after(-1)
        stride = math.ceil(len(self._calls) * model.steps_per_execution / _COMPARED_STEPS)
        self._compared = self._calls[::-stride][::-1]

    @cached_property
    def _old_weights(self) -> Snapshot:
        """The good state but for its counters, so that a loss that one has switched on stays on."""
        trainable = set(map(id, self._model.trainable_variables))
        kept = self.good.snapshot.weights
        return Snapshot([(v, value) for v, value in kept if value.ndim or id(v) in trainable])

    @cached_property
    def old(self) -> Steps:
        return self._replay.evaluate(self._old_weights, self._compared)

    @cached_property
    def new(self) -> Steps:
        return self._replay.evaluate(None, self._compared)

    @cached_property
    def limits(self) -> np.ndarray:
        """The sizes that ordinary batches stay within, before the step and after it."""
        return outliers.limits_for(np.fmax(self.good.usual, outliers.common_sizes(self.old)))

    def ordinary_batches(self) -> list:
        batches = self._recent.batches(self._compared).values()
        return [b for b, fails in zip(batches, outliers.fails(self.old, self.limits)) if not fails]

    def _companions(self, batch: Any) -> list:
        return [other for other in self.ordinary_batches() if _shapes(other) == _shapes(batch)]

    def _has_large_targets(self, batch: Any) -> bool:
        others = self._companions(batch)[-_COMPANIONS:]
        with_it = standing(self._fit, [batch, *others]).constant
        without = standing(self._fit, others or self.ordinary_batches()).constant
        own = with_it * (len(others) + 1) - without * len(others)
        return not own - without < outliers.LARGE_TARGETS * abs(without)

    def is_wild_in_itself(self, step: int) -> bool:
        """Say whether a step's batch is wild for the good weights too. If it is not kept, it is."""
        if not (call := self._recent.call_at(step)):
            return True
        found = self._replay.evaluate(self._old_weights, [call])
        return bool(outliers.fails(found, self.limits).any())

    def oddity_of(self, batch: Any) -> oddity.Oddity:
        """Say what is odd about a wild batch. One that was not kept may hold much to learn."""
        if batch is None:
            return "large targets"
        has_large_targets = self._has_large_targets(batch)
        if not (others := self._companions(batch)):
            return "large targets" if has_large_targets else "tail"
        wild = [batch, *(b for b in self._recent.pinned() if _shapes(b) == _shapes(batch))]
        rows = [_rows(_data.sample(self._model, iter(some))) for some in (wild, others)]
        if has_large_targets:
            return "sentinel" if oddity.has_sentinel_target(*rows) else "large targets"
        if oddity.has_sentinel_input(*rows):
            return "sentinel"
        return "sparse feature" if oddity.has_sparse_feature(*rows) else "tail"

    def attempt(self, steps: int, limits: np.ndarray, ordinary: list) -> Attempt | None:
        """Train for up to `steps` within `limits`. Return None if that goes wrong too."""
        count = min(steps // self._model.steps_per_execution, _MOST_PASSES * len(self._calls))
        calls: list[Call] = list(islice(cycle(self._calls), max(count, 1)))
        with self._replay.starting_from(self.good.snapshot):
            made = self._replay.train(calls, limits)
            is_stuck = len(made) >= curve.SHORT and made.skipped[-curve.SHORT :].all()
            is_choosy = made.skipped.mean() > outliers.MOST_WILD
            if is_stuck or (is_choosy and not outliers.is_fatal(self.old).any()):
                return None
            last = made[~made.skipped][-_COMPARED_STEPS:]
            skill = standing(self._fit, ordinary).skill if ordinary else math.nan
            return Attempt(
                Snapshot.of(self._changing.variables()), curve.median(last.losses), skill
            )


def standing(fit: RunningFit, batches: list | None = None) -> Standing:
    """Measure the model as it predicts on these batches, or as it trains on those of an epoch."""
    found = Standing() if batches == [] else fit.measure(None, batches, not batches).standing
    # Each worker has measured its own batches, and all must act alike.
    mine = np.array([found.skill, found.constant], "float32")
    return _progress.Standing(*_backend.worker_mean(fit.model, mine).tolist())


def _rows(sample: _data.Sample) -> oddity.Rows:
    def table(part: Any) -> np.ndarray:
        numeric = [x.reshape(sample.rows, -1) for x in _data.leaves(part) if x.dtype.kind in "fiu"]
        return np.hstack([np.zeros((sample.rows, 0)), *numeric])

    return oddity.Rows(*map(table, sample.data[:2]))


def _shapes(batch: Any) -> list:
    return [tuple(getattr(leaf, "shape", ()))[1:] for leaf in _data.leaves(batch)]
