"""Write a compiled model as a program."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import keras

from keras_vanish import _optimizers
from keras_vanish._backend import keras_internals
from keras_vanish._diagnose.study import Study
from keras_vanish._graph import cloning, families, structure
from keras_vanish._graph.source import Writer, snake_case
from keras_vanish._repair import layout, statements
from keras_vanish._repair.edits import AddSkips, Chrono, Edit, FitToData, Insert, SetArguments
from keras_vanish._repair.listing import compile_arguments, settings
from keras_vanish._repair.loops import Line
from keras_vanish._repair.result import Change
from keras_vanish._repair.statements import indented
from keras_vanish._rules import advice
from keras_vanish.adapters import AdaptedLoss
from keras_vanish.layers import Normalization


def _needs_adapting(layer: keras.Layer) -> bool:
    if isinstance(layer, Normalization):
        return layer.is_fixed
    given = ("bin_boundaries", "mean", "vocabulary")
    return hasattr(layer, "adapt") and all(cloning.config_of(layer).get(k) is None for k in given)


class _Program:
    """Collects the functions that a model's code needs."""

    def __init__(
        self, original: keras.Model, edits: Sequence[Edit], changes: Sequence[Change]
    ) -> None:
        self._reasons = {line: change.reason for change in changes for line in change.after}
        self._steps = [edit.step for edit in edits if isinstance(edit, Insert) and edit.step.setup]
        is_new = [
            e
            for e in edits
            if isinstance(e, AddSkips) or (isinstance(e, Insert) and e.step.name.islower())
        ]
        had_operations = keras_internals.is_functional(original) and any(
            not isinstance(node[0], keras.Layer) for node in keras_internals.nodes(original)
        )
        self._note = f"Changed: {is_new[0].reason}" if is_new and not had_operations else ""
        self.functions: list[list[Line]] = []
        self.setup: list[Line] = []
        self._variables: dict[int, str] = {}
        self._taken: Counter[str] = Counter()
        self.named: set[str] = set()
        self._writer = Writer(self._known)

    def _fresh(self, stem: str) -> str:
        self._taken[stem] += 1
        return stem if self._taken[stem] == 1 else f"{stem}_{self._taken[stem]}"

    def _known(self, value: Any) -> str | None:
        if isinstance(value, AdaptedLoss):
            return self._loss(value)
        return self._variables.get(id(value))

    def comment(self, code: str) -> str:
        return f"Changed: {self._reasons[code]}" if code in self._reasons else ""

    def layer(self, layer: keras.Layer) -> Line:
        if id(layer) in self._variables:
            return Line(self._variables[id(layer)])
        if cloning.is_rebuildable(layer):
            name, outer = self._fresh("build_block"), self.setup
            self.setup = []
            body = self.model(layer, layer.name in self.named)
            frozen = [] if layer.trainable else [Line("model.trainable = False")]
            self.functions.append(
                [
                    Line(f"def {name}():"),
                    *indented([*self.setup, *body, *frozen, Line("return model")]),
                ]
            )
            self.setup = outer
            return Line(f"{name}()")
        spelled: dict[str, str] = {}
        for step in self._steps:
            if type(layer).__name__ == step.name and all(
                layer.get_config().get(k) == step.arguments[k] for k in step.spelled
            ):
                self.setup += map(Line, step.setup)
                spelled = dict(step.spelled)
        code = self._writer.call(layer, **spelled, **settings(layer, layer.name in self.named))
        return Line(code, self.comment(Writer().call(layer, **settings(layer, True))))

    def model(self, model: keras.Model, is_named: bool, is_top: bool = False) -> list[Line]:
        if not cloning.is_rebuildable(model):
            return [Line(f"model = {self._writer.call(model)}")]
        is_chain = isinstance(model, keras.Sequential)
        calls = Counter(
            id(x)
            for x in (model.layers if is_chain else [n[0] for n in keras_internals.nodes(model)])
        )
        # A layer that is used twice, is held by another, or must first be adapted needs a name.
        held = {
            id(inner)
            for x in model.layers
            if not cloning.is_rebuildable(x)
            for inner in keras_internals.sublayers(x)
        }
        for layer in model.layers:
            if calls[id(layer)] > 1 or id(layer) in held or _needs_adapting(layer):
                self._hoist(layer, is_top and len(getattr(model, "inputs", None) or ()) == 1)
        name = settings(model, is_named).get("name")
        options = f", name={name}" if name else ""
        if is_chain:
            return statements.sequential(model, self.layer, options)
        return statements.functional(model, self.layer, options, self._note)

    def _hoist(self, layer: keras.Layer, reads_x: bool) -> None:
        line, name = self.layer(layer), self._fresh(f"{snake_case(type(layer).__name__)}_layer")
        self.setup.append(line._replace(code=f"{name} = {line.code}"))
        self._variables[id(layer)] = name
        if _needs_adapting(layer):
            advice = Line("", f"Adapt {name} to its input here.")
            self.setup.append(Line(f"{name}.adapt(x)") if reads_x else advice)

    def _loss(self, loss: AdaptedLoss) -> str:
        """Write it as a plain function, which needs nothing but Keras."""
        name, write, body = self._fresh("adapted_loss"), self._writer.literal, []
        if loss.relabel != (1, 0):
            factor, offset = loss.relabel
            mapped = f'{factor!r} * keras.ops.cast(y_true, "float32")'
            mapped += f" + {offset!r}" if offset else ""
            body.append(f"y_true = keras.ops.round({mapped}, 4)")
        if loss.reshape:
            body.append("y_true = keras.ops.reshape(y_true, keras.ops.shape(y_pred))")
        if loss.guard:
            body.append("exact = keras.ops.equal(y_pred, y_true)")
            body.append("y_pred = keras.ops.where(exact, keras.ops.stop_gradient(y_pred), y_pred)")
        if loss.clip:
            body.append("y_pred = keras.ops.clip(y_pred, 1e-7, 1 - 1e-7)")
        inner = write(loss.loss)
        values = f"{inner}{'.call' if inner.endswith(')') else ''}(y_true, y_pred)"
        if loss.class_weight is None:
            body.append(f"return {values}")
        else:
            is_one_hot = type(loss.loss).__name__.startswith("Categorical")
            labels = (
                "keras.ops.argmax(y_true, -1)" if is_one_hot else 'keras.ops.cast(y_true, "int32")'
            )
            body += [
                f"values = {values}",
                f"class_weight = keras.ops.array({write(list(loss.class_weight))})",
                f"weights = keras.ops.take(class_weight, {labels})",
                "return values * keras.ops.reshape(weights, keras.ops.shape(values))",
            ]
        self.functions.append(
            [Line(f"def {name}(y_true, y_pred):"), *indented(list(map(Line, body)))]
        )
        return name

    def compile(self, model: keras.Model) -> list[Line]:
        lines = [
            Line(
                f"{key}={self._writer.literal(value)},",
                self.comment(f"{key}={Writer().literal(value)}"),
            )
            for key, value in compile_arguments(model).items()
        ]
        return [Line("model.compile("), *indented(lines), Line(")")]


def program(
    model: keras.Model,
    original: Study,
    edits: Sequence[Edit],
    changes: Sequence[Change],
    study: Study,
) -> str:
    """`study` is that of `model`."""
    made = _Program(original.model, edits, changes)
    keyed = [
        given
        for given in (*compile_arguments(model).values(), study.job.sample.data[1])
        if isinstance(given, dict)
    ]
    kept = _pretrained(model, original, changes)
    made.named = {name for given in keyed for name in given} | set(kept)
    if len(_optimizers.members(model.optimizer)) != 1:
        # Such an optimizer chooses by the layers' names.
        made.named |= {layer.name for layer in keras_internals.all_layers(model)}
    body = [*made.model(model, model.name in made.named, is_top=True), *_by_hand(study, edits)]
    for edit, change in zip(edits, changes):
        if isinstance(edit, Chrono):
            body.append(Line(change.after[-1], f"Changed: {edit.reason}"))
    if any(isinstance(edit, FitToData) for edit in edits):
        made.setup.insert(0, Line("rows = x"))
        body.append(
            Line(
                "kv.initializers.lsuv(model, rows, center=True)",
                "Changed: weights fitted to the data",
            )
        )
    body += [Line(f"model.weights[{at}].trainable = False") for at in _frozen_alone(model)]
    if kept:
        names = Writer().literal(kept)
        copy = "model.get_layer(name).set_weights(pretrained.get_layer(name).get_weights())"
        loop = [Line(f"for name in {names}:"), *indented([Line(copy)])]
        body += [
            Line("if pretrained is not None:", "Your own model, whose trained layers are needed"),
            *indented(loop),
        ]
    body += [*made.compile(model), Line("return model")]
    header = Line(f"def build_model(x, y{', pretrained=None' * bool(kept)}):")
    blocks = [*made.functions, [header, *indented([*made.setup, *body])]]
    return layout.module(blocks)


def _pretrained(model: keras.Model, original: Study, changes: Sequence[Change]) -> list[str]:
    """Return the top layers that hold weights which training would not bring back."""
    graph = original.evidence.graph
    has_new_part = any(layer.is_trainable and not layer.is_trained for layer in graph)
    needed = {
        x.name
        for x in graph
        if x.is_trained and (x.is_frozen or has_new_part) and x.family != "scaling"
    }
    needed -= {name for change in changes for name in change.discarded}
    inside = {id(part.layer) for part in structure.parts(model) if part.name in needed}
    top = model.layers if cloning.is_rebuildable(model) else []
    return [x.name for x in top if inside & set(map(id, keras_internals.all_layers(x)))]


def _frozen_alone(model: keras.Model) -> list[int]:
    """Return the positions of weights that were frozen while their layer was not."""
    frozen = {
        id(weight)
        for part in structure.parts(model)
        if part.layer.trainable and families.of(part.layer).name in ("conv", "dense", "embedding")
        for weight in part.weights
        if not weight.trainable
    }
    return [at for at, weight in enumerate(model.weights) if id(weight) in frozen]


def _by_hand(study: Study, edits: Sequence[Edit]) -> list[Line]:
    """Return comments with the lines to change inside the user's own classes, functions or data."""
    wanted = [
        advice.line(layer, **new)
        for edit in edits
        if isinstance(edit, SetArguments)
        for name, new in edit.settings.items()
        if new and (layer := study.evidence.layer(name)) and not layer.is_swappable and layer.start
    ]
    wanted += [finding.remedy for finding in study.report.findings]
    return [Line("", f"Change in your own code: {line}") for line in wanted]
