"""Edits to the hidden layers, from the smallest to the largest."""

from collections.abc import Iterator
from typing import Any

import keras
from keras import layers

from keras_vanish import _cloning, _optimizers, _structure
from keras_vanish._backend import keras_internals
from keras_vanish.diagnosis.examination import Examination
from keras_vanish.diagnosis.tracer import activation_of
from keras_vanish.initializers import for_activation, mirrored
from keras_vanish.initializers.from_data import LINEAR_LAYERS
from keras_vanish.layers import DeepStack
from keras_vanish.repairing import step_size
from keras_vanish.repairing.edit import Edit, is_frozen, unique_name
from keras_vanish.repairing.result import Change
from keras_vanish.repairing.units import Unit, find_units, swappable_hidden

_SATURATING = ("hard_sigmoid", "sigmoid", "softmax", "softplus", "softsign", "tanh")
_FLOW = {
    "dead_units": "its units were dead",
    "exploding": "its gradients exploded",
    "saturated": "its activations were saturated",
    "symmetric": "its units were all alike",
    "vanishing": "its gradients vanished",
}
_DEEP = 12
# Their kernels end in an axis of inputs and one of units.
_MIRRORABLE = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)


def reason(exam: Examination) -> str:
    """Say what is wrong with the flow of gradients, if anything."""
    return next((_FLOW[f.kind] for f in exam.report.findings if f.kind in _FLOW), "")


def ladder(exam: Examination, is_slow: bool) -> Iterator[Edit]:
    """Yield ever larger edits for a model whose gradients do not flow, or that `is_slow`."""
    findings = [finding for finding in exam.report.findings if finding.kind in _FLOW]
    why, units = reason(exam), find_units(exam)
    hidden = swappable_hidden(exam, units)
    activations = {id(unit.linear.part.layer): unit.activation for unit in units}
    if not findings:
        if is_slow and (edit := _rectify(exam, hidden, activations, "it still learned slowly")):
            yield edit
        return
    # Sigmoids lose most of the gradient whatever the weights, and a norm layer undoes their scale.
    squashing = sum(
        unit.activation in ("hard_sigmoid", "sigmoid") and not unit.norms for unit in hidden
    )
    norm_chain = findings[0].kind == "exploding" and sum(bool(u.norms) for u in hidden) >= _DEEP
    if squashing < 4 and not norm_chain:
        parts = [part for part in exam.probe.parts if part.weights and not is_frozen(part)]
        blamed = _blamed(exam, findings[0].layers, parts)
        if (
            findings[0].kind in ("dead_units", "saturated", "symmetric")
            and 0 < len(blamed) < len(parts) / 2
        ):
            yield reinitialise(blamed, activations, why)
        yield reinitialise(parts, activations, why)
    if (
        not norm_chain
        and len(hidden) < _DEEP
        and (edit := _rectify(exam, hidden, activations, why))
    ):
        yield edit
    if len(hidden) >= 2:
        yield _tailor(exam, hidden, activations, why, skips=False)
        yield _tailor(exam, hidden, activations, why, skips=True)


def _blamed(exam: Examination, names: list[str], parts: list) -> list:
    """Return the named layers, or for an activation the layer that feeds it."""
    rows = {signal.row for signal in exam.evidence.signals if signal.name in names}
    owners = {*names, *(exam.evidence.layers[row] for row in rows if row >= 0)}
    return [part for part in parts if part.name in owners]


def reinitialise(parts: list[_structure.Part], activations: dict[int, str], reason: str) -> Edit:
    """Draw new weights: kernels to suit their activation, all else as a new layer would."""
    edit, discarded = Edit(), []
    for part in parts:
        layer, before = part.layer, len(edit.initializers)
        name = activations.get(id(layer)) or activation_of(layer) or "linear"
        if isinstance(layer, DeepStack):
            edit.initializers.update(zip(map(id, layer.weights), layer.initializers()))
        for variable in [] if isinstance(layer, DeepStack) else part.weights:
            initializer = _initializer(
                part, variable, name if isinstance(layer, LINEAR_LAYERS) else "linear"
            )
            if initializer is not None and (variable.trainable or "moving" in variable.name):
                edit.initializers[id(variable)] = initializer
        discarded += [part.name] * (len(edit.initializers) > before)
    if discarded:
        edit.changes.append(
            Change("Drew new weights that suit each layer's activation", reason, discarded)
        )
    return edit


def _initializer(part: _structure.Part, variable: keras.Variable, activation: str) -> Any:
    name = variable.name
    if name in ("beta", "bias", "moving_mean"):
        return keras.initializers.Zeros()
    if name in ("gamma", "moving_variance"):
        return keras.initializers.Ones()
    if name == "embeddings":
        return keras.initializers.RandomUniform()
    if name == "recurrent_kernel":
        return keras.initializers.Orthogonal()
    if any(variable is kernel for kernel in _structure.kernels(part)):
        is_known = activation == "prelu" or hasattr(keras.activations, activation)
        return for_activation(activation if is_known else "linear")
    return None


def _renew_rest(exam: Examination, edit: Edit, activations: dict[int, str], change: Change) -> Edit:
    """The layers that an edit keeps get new weights too: they were fitted to other inputs."""
    parts = [part for part in exam.probe.parts if part.weights and not is_frozen(part)]
    rest = reinitialise([p for p in parts if id(p.layer) not in edit.chains], activations, "")
    renewed = {name for done in rest.changes for name in done.discarded}
    names = [p.name for p in parts if p.name in renewed or id(p.layer) in edit.chains]
    edit.initializers = rest.initializers
    edit.changes = [Change(change.description, change.reason, names)]
    return edit


def _rectify(
    exam: Examination, hidden: list[Unit], activations: dict[int, str], reason: str
) -> Edit | None:
    edit, old = Edit(), set()
    for unit in hidden:
        if unit.activator and unit.activation in _SATURATING:
            old.add(unit.activation)
            linear, activator = unit.linear.part.layer, unit.activator.part.layer
            changes = {"activation": "relu"} if activator is linear else {}
            edit.chains[id(activator)] = [layers.Activation("relu", name=activator.name)]
            edit.chains[id(linear)] = [_fresh(linear, for_activation("relu"), **changes)]
    if not old:
        return None
    description = f"Replaced {' and '.join(sorted(old))} with ReLU and He initialisation"
    return _renew_rest(exam, edit, activations, Change(description, reason))


def _tailor(
    exam: Examination, hidden: list[Unit], activations: dict[int, str], reason: str, skips: bool
) -> Edit:
    """Start a deep chain as the builders start a stack: with ReLU, and close to the identity."""
    edit, wrapped = Edit(), 0
    turning = {1 + index for index in mirrored.turning_layers(len(hidden) - 1, len(hidden))}
    for position, unit in enumerate(hidden):
        linear, activator = unit.linear.part.layer, (unit.activator or unit.linear).part.layer
        shape = keras_internals.built_shape(linear)
        role = "first" if not position else "turn" if position in turning else "pass"
        keeps_shape = shape and tuple(linear.compute_output_shape(shape)) == tuple(shape)
        has_skip = skips and position and keeps_shape
        for visit in unit.norms:
            if isinstance(visit.part.layer, layers.BatchNormalization):
                edit.chains[id(visit.part.layer)] = []
        relu = layers.Activation("relu", name=activator.name)
        edit.chains[id(activator)] = [relu]
        changes = {"activation": "relu" if activator is linear else None}
        if has_skip:
            inputs, wrapped = keras.Input(shape[1:]), wrapped + 1
            small = keras.initializers.Orthogonal(1 / len(hidden))
            outputs = inputs + _fresh(linear, small, activation=None)(inputs)
            skip = keras.Model(inputs, outputs, name=unique_name(exam, f"{linear.name}_skip"))
            after = layers.Activation("relu", name=unique_name(exam, f"{linear.name}_relu"))
            edit.chains[id(linear)] = [skip, after] if activator is linear else [skip]
        elif isinstance(linear, _MIRRORABLE) and getattr(linear, "groups", 1) == 1:
            bias = {"bias_initializer": mirrored.Mirrored(role)} if role == "first" else {}
            edit.chains[id(linear)] = [_fresh(linear, mirrored.Mirrored(role), **changes, **bias)]
        else:
            edit.chains[id(linear)] = [_fresh(linear, for_activation("relu"), **changes)]
    description = (
        f"Put a skip connection around {wrapped} layers, with ReLU and small orthogonal kernels"
        if skips
        else f"Gave {len(hidden)} layers ReLU, and kernels that start the chain as a linear map"
    )
    if any(isinstance(v.part.layer, layers.BatchNormalization) for u in hidden for v in u.norms):
        description += ", and removed their BatchNormalization"
    _renew_rest(exam, edit, activations, Change(description, reason))
    optimizer, factor = exam.model.optimizer, step_size.depth_factor(len(hidden))
    rate = _optimizers.usual_rate(optimizer) * factor
    if factor < 0.7 and rate < _optimizers.rates(optimizer)[1]:
        edit.compiling["optimizer"] = step_size.recompiled(exam.model, rate)
        why = f"the updates of {len(hidden)} layers add up"
        edit.changes.append(Change(f"Set the learning rate to {rate:.2g}", why))
    return edit


def _fresh(linear: keras.Layer, initializer: keras.Initializer, **changes: Any) -> keras.Layer:
    keys = [key for key in _cloning.settings(linear) if key.endswith("_initializer")]
    # Of a separable convolution's two kernels, the last one sets the scale.
    last = [key for key in keys if key != "bias_initializer"][-1]
    defaults = {
        **dict.fromkeys(keys, "lecun_normal"),
        "bias_initializer": "zeros",
        last: initializer,
    }
    return _cloning.copy_layer(linear, **{**defaults, **changes})
