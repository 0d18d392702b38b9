"""Score weights on one fixed set of rows."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from keras import tree

from keras_vanish import _data, _progress
from keras_vanish._data import to_numpy, to_tensors
from keras_vanish._evidence import Head, Score
from keras_vanish._measure import scores
from keras_vanish._measure.probe import Probe
from keras_vanish._measure.yardstick import Yardstick, per_output


class LossError(Exception):
    """The model ran, but its loss did not take the outputs and the targets."""


class Scorer:
    """Predicts `size` rows at a time, so that one compiled function serves every set of rows."""

    def __init__(self, data: tuple, size: int, heads: tuple[Head, ...]) -> None:
        self.data, self.heads = data, heads
        self.rows = len(_data.leaves(data)[0])
        chunks = np.resize(np.arange(self.rows), (math.ceil(self.rows / size), size))
        self._inputs = [to_tensors(_data.map_leaves(lambda a, c=c: a[c], data[0])) for c in chunks]
        self.yardstick: Yardstick | None = None
        self._first_loss = math.nan

    @property
    def has_yardstick(self) -> bool:
        return self.yardstick is not None and self.yardstick.has_room

    def predict(self, probe: Probe, weights: list, state: list, training: bool = False) -> tuple:
        """Return outputs and masks for the rows, and the penalties."""
        parts = [to_numpy(probe.predict(weights, state, x, training)) for x in self._inputs]
        joined = _data.map_leaves(self._joined, *(part[:2] for part in parts))
        return *joined, float(np.mean([part[2] for part in parts]))

    def _joined(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate([np.atleast_1d(part) for part in parts])[: self.rows]

    def score(self, probe: Probe, weights: list, state: list, training: bool = False) -> Score:
        outputs, masks, penalties = self.predict(probe, weights, state, training)
        with probe.scope(weights, state), np.errstate(all="ignore"):
            if self.yardstick is None:
                self.yardstick = self._yardstick(probe, outputs, masks)
            if not self.yardstick.has_room:
                return self._against_start(self.yardstick.loss(tree.flatten(outputs)) + penalties)
            score = Score(self.yardstick.skill(outputs), self.rows)
            return self._with_hits(score, probe, outputs, masks) if score.skill > -np.inf else score

    def _yardstick(self, probe: Probe, outputs: Any, masks: list) -> Yardstick:
        try:
            return Yardstick(probe.model, probe.loss, self.data, outputs, masks, self.heads)
        except Exception:
            # The fault is the user's only if the loss fails on the model's real outputs too.
            try:
                probe.scaled_loss(to_tensors(self.data), to_tensors(outputs))
            except Exception as error:
                raise LossError(error) from error
            raise

    def _against_start(self, loss: float) -> Score:
        if math.isnan(self._first_loss):
            self._first_loss = loss
        return Score(_progress.skill(loss, self._first_loss), self.rows)

    def _with_hits(self, score: Score, probe: Probe, outputs: Any, masks: list) -> Score:
        flat, found = tree.flatten(outputs), []
        targets, given = (per_output(probe.model, outputs, part) for part in self.data[1:])
        for head in self.heads:
            weights, mask = given[head.index], masks[head.index]
            weights = np.ones(self.rows) if weights is None else weights
            if mask is not None:
                weights = mask * (weights[:, None] if weights.ndim < mask.ndim == 2 else weights)
            found.append(
                scores.hits(
                    head, flat[head.index], head.loss.relabelled(targets[head.index]), weights
                )
            )
        if len(found) == 1:
            return replace(score, **found[0]._asdict())
        return (
            replace(score, gain=float(np.mean([hits.gain for hits in found]))) if found else score
        )
