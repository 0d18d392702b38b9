"""A short training run on copies of the weights, which shows whether a symptom matters."""

import math
from dataclasses import dataclass
from itertools import islice

import keras
import numpy as np
from keras import ops

from keras_vanish import _backend, _optimizers, _progress, _structure
from keras_vanish._data import to_numpy, to_tensors
from keras_vanish._progress import Progress
from keras_vanish.diagnosis.probe import Look, Probe

MAX_STEPS = 300
# Fewer steps than this cannot tell a stall from a slow start.
ENOUGH_STEPS = 100
_WINDOW = 25
_BUDGET_SECONDS = 6.0


@dataclass(frozen=True)
class Trial:
    """`skill` is the share of a constant prediction's loss that training removed."""

    rate: float
    steps: int
    first_skill: float
    skill: float
    first_loss: float
    first_norms: np.ndarray
    reached: np.ndarray
    weights: list

    @property
    def blew_up(self) -> bool:
        return self.skill == -math.inf

    @property
    def progress(self) -> Progress:
        is_trained = _progress.stage(self.first_skill, True, False) == "learns"
        return _progress.stage(self.skill, is_trained, self.steps >= ENOUGH_STEPS or self.blew_up)


def seconds_per_sample(look: Look) -> float:
    """Estimate a training step's cost on two cores. A clock would make findings vary by run."""
    seconds = 0.0
    for visit in look.visits.values():
        size = sum(
            math.prod(kernel.shape) for kernel in _structure.kernels(visit.part) if kernel.trainable
        )
        frozen = sum(math.prod(kernel.shape) for kernel in _structure.kernels(visit.part)) - size
        seconds += (size + frozen / 3) * visit.positions * 1e-10 + visit.values * 1e-8
    return seconds


def affordable_steps(probe: Probe, look: Look) -> int:
    recurrent = keras.layers.RNN | keras.layers.Bidirectional
    launches = len(probe.table.names) / 4 + sum(
        visit.positions if isinstance(visit.part.layer, recurrent) else 0.5
        for visit in look.visits.values()
    )
    step = seconds_per_sample(look) * probe.sample.batch_size + launches * 2e-4
    step += probe.table.sizes.sum() * 1e-8
    return int(np.clip(_BUDGET_SECONDS / step, 3, MAX_STEPS))


class Trainer:
    """Runs trials with a copy of one optimizer, compiled once for any learning rate."""

    def __init__(self, probe: Probe, optimizer: keras.Optimizer) -> None:
        self.probe = probe
        plain = {"gradient_accumulation_steps": None, "loss_scale_factor": None, "use_ema": False}
        self.optimizer = _optimizers.copy(_optimizers.core(optimizer), learning_rate=1.0, **plain)
        shadows = [keras.Variable("zeros", v.shape, v.dtype, name=v.name) for v in probe.trainable]
        for shadow, variable in zip(shadows, probe.trainable):
            shadow.constraint = variable.constraint
        self.optimizer.build(shadows)
        self._start = to_tensors([variable.numpy().copy() for variable in self.optimizer.variables])
        self._rate_at = [v is self.optimizer.learning_rate for v in self.optimizer.variables].index(
            True
        )
        self._update = _backend.compiled(
            lambda *arguments: _backend.stateless_update(self.optimizer, *arguments)
        )

    def run(
        self, rate: float, steps: int, warm_up: bool = False, good_enough: float = 0.8
    ) -> Trial:
        probe, values = self.probe, []
        weights, state, slots = probe.weights, probe.state, list(self._start)
        reached = np.zeros(len(probe.table.names), bool)
        for step, batch in enumerate(islice(probe.sample.batches(), steps)):
            if step == 0 or (warm_up and step < 2 * _WINDOW):
                now = rate * (step + 1) / (2 * _WINDOW) if warm_up else rate
                slots[self._rate_at] = ops.convert_to_tensor(now, keras.config.floatx())
            losses, grads, state = probe.gradients(weights, state, to_tensors(batch))
            values.append(to_numpy(losses))
            # A branch that starts at zero lets gradients through only after a step or two.
            if step == 0 or (step % _WINDOW < 3 and not reached.all()):
                norms = probe.norms(grads)
                reached |= norms != 0
            if step == 0:
                first_norms = norms
            skill = _skill(np.array(values[: _WINDOW // 5]), np.array(values[-_WINDOW:]))
            if skill == -math.inf or (skill >= good_enough and step >= 2):
                break
            weights, slots = self._update(slots, grads, weights)
        start = np.array(values[: _WINDOW // 5])
        skills = (_skill(start, start), skill)
        return Trial(rate, len(values), *skills, float(start[0, 0]), first_norms, reached, weights)


def _skill(first: np.ndarray, recent: np.ndarray) -> float:
    if not np.isfinite(recent[:, 0]).all():
        return -math.inf
    loss, constant, penalties = recent.mean(0, dtype="float64")
    if abs(constant - penalties) > 1e-6 * abs(constant):
        return float(_progress.skill(loss, constant, penalties))
    # With `add_loss` alone no prediction can be compared, so the start is the yardstick.
    start = first[:, 0].mean(dtype="float64")
    return float(_progress.skill(loss, start)) if start else 1.0
