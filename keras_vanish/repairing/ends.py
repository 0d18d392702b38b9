"""Edits at the two ends of a model: input scale, missing values, output layer, target scale."""

from typing import Any

import keras
import numpy as np
from keras import layers, tree

from keras_vanish import _cloning
from keras_vanish._backend import keras_internals
from keras_vanish._metrics import output_names, per_output
from keras_vanish.diagnosis import readings, scale_rules
from keras_vanish.diagnosis.examination import Examination
from keras_vanish.diagnosis.heads import Head, HeadFix
from keras_vanish.diagnosis.tracer import Visit
from keras_vanish.repairing.edit import Edit, can_wrap, is_frozen, swappable, unique_name
from keras_vanish.repairing.result import Change


def mend(exam: Examination) -> Edit:
    """Return one edit for all the findings that lie at the ends."""
    edit, kinds = Edit(), {finding.kind for finding in exam.report.findings}
    losses = {}
    for head in exam.heads:
        fix = exam.head_fixes.get(head.index)
        if fix and _mend_head(edit, exam, head, fix) and fix.loss:
            losses[head.index] = fix.loss
    if losses:
        _recompile(edit, exam, "loss", losses)
    if can_wrap(exam.model):
        has_gaps = "non_finite" in kinds and "x" in exam.probe.sample.non_finite
        if "input_scale" in kinds or has_gaps:
            _scale_inputs(edit, exam, has_gaps)
        # The output's size means something only once the output layer is right.
        if "target_scale" in kinds and not exam.head_fixes:
            _scale_targets(edit, exam)
    return edit


def standardise(exam: Examination) -> Edit:
    """Return an edit for inputs that are off unit scale by too little to be a finding."""
    edit = Edit()
    if can_wrap(exam.model):
        _scale_inputs(edit, exam, has_gaps=False, large=3, small=0.2)
    return edit


def _mend_head(edit: Edit, exam: Examination, head: Head, fix: HeadFix) -> bool:
    """Add the fix to the edit, and say whether the model allows it."""
    visit = exam.look.output_makers[head.index]
    last = visit.maker() if visit else None
    activation, discarded = fix.activation, []
    if fix.units:
        dense = _resizable_dense(exam, last)
        if dense is None:
            return False
        changes = {}
        if dense is last and activation:
            changes, activation = {"activation": activation}, None
        old, discarded = dense.part.layer, [dense.part.name]
        edit.chains[id(old)] = [_cloning.copy_layer(old, units=fix.units, **changes)]
    if activation and not _set_activation(edit, exam, head, last, activation):
        return False
    done = [
        fix.units and f"{fix.units} units",
        fix.activation and f"a {fix.activation} activation",
        fix.loss and f"the loss {type(fix.loss).__name__}",
    ]
    mismatches = (f for f in exam.report.findings if f.kind == "output_mismatch")
    why = next(f.evidence for f in mismatches if head.name in f.layers)
    description = f"Gave {head.name} {' and '.join(str(item) for item in done if item)}"
    edit.changes.append(Change(description, why[0].lower() + why[1:-1], discarded))
    return True


def _resizable_dense(exam: Examination, visit: Visit | None) -> Visit | None:
    """Return the last layer with weights before an output, if it is a Dense that can be swapped."""
    while visit and not visit.part.weights:
        visit = visit.source
    if visit is None or is_frozen(visit.part) or id(visit.part.layer) not in swappable(exam.model):
        return None
    return visit if isinstance(visit.part.layer, layers.Dense) else None


def _set_activation(
    edit: Edit, exam: Examination, head: Head, last: Visit | None, activation: str
) -> bool:
    """Swap an output's activation, or failing that add one after it."""
    if last and id(layer := last.part.layer) in swappable(exam.model):
        if head.activation and not layer.weights:
            new = layers.Activation(activation, name=layer.name, dtype="float32")
            edit.chains[id(layer)] = [new]
            return True
        if "activation" in _cloning.settings(layer):
            edit.configs.setdefault(id(layer), {})["activation"] = activation
            return True
    must_undo = activation == "linear" or head.activation in ("sigmoid", "softmax")
    if must_undo or not can_wrap(exam.model):
        return False
    name = _take_output_name(edit, exam, head, "probabilities")
    edit.last[head.index] = [layers.Activation(activation, name=name, dtype="float32")]
    return True


def _take_output_name(edit: Edit, exam: Examination, head: Head, default: str) -> str:
    """Targets and losses may be keyed by an output's name, so a new last layer takes it over."""
    names = output_names(exam.model)
    for layer in exam.model.layers if names and _cloning.is_rebuildable(exam.model) else []:
        if layer.name == names[head.index] and not isinstance(layer, keras.Model):
            edit.configs.setdefault(id(layer), {})["name"] = unique_name(exam, f"{layer.name}_raw")
            return layer.name
    return unique_name(exam, f"{default}_{head.index}")


def _recompile(edit: Edit, exam: Examination, argument: str, new: dict[int, Any]) -> None:
    """Replace some outputs' losses, or multiply their loss weights."""
    outputs, names = exam.look.outputs, output_names(exam.model)
    arguments = keras_internals.compile_arguments(exam.model)
    losses = per_output(arguments["loss"], outputs, names) or []
    weights = [
        1.0 if w is None else float(w)
        for w in per_output(arguments["loss_weights"], outputs, names) or []
    ]
    for index, value in new.items():
        if argument == "loss":
            losses[index] = value
        else:
            weights[index] *= value
    edit.compiling["loss"] = tree.pack_sequence_as(outputs, losses)
    if argument != "loss" or arguments["loss_weights"] is not None:
        edit.compiling["loss_weights"] = tree.pack_sequence_as(outputs, weights)


def _scale_inputs(
    edit: Edit, exam: Examination, has_gaps: bool, large: float = 8, small: float = 0.05
) -> None:
    scales, arrivals = exam.input_scales
    unscaled = scale_rules.unscaled_inputs(scales, arrivals, large, small)
    # Masking looks for zeros, which centring would hide.
    centre = not any(isinstance(part.layer, layers.Masking) for part in exam.probe.parts)
    tensors = getattr(exam.model, "inputs", None) if _cloning.is_rebuildable(exam.model) else None
    for index, (name, array) in enumerate(readings.flat_inputs(exam.probe)):
        gaps = (
            has_gaps
            and array is not None
            and array.dtype.kind == "f"
            and not np.isfinite(array).all()
        )
        if not (index in unscaled or gaps):
            continue
        shape = tuple(tensors[index].shape[1:]) if tensors else array.shape[1:]
        mean, deviation = _moments(array, (shape[-1] or 1) if shape else 1)
        chain = [
            layers.Normalization(
                axis=-1 if len(mean) > 1 else None,
                mean=_plain(mean * centre),
                variance=_plain(deviation**2),
                name=unique_name(exam, f"standardise_{index}"),
                dtype="float32",
            )
        ]
        if gaps:
            values = keras.Input(shape, dtype="float32")
            filled = keras.ops.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0)
            chain.append(keras.Model(values, filled, name=unique_name(exam, f"fill_gaps_{index}")))
            change = Change(
                f"Standardised {name} and filled its gaps with the mean",
                "it holds NaN or infinite values",
            )
        else:
            scale = scales[index]
            reason = f"its size was {scale.peak:.3g} and its deviation {scale.spread:.3g}"
            change = Change(f"Standardised {name} with a Normalization layer", reason)
        edit.first[index] = chain
        edit.changes.append(change)


def _moments(array: np.ndarray, features: int) -> tuple[np.ndarray, np.ndarray]:
    values = np.ma.masked_invalid(array.astype("float64").reshape(-1, features))
    # A rarely lit pixel has a tiny deviation, and dividing by that would make it huge when lit.
    deviation = np.maximum(values.std(0), values.ptp(0) / 15).filled(0)
    return values.mean(0).filled(0), np.where(deviation > 0, deviation, deviation.max() or 1)


def _plain(values: np.ndarray) -> Any:
    return values.tolist() if len(values) > 1 else float(values[0])


def _scale_targets(edit: Edit, exam: Examination) -> None:
    flagged = {name for f in exam.report.findings if f.kind == "target_scale" for name in f.layers}
    weights = {}
    for head in (head for head in exam.heads if head.name in flagged):
        y = head.targets.astype("float64").reshape(-1, head.units)
        # A bounded output, such as a ReLU, needs targets on its own side of zero.
        offset = y.mean(0) * (head.activation in ("linear", None))
        scale = np.sqrt(((y - offset) ** 2).mean(0))
        scale = np.where(scale > 0, scale, 1)
        name = _take_output_name(edit, exam, head, "target_units")
        edit.last[head.index] = [
            layers.Rescaling(_plain(scale), _plain(offset), name=name, dtype="float32")
        ]
        y = y.astype("float32")
        typical = keras.losses.get(head.loss)(y, (np.zeros_like(y) + offset).astype("float32"))
        weights[head.index] = 1 / (float(np.mean(keras.ops.convert_to_numpy(typical))) or 1)
        edit.changes.append(
            Change(
                f"Added a Rescaling layer after {head.name}, so that predictions stay in the "
                f"targets' units, and weighted its loss by {weights[head.index]:.3g}",
                f"the targets have mean {y.mean():.3g} and deviation {y.std():.3g}",
            )
        )
    _recompile(edit, exam, "loss_weights", weights)
