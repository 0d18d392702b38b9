"""Refuse a loss that expects probabilities for an output that is logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras

from keras_vanish import _checks, _metrics
from keras_vanish._backend import keras_internals

# Keras's losses that clip their input to [0, 1] or take its logarithm.
_NEED_PROBABILITIES = ("crossentropy", "dice", "kl_divergence", "poisson", "tversky")


_is_checked = ContextVar("is_checked", default=True)


@contextmanager
def unchecked() -> Iterator[None]:
    """For `diagnose`, whose job is to run such a model and name the fault."""
    token = _is_checked.set(False)
    try:
        yield
    finally:
        _is_checked.reset(token)


def check_loss(head: keras.Layer, training: bool) -> None:
    """Call it from `head.call`."""
    model = keras_internals.outermost_caller(head)
    if not any(map(_needs_probabilities, keras.tree.flatten(getattr(model, "loss", None)))):
        return
    # JAX and torch first call the model to learn its shapes. An error there changes nothing.
    applies_loss = training or keras_internals.is_fitting_or_evaluating(model)
    outputs = getattr(model, "outputs", None)
    if not (applies_loss and outputs and _is_checked.get()):
        return
    names = _metrics.output_names(model)
    losses = _metrics.per_output(model.loss, keras_internals.output_structure(model), names)
    for output, loss in zip(outputs, losses or []):
        if _needs_probabilities(loss) and _last_layer(output) is head:
            raise _refusal(loss)


def _needs_probabilities(loss: Any) -> bool:
    if loss is None or not _metrics.loss_name(loss).endswith(_NEED_PROBABILITIES):
        return False
    # A function of the user's own may take logits, whatever its name.
    return _metrics.is_stock_loss(loss) and not _metrics.loss_settings(loss).get("from_logits")


def _last_layer(output: keras.KerasTensor) -> keras.Operation:
    operation, index = keras_internals.maker_of(output)
    inner = getattr(operation, "outputs", None) if isinstance(operation, keras.Model) else None
    return _last_layer(inner[index]) if inner else operation


def _refusal(loss: Any) -> ValueError:
    name = _metrics.loss_name(loss).replace("any_", "sparse_categorical_")
    activation = "softmax" if "categorical" in name or "kl_" in name else "sigmoid"
    activation = "exponential" if name == "poisson" else activation
    if name.endswith("crossentropy"):
        kind = name.title().replace("_", "")
        other = f"compile with loss=keras.losses.{kind}(from_logits=True)"
    else:
        other = (
            "compile with a loss that takes logits, such as a cross-entropy with from_logits=True"
        )
    return _checks.refusal(
        "loss",
        "one that takes logits, which a builder's model puts out by default",
        loss if isinstance(loss, str) else name,
        f"Either {other}, or build the model with output_activation={activation!r}.",
    )
