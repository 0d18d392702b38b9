"""Turn what the probe saw into the plain figures that the rules judge."""

from dataclasses import replace
from typing import Any

import numpy as np
from keras import layers, tree

from keras_vanish import _structure
from keras_vanish._data import to_numpy
from keras_vanish.diagnosis import tracer
from keras_vanish.diagnosis.evidence import Signal
from keras_vanish.diagnosis.heads import Head
from keras_vanish.diagnosis.probe import Look, Probe
from keras_vanish.diagnosis.scale_rules import Scale
from keras_vanish.diagnosis.standing import output_heads
from keras_vanish.layers import DeepStack

NORMS = (layers.BatchNormalization, layers.GroupNormalization, layers.LayerNormalization)


def heads(probe: Probe, look: Look) -> list[Head]:
    """Pair each output that has a loss with that loss and its targets."""
    result = []
    for head in output_heads(probe.model, probe.loss, look.outputs, probe.sample.data):
        index, is_paired = head.index, head.loss is not None and head.targets is not None
        if not (is_paired and np.ndim(head.predictions)) or "y" in probe.sample.non_finite:
            continue
        head = replace(head, name=f"output {index}")
        if visit := look.output_makers[index]:
            part = visit.maker().part
            head = replace(
                head,
                name=part.name,
                activation=tracer.activation_of(part.layer),
                is_rescaled=_rescales(visit.maker()),
                convolution=type(part.layer).__name__ if hasattr(part.layer, "filters") else None,
            )
        result.append(head)
    return result


def _rescales(visit: tracer.Visit) -> bool:
    return isinstance(visit.part.layer, layers.Rescaling | layers.Normalization)


def signals(probe: Probe, look: Look) -> list[Signal]:
    """Summarise every layer's output, in the order of the forward pass."""
    rows = {name: row for row, name in enumerate(probe.table.names)}
    last = {visit.maker().part.name for visit in look.output_makers if visit}
    result, row = [], -1
    for name, visit in look.visits.items():
        tensors, layer = look.tensors[name], visit.part.layer
        if isinstance(layer, DeepStack):
            for inner, values in zip(visit.part.row_names, tensors["inside"]):
                row = rows.get(inner, row)
                result.append(tracer.signal(inner, row, values[:, None], None, False))
        elif "output" in tensors and not (name in last and _rescales(visit)):
            row = rows.get(name, row)
            activation = tracer.activation_of(layer)
            result.append(tracer.signal(name, row, tensors["output"], activation, name in last))
    return result


def input_scales(probe: Probe, look: Look) -> tuple[dict[int, Scale], dict[str, Scale]]:
    """Return the scale of each numeric input, and of what arrives at each layer with a kernel."""
    normalised = {
        visit.source.maker().part.name
        for visit in look.visits.values()
        if isinstance(visit.part.layer, NORMS) and visit.source
    }
    arrivals = {}
    for name, visit in look.visits.items():
        values = look.tensors[name].get("input")
        trains = any(kernel.trainable for kernel in _structure.kernels(visit.part))
        if values is not None and trains and not _is_hidden(visit):
            deviations = values.std(axis=(0, 1))
            # A norm layer behind a linear one undoes any scale that all features share.
            is_linear = tracer.activation_of(visit.part.layer) == "linear"
            is_even = deviations.max() < 10 * np.median(deviations) and deviations.max() > 0.05
            if not (name in normalised and is_linear and is_even):
                arrivals[name] = Scale.of(values)
    indices = [
        Scale.of(look.tensors[name]["input"])
        for name, visit in look.visits.items()
        if isinstance(visit.part.layer, layers.Embedding) and "input" in look.tensors[name]
    ]
    scales = {
        index: Scale.of(array[: look.rows])
        for index, (_, array) in enumerate(flat_inputs(probe))
        if array is not None and array.dtype.kind in "iuf"
    }
    return {i: scale for i, scale in scales.items() if scale not in indices}, arrivals


def flat_inputs(probe: Probe) -> list[tuple[str, Any]]:
    """Return the sample's input arrays in the order of the model's inputs, each with its name."""
    x, inputs = probe.sample.data[0], getattr(probe.model, "inputs", None) or []
    if isinstance(x, dict) and inputs and all(tensor.name in x for tensor in inputs):
        return [(f"input {tensor.name!r}", x[tensor.name]) for tensor in inputs]
    return [
        (f"input {path[-1]!r}" if path else "the input", array)
        for path, array in tree.flatten_with_path(x)
    ]


def _is_hidden(visit: tracer.Visit) -> bool:
    """Say whether all that reaches this layer is known to have passed a layer with weights."""
    while visit.source and not isinstance(visit.part.layer, layers.Concatenate):
        visit = visit.source
        if visit.part.weights:
            return True
    return False


def symmetric_rows(probe: Probe, trained: list, learns: bool) -> list[int]:
    """Return the layers whose units start alike and stay alike."""
    at_start, at_end, count = [], [], 0
    for (part, variable), start, end in zip(probe.table.members, probe.weights, trained):
        is_kernel = any(variable is kernel for kernel in _structure.kernels(part))
        if is_kernel and variable.shape[-1] > 1 and not isinstance(part.layer, DeepStack):
            count += 1
            if _units_alike(start):
                at_start.append(int(probe.table.rows[id(variable)][0]))
                at_end += at_start[-1:] * _units_alike(end)
    # Dropout tells the units apart, but too slowly if most of the network starts that way.
    return sorted(
        set(at_start if len(at_start) > 0.6 * count and count > 1 and not learns else at_end)
    )


def _units_alike(kernel: Any) -> bool:
    values = to_numpy(kernel)
    return bool(np.ptp(values, axis=-1).max() <= 1e-4 * np.abs(values).max())


def has_kernel(table: _structure.LayerTable) -> np.ndarray:
    result = np.zeros(len(table.names), bool)
    for part, variable in table.members:
        result[table.rows[id(variable)]] = bool(_structure.kernels(part))
    return result
