"""Group the layers that a forward pass visited into linear layer, norms and activation."""

from dataclasses import dataclass

from keras import layers

from keras_vanish import _structure
from keras_vanish.diagnosis import readings
from keras_vanish.diagnosis.examination import Examination
from keras_vanish.diagnosis.tracer import Visit, activation_of
from keras_vanish.initializers.from_data import LINEAR_LAYERS
from keras_vanish.repairing.edit import is_frozen, swappable


@dataclass
class Unit:
    """A linear layer, with the norm layers and the activation that follow it."""

    linear: Visit
    norms: list[Visit]
    activator: Visit | None

    @property
    def activation(self) -> str:
        return (self.activator and activation_of(self.activator.part.layer)) or "linear"


def find_units(exam: Examination) -> list[Unit]:
    followers = {id(visit.source): visit for visit in reversed(exam.look.visits.values())}
    units = []
    for visit in exam.look.visits.values():
        if isinstance(visit.part.layer, LINEAR_LAYERS):
            unit, step = Unit(visit, [], None), visit
            while True:
                is_nonlinear = activation_of(step.part.layer) not in ("linear", None)
                if unit.activator is None and is_nonlinear:
                    unit.activator = step
                following = followers.get(id(step))
                if following is None or _structure.kernels(following.part):
                    break
                step = following
                unit.norms += [step] * isinstance(step.part.layer, readings.NORMS)
                if isinstance(step.part.layer, layers.Multiply):
                    # A sigmoid that gates another signal must stay a sigmoid.
                    unit.activator = None
                    break
            units.append(unit)
    return units


def swappable_hidden(exam: Examination, units: list[Unit]) -> list[Unit]:
    """Return the hidden units whose layers can all be replaced."""
    in_graph = swappable(exam.model)
    outputs = {visit.maker().part.name for visit in exam.look.output_makers if visit}
    read = {visit.source.maker().part.name for visit in exam.look.visits.values() if visit.source}
    return [
        unit
        for unit in units
        if unit.activator
        and unit.activator.part.name in read - outputs
        and {id(unit.linear.part.layer), id(unit.activator.part.layer)} <= in_graph
        and not any(is_frozen(visit.part) for visit in (unit.linear, *unit.norms))
    ]
