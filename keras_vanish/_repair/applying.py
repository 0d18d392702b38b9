"""Carry an edit out on a copy of a model."""

import random
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_vanish import _backend, _data, _metrics
from keras_vanish._backend import keras_internals
from keras_vanish._backend.keras_internals import has_own
from keras_vanish._data import Sample, to_tensors
from keras_vanish._graph import cloning, structure
from keras_vanish._measure import survey
from keras_vanish._repair import compiling
from keras_vanish._repair.edits import (
    AddSkips,
    Chrono,
    Edit,
    FitToData,
    Insert,
    Redraw,
    RefreshStatistics,
    SetArguments,
    Step,
)
from keras_vanish.initializers import from_data, over_time
from keras_vanish.layers import _logits

_STATISTICS_BATCHES = 8


def can_wrap(model: keras.Model) -> bool:
    """Say whether layers can go around a model without losing training code of its own."""
    names = ("compute_loss", "compute_metrics", "test_step", "train_step")
    return not any(has_own(model, name) for name in names)


def apply(edit: Edit | None, model: keras.Model, sample: Sample) -> tuple[keras.Model, list[str]]:
    """Return a new compiled model, and the layers whose weights it does not keep."""
    parts = structure.parts(model)
    x = sample.take(slice(survey.look_rows(model, sample)))[0]
    with _backend.scope_of(model):
        result, copier = _edited(edit, model, parts, x)
        reshaped = copier.carry_weights()
        is_head = edit is not None and edit.kind == "output_mismatch"
        lost = {id(old) for old, new in reshaped if not (is_head and _grow(old, new))}
        if isinstance(edit, Redraw | SetArguments):
            lost |= _redraw(_starts(edit), parts, copier)
        if isinstance(edit, Insert) and not cloning.is_rebuildable(model):
            result = _wrapped(result, edit, x)
        cloning.compile_like(result, model, **compiling.changes(edit, model))
    for part in structure.parts(result) if isinstance(edit, Chrono) else ():
        if isinstance(edit, Chrono) and part.name in edit.steps:
            over_time.chrono(part.layer, edit.steps[part.name])
            lost |= {id(old.layer) for old in parts if old.name == part.name}
    if isinstance(edit, RefreshStatistics):
        _refresh(result, edit.layers, sample)
    if isinstance(edit, FitToData):
        from_data.rescale(result, sample, random.getrandbits(30), center=True)
        lost |= {
            id(p.layer)
            for p in parts
            if isinstance(p.layer, from_data.LINEAR_LAYERS) and not p.is_frozen
        }
    return result, [part.name for part in parts if id(part.layer) in lost and part.weights]


def _edited(
    edit: Edit | None, model: keras.Model, parts: list[structure.Part], x: Any
) -> tuple[keras.Model, cloning.Copier]:
    names, copier = {id(part.layer): part.name for part in parts}, cloning.Copier(model)
    settings = edit.settings if isinstance(edit, SetArguments) else {}
    if isinstance(edit, Chrono):
        settings = {name: {"cls": layers.GRU} for name in edit.gates}
    ends, renamed = _ends(edit, model)

    def chain(layer: keras.Layer) -> list:
        name = names.get(id(layer), "")
        if (changes := settings.get(name, {})) is None:
            return []
        changes = {**changes, **({"name": renamed[layer.name]} if layer.name in renamed else {})}
        copy = copier(layer, **_for_config(layer, changes))
        if isinstance(edit, AddSkips) and name in edit.layers:
            return [lambda tensor: tensor + copy(tensor)]
        if isinstance(edit, Insert) and (edit.after, edit.where) == ("layer", name):
            return [copy, _made(edit.step, _free_name(model, edit.step))]
        return [copy]

    result = (
        cloning.rebuild(model, chain, *ends) if cloning.is_rebuildable(model) else copier(model)
    )
    if has_own(result, "call") and not all(x.built for x in keras_internals.all_layers(result)):
        result(to_tensors(x))
    return result, copier


def _for_config(layer: keras.Layer, changes: dict[str, Any]) -> dict[str, Any]:
    """A wrapper such as TimeDistributed keeps the arguments in the config of its inner layer."""
    if not changes or not isinstance(layer, layers.Bidirectional | layers.TimeDistributed):
        return changes
    config, own = cloning.config_of(layer), {k: v for k, v in changes.items() if k == "name"}
    inner = {key: value for key, value in changes.items() if key != "name"}
    return own | {
        key: {**config[key], "config": {**config[key]["config"], **inner}}
        for key in ("backward_layer", "layer")
        if key in config
    }


def _ends(edit: Edit | None, model: keras.Model) -> tuple[tuple[dict, dict], dict[str, str]]:
    """Return the steps after the inputs and the outputs, and the layers that give up a name."""
    if not isinstance(edit, Insert) or edit.after == "layer":
        return ({}, {}), {}
    name, renamed = _free_name(model, edit.step), {}
    if edit.after == "input":
        return ({edit.where: [_made(edit.step, name)]}, {}), {}
    # Targets and losses may be keyed by an output's name, so the new last layer takes it over.
    outputs = _metrics.output_names(model)
    if outputs and not isinstance(model.get_layer(outputs[int(edit.where)]), keras.Model):
        name = outputs[int(edit.where)]
        renamed = {name: _free(model, f"{name}_raw")}
    return ({}, {edit.where: [_made(edit.step, name)]}), renamed


def _free(model: keras.Model, name: str) -> str:
    taken = {layer.name for layer in keras_internals.all_layers(model)}
    return next(
        free for n in range(len(taken) + 1) if (free := f"{name}_{n}" if n else name) not in taken
    )


def _free_name(model: keras.Model, step: Step) -> str:
    return _free(model, step.name.lower())


def _made(step: Step, name: str) -> Callable:
    if step.name == "fill_gaps":
        return lambda tensor: ops.where(ops.isfinite(tensor), tensor, step.arguments["values"])
    if step.name.islower():
        return lambda tensor: getattr(ops, step.name)(tensor, *step.arguments.values())
    return getattr(layers, step.name)(**step.arguments, name=name, dtype=keras.config.floatx())


def _wrapped(model: keras.Model, edit: Insert, x: Any) -> keras.Model:
    inputs = _data.map_leaves(lambda a: keras.Input(a.shape[1:], dtype=a.dtype.name), x)
    plain = keras.Model(inputs, model(inputs), name=f"{model.name}_repaired")
    return cloning.rebuild(plain, lambda layer: [layer], *_ends(edit, plain)[0])


def _grow(old: keras.Layer, new: keras.Layer) -> bool:
    """Let an output layer that gains classes keep the units that it has, if that is possible."""
    if len(old.weights) != 2 or not 1 < old.weights[1].shape[0] < new.weights[1].shape[0]:
        return False
    (kernel, bias), (wider, longer) = old.get_weights(), new.get_weights()
    if not bias.any():
        return False  # It was never trained.
    # A new unit starts as the mean of the others, and so is never the highest.
    wider[:], longer[:] = kernel.mean(-1, keepdims=True), bias.mean()
    wider[..., : len(bias)], longer[: len(bias)] = kernel, bias
    new.set_weights([wider, longer])
    return True


def _starts(edit: Redraw | SetArguments) -> dict[str, dict[str, Any]]:
    """Return the layers that lose their weights, each with the initializers that it is given."""
    if isinstance(edit, Redraw):
        return {name: {} for name in edit.layers}
    found = {
        name: {key: value for key, value in (new or {}).items() if key.endswith("_initializer")}
        for name, new in edit.settings.items()
    }
    return {name: start for name, start in found.items() if start or edit.settings[name] is None}


def _redraw(
    starts: dict[str, dict], parts: list[structure.Part], copier: cloning.Copier
) -> set[int]:
    """This reaches into subclassed layers too. Return the `id` of each layer that lost weights."""
    copies = {id(a): b for old, new in copier.pairs for a, b in zip(old.weights, new.weights)}
    named = [part for part in parts if part.name in starts]
    for part in named:
        draws = part.family.draw(part.layer, starts[part.name])
        for weight in part.weights:
            is_free = weight.trainable or part.family.name in ("norm", "stack")
            if is_free and id(weight) in draws and id(weight) in copies:
                copies[id(weight)].assign(draws[id(weight)](tuple(weight.shape), weight.dtype))
    return {id(part.layer) for part in named}


def _refresh(model: keras.Model, names: tuple[str, ...], sample: Sample) -> None:
    """Only the norms run in training mode, because dropout would inflate their variances."""
    norms = [part.layer for part in structure.parts(model) if part.name in names]
    size = max(survey.look_rows(model, sample), min(sample.batch_size, sample.rows))
    order = np.random.default_rng(0).permutation(sample.rows)

    def in_training(call: Callable, inputs: Any, **options: Any) -> Any:
        return call(inputs, **{**options, "training": True})

    for done in range(min(_STATISTICS_BATCHES, sample.rows // size)):
        with ExitStack() as stack, _logits.unchecked():
            for norm in norms:
                stack.enter_context(_backend.intercepted(norm, "call", in_training))
                stack.enter_context(_backend.replaced(norm, "momentum", done / (done + 1)))
            model(to_tensors(sample.take(order[done * size :][:size])[0]))
