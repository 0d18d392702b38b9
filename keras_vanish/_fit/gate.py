"""Inside the step: say whether it may stand, and cap the rate."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vanish import _backend, _optimizers
from keras_vanish._backend import keras_internals
from keras_vanish._rules import outliers

# Scalars in a step's logs beyond this many are not put back when it is skipped.
_MOST_LOGS = 64


class Gate:
    """The cells that a guarded step reads and writes.

    Attributes:
        limits: A step stands if each of its `sizes` is within its limit. An infinite limit lets
            NaN pass too.
        caps: The highest learning rate that each of `members` may use.
    """

    def __init__(self, members: list[keras.Optimizer]) -> None:
        self.limits = _backend.Cell(outliers.FINITE)
        self.caps = _backend.Cell(np.full(len(members), np.inf, "float32"))
        self._members = members
        self._last_logs = _backend.Cell(np.zeros(_MOST_LOGS, "float32"))
        self.cells = [self.limits, self.caps, self._last_logs]

    def reset(self) -> None:
        self.limits.set(outliers.FINITE)
        self.caps.set(np.full(len(self._members), np.inf, "float32"))
        self._last_logs.set(np.zeros(_MOST_LOGS, "float32"))

    @contextmanager
    def around(self, optimizer: keras.Optimizer, may_cap: bool = True) -> Iterator[None]:
        """Cap the rate of one update, and see that loss scaling notices every overflow."""
        with ExitStack() as stack:
            for member in _optimizers.members(optimizer) if may_cap else ():
                cap = self.caps.value[self._members.index(member)]
                stack.enter_context(keras_internals.changed_rate(member, partial(_at_most, cap)))
            if _optimizers.scales_loss(optimizer):
                stack.enter_context(keras_internals.checking_every_row(optimizer))
            yield

    def passes(self, sizes: Any) -> Any:
        limits = self.limits.value + 0
        return ops.all((sizes <= limits) | (limits == np.inf))

    def steady(self, logs: dict, is_good: Any) -> dict:
        """Give a skipped step the logs of the step before, so that no callback sees its NaN."""
        # An eager step may log Python's floats, as Keras's own does in 3.12.
        logs = {k: ops.convert_to_tensor(v) if isinstance(v, float) else v for k, v in logs.items()}
        names = [name for name, value in logs.items() if _is_float_scalar(value)][:_MOST_LOGS]
        if not names:
            return logs
        new = ops.stack([ops.cast(logs[name], "float32") for name in names])
        last = self._last_logs.value + 0
        self._last_logs.write(ops.where(is_good, ops.concatenate([new, last[len(names) :]]), last))
        return logs | {
            name: ops.where(is_good, logs[name], ops.cast(last[index], logs[name].dtype))
            for index, name in enumerate(names)
        }


def sizes(loss: Any, norms: Any, variances: list, loss_scale: Any) -> Any:
    """Return a step's row of `Steps.sizes`, as the mean over all replicas.

    Args:
        norms: Of each layer's gradient. Negative for a layer that got none.
        variances: The old and the new value of each moving variance.
        loss_scale: The present factor of dynamic loss scaling, if any.
    """
    reached = ops.where(norms < 0, 0 * norms, norms)
    gradient = ops.cast(ops.sqrt(ops.sum(ops.square(reached))), "float32")
    if loss_scale is not None:
        # An overflow is the loss scaler's to handle, for as long as it has a scale left to lower.
        gradient = ops.where(ops.isfinite(gradient) | (loss_scale <= 1), gradient, 0.0)
    change = ops.zeros((), "float32")
    if variances:
        old, new = (ops.concatenate([ops.ravel(v) for v in side]) for side in zip(*variances))
        changes = ops.abs(ops.cast(new - old, "float32"))
        # Zero times a NaN is NaN, which a maximum may pass over.
        change = ops.max(changes) + 0 * ops.sum(changes)
    return _backend.replica_mean(ops.stop_gradient(ops.stack([ops.abs(loss), gradient, change])))


def _at_most(cap: Any, rate: Any) -> Any:
    rate = ops.convert_to_tensor(rate)
    cap = ops.cast(cap, rate.dtype)
    return ops.where(rate <= cap, rate, cap)


def _is_float_scalar(value: Any) -> bool:
    is_scalar = ops.is_tensor(value) and tuple(value.shape) == ()
    return is_scalar and keras.backend.is_float_dtype(value.dtype)
