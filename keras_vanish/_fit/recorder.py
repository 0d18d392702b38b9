"""Carry one row of figures out of each training step, for the monitor and the guard alike.

The step appends its row to a ring on the device, and the host empties the ring now and then. So
the step never waits, and every step of an execution is seen.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vanish import _backend, _optimizers
from keras_vanish._backend import keras_internals
from keras_vanish._evidence import Steps
from keras_vanish._evidence.steps import SIZES
from keras_vanish._fit import gate, journal
from keras_vanish._fit.changing import ChangingVariables
from keras_vanish._fit.detour import StepHook
from keras_vanish._graph.structure import LayerTable

# Marks a layer without a gradient, and an optimizer that made no update.
_ABSENT = -1.0
# The steps between two readings. Each makes the host wait, but a guard must act soon.
_STEPS_WATCHED, _STEPS_GUARDED = 256, 64


class Ring:
    """The rows since the last reading: each layer's norm, each rate, and the loss.

    Under a guard the step's sizes follow, and whether it stands.
    """

    def __init__(self, model: keras.Model, capacity: int, is_guarded: bool) -> None:
        self.table = LayerTable(model)
        groups = (
            _optimizers.groups(o, model.trainable_variables) for o in _optimizers.held_by(model)
        )
        self.members = list(dict.fromkeys(member for found in groups for member, _ in found))
        self.usual_rates = [_optimizers.usual_rate(member) for member in self.members]
        is_double = any(variable.dtype == "float64" for _, variable in self.table.members)
        self.dtype = "float64" if is_double else "float32"
        self.gate = gate.Gate(self.members) if is_guarded else None
        self.nothing = np.full(len(self.table.names) + len(self.members), _ABSENT, self.dtype)
        self._shape = (capacity, len(self.nothing) + 1 + is_guarded * (len(SIZES) + 1))
        self._rows = _backend.Cell(np.zeros(self._shape, self.dtype))
        self._count = _backend.Cell(np.zeros((), _backend.COUNTER_DTYPE))
        self._read = 0
        self.cells = [self._rows, self._count, *(self.gate.cells if self.gate else [])]
        # A step of the user's may make several updates, some of them in loops or conditionals.
        self.pending = None
        if keras_internals.has_own(model, "train_step"):
            self.pending = _backend.Cell(self.nothing)
            self.cells.append(self.pending)

    def reset(self) -> None:
        """Forget what an earlier fit left behind. After Ctrl-C, JAX may have freed the arrays."""
        self._rows.set(np.zeros(self._shape, self.dtype))
        self._count.set(np.zeros((), _backend.COUNTER_DTYPE))
        self._read = 0
        if self.pending:
            self.pending.set(self.nothing)
        if self.gate:
            self.gate.reset()

    def measure(self, update: _backend.Update) -> tuple[Any, Any]:
        """Inside the step, return the norms and rates of one update, and its loss scale."""
        layers, table = len(self.table.names), self.table
        used = _optimizers.groups(update.optimizer, update.variables)
        with update.scope():
            scale = update.optimizer.scale_loss(1.0)
            rates = {member: ops.cast(member.learning_rate, self.dtype) for member, _ in used}
        known = [
            (grad, table.rows[id(variable)])
            for grad, variable in zip(update.grads, update.variables)
            if grad is not None and id(variable) in table.rows
        ]
        norms = self.nothing[:layers]
        if known:
            grads, groups = map(list, zip(*known))
            norms = _backend.group_norms(grads, groups, layers, scale, self.dtype)
            if not (reached := np.bincount(np.concatenate(groups), minlength=layers) > 0).all():
                norms = ops.where(reached, norms, _ABSENT)
        absent = self.nothing[-1]
        return ops.concatenate(
            [norms, ops.stack([rates.get(m, absent) for m in self.members])]
        ), scale

    def push(self, *parts: Any) -> None:
        self._rows.push(ops.concatenate([ops.cast(p, self.dtype) for p in parts]), self._count)

    def read(self, place: tuple[int, int, int]) -> Steps:
        """Return the new rows, the first of which is at this step, epoch and batch."""
        numbers = np.arange(self._read, int(self._count.get()))
        self._read += len(numbers)
        rows = self._rows.get()[numbers % self._shape[0]].astype("float64")
        layers, width = len(self.table.names), len(self.nothing)
        seen = rows[:, :width]
        seen[np.isnan(seen)] = np.inf
        seen[seen == _ABSENT] = np.nan
        places = np.arange(len(rows))[:, None] * (1, 0, 1) + place
        norms = seen[:, :layers] / self.table.update_scales
        skipped = rows[:, -1] == 0 if self.gate else np.zeros(len(rows), bool)
        sizes = rows[:, width + 1 : -1]
        return Steps(places, norms, rows[:, width], seen[:, layers:], sizes, skipped)


class Recorder(StepHook):
    """The hook that fills the ring.

    Attributes:
        step: The number, within the whole run, of the next step to be read.
        is_capped, changing, journal: Only a guard uses them.
    """

    def __init__(self, model: keras.Model, is_guarded: bool) -> None:
        super().__init__(model)
        self.is_guarded, self.is_capped = is_guarded, False
        self.made: Ring | None = None
        self.step = self._batch = self._calls = 0
        between = _STEPS_GUARDED if is_guarded else _STEPS_WATCHED
        self.calls_per_reading = max(between // model.steps_per_execution, 1)
        self.trackers = keras_internals.loss_trackers(model)
        self.changing = ChangingVariables(model)
        self.journal = journal.Journal(model, self._step_state)
        self.without_undoing = _WithoutUndoing(self)

    def _step_state(self) -> list:
        return [*self.changing.variables(), *self.model.metrics_variables, *self.cells()]

    @property
    def ring(self) -> Ring:
        # On TensorFlow a model may have no weights until its first step is traced.
        capacity = self.calls_per_reading * self.model.steps_per_execution
        self.made = self.made or Ring(self.model, capacity, self.is_guarded)
        return self.made

    @property
    def gate(self) -> gate.Gate:
        assert self.ring.gate
        return self.ring.gate

    def set_gate(self, limits: np.ndarray, caps: np.ndarray) -> None:
        self.gate.limits.set(limits)
        self.gate.caps.set(caps)
        self.is_capped = bool(np.isfinite(caps).any())

    def cells(self) -> list[_backend.Cell]:
        return self.ring.cells

    def run(self, step: Callable, *arguments: Any) -> Any:
        return _Step(self, arguments, undoes=self.is_guarded).run(step)

    def reset(self) -> None:
        self.step = self._batch = self._calls = 0
        self.is_capped = False
        if self.made:
            self.made.reset()

    def count_from(self, step: int) -> int:
        """In a fit that continues another, go on with its numbers. Return the first."""
        self.step = max(self.step, step)
        return self.step

    def go_on_from(self, earlier: "Recorder") -> None:
        """Take over in mid-fit, once all of the earlier one's steps have been read."""
        self.step, self._batch = earlier.step, earlier._batch

    def begin_epoch(self) -> None:
        self._batch = 0
        self.journal.clear()

    @property
    def is_full(self) -> bool:
        return self._calls >= self.calls_per_reading

    def begin_call(self, batch: int) -> int:
        """Count a call of the step function, and return the number of its first step."""
        self._calls += 1
        return self.step - self._batch + batch

    def read(self, epoch: int) -> Steps | None:
        """Return the steps since the last reading, if there were any."""
        calls, self._calls = self._calls, 0
        self.journal.clear()
        if not (calls and self.made):
            return None
        steps = self.made.read((self.step, epoch, self._batch))
        self.step, self._batch = self.step + len(steps), self._batch + len(steps)
        return steps if len(steps) else None


class _WithoutUndoing(StepHook):
    """Fills the same ring, and leaves the undoing of a bad step to the `Journal`.

    It cannot cap the rate: even a cap that does not bind changes how a schedule is rounded.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder.model)
        self._recorder = recorder

    def cells(self) -> list[_backend.Cell]:
        return self._recorder.cells()

    def run(self, step: Callable, *arguments: Any) -> Any:
        logs = _Step(self._recorder, arguments, undoes=False).run(step)
        self._recorder.journal.note_traced()
        return logs


class _Step:
    """What one replica sees in one call of `train_step`."""

    def __init__(self, recorder: Recorder, arguments: tuple, undoes: bool) -> None:
        self._recorder, self._arguments, self._undoes = recorder, arguments, undoes
        self._transaction = None
        if recorder.is_guarded:
            note = recorder.changing.note_assignment
            self._transaction = _backend.Transaction(recorder.model, arguments, note)
        self._context = _backend.trace_context()
        self._losses: dict[str, Any] = {}
        self._seen = self._loss_scale = None
        self._verdict: tuple[Any, Any] | None = None

    def run(self, step: Callable) -> Any:
        transaction, model = self._transaction, self._recorder.model
        if transaction and _backend.TRACES and keras_internals.has_own(model, "train_step"):
            # A `tf.function` of the user's may be traced already, and so assign unseen. There, a
            # copy costs nothing until its variable is written.
            slots = (v for optimizer in self._recorder.optimizers for v in optimizer.variables)
            transaction.keep([*model.variables, *model.metrics_variables, *slots])
        with self._recorder.observing(self._around), ExitStack() as stack:
            for tracker in self._recorder.trackers:
                note = partial(self._note_loss, tracker.name)
                stack.enter_context(_backend.intercepted(tracker, "update_state", note))
            result = transaction.run(step) if transaction else step(*self._arguments)
        # A stateless step returns its state as well.
        logs, *state = result if isinstance(result, tuple) else (result,)
        logs, ring = logs or {}, self._recorder.ring
        if ring.pending:
            self._seen = ring.pending.value + 0
            ring.pending.write(ops.convert_to_tensor(ring.nothing))
        seen = ops.convert_to_tensor(ring.nothing) if self._seen is None else self._seen
        loss = self._loss(logs)
        if not (ring.gate and transaction):
            ring.push(seen, ops.full((1,), np.nan) if loss is None else loss[None])
            return result
        loss = ops.zeros((), "float32") if loss is None else loss
        is_good, sizes = self._verdict or self._judge(seen, loss)
        ring.push(seen, _backend.replica_mean(loss)[None], sizes, is_good[None])
        if not self._undoes:
            return {**logs, journal.VERDICT: is_good}
        logs = ring.gate.steady(logs, is_good)
        return transaction.settle((logs, *state) if state else logs, is_good)

    def _note_loss(self, name: str, update: Callable, values: Any, *args: Any, **kw: Any) -> Any:
        # A tensor of an inner loop or gradient could not leave it.
        if _backend.trace_context() == self._context:
            self._losses[name] = values
        return update(values, *args, **kw)

    def _loss(self, logs: dict) -> Any:
        """Return the batch's loss, or the sum of a GAN's. The logs may hold only running means."""
        found = self._losses or {name: value for name, value in logs.items() if "loss" in name}
        parts = [found["loss"]] if "loss" in found else list(found.values())
        means = [ops.mean(ops.cast(ops.convert_to_tensor(part), "float32")) for part in parts]
        return ops.stop_gradient(sum(means[1:], means[0])) if means else None

    @contextmanager
    def _around(self, update: _backend.Update) -> Iterator[None]:
        ring, transaction = self._recorder.ring, self._transaction
        if ring.gate:
            self._recorder.changing.build(update)
        seen, scale = ring.measure(update)
        if _optimizers.scales_loss(update.optimizer) and _backend.trace_context() == self._context:
            self._loss_scale = scale
        if ring.pending:
            # Of several updates to one layer, the largest counts.
            earlier = ring.pending.value + 0
            ring.pending.write(ops.where(ops.isnan(earlier) | (earlier > seen), earlier, seen))
        else:
            self._seen = seen
        if not (ring.gate and transaction):
            yield
            return
        if self._undoes and transaction.can_hold_back:
            self._verdict = self._judge(seen, self._loss({}))
            update.only_if = self._verdict[0]
        elif self._undoes:
            transaction.keep([*update.variables, *update.optimizer.variables])
        transaction.is_watching = False
        with ring.gate.around(update.optimizer, may_cap=self._undoes):
            yield
        transaction.is_watching = True

    def _judge(self, seen: Any, loss: Any) -> tuple[Any, Any]:
        ring = self._recorder.ring
        assert ring.gate and self._transaction
        variances = self._transaction.changes("moving_variance")
        sizes = gate.sizes(loss, seen[: len(ring.table.names)], variances, self._loss_scale)
        return ring.gate.passes(sizes), sizes
