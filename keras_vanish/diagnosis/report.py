"""Findings and the report that holds them."""

import html
import textwrap
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_vanish import _tables

_TITLES = {
    "gradient_norm": "Gradient",
    "gradient_over_weight": "Grad / weight",
    "output_rms": "Output RMS",
    "output_spread": "Spread",
    "dead": "Dead",
    "saturated": "Saturated",
}


def some_names(names: list[str]) -> str:
    if len(names) <= 4:
        return ", ".join(names)
    return f"{names[0]}, {names[1]}, ..., {names[-1]} ({len(names):,} layers)"


@dataclass(frozen=True)
class Finding:
    """One thing that stops the model from learning.

    Attributes:
        kind: "non_finite", "output_mismatch", "input_scale", "target_scale", "symmetric",
            "saturated", "exploding", "dead_units", "vanishing", "disconnected", "learning_rate"
            or "unexplained".
        layers: The names of the layers concerned.
        evidence: What was measured, in a sentence.
        remedy: The line to change.
        values: The figures behind `evidence`.
    """

    kind: str
    layers: list[str]
    evidence: str
    remedy: str
    values: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        where = f" in {some_names(self.layers)}" if self.layers else ""
        evidence = textwrap.fill(self.evidence, 96, initial_indent="   ", subsequent_indent="   ")
        return _tables.printable(f"{self.kind}{where}\n{evidence}\n   Fix: {self.remedy}")


@dataclass(frozen=True, repr=False)
class Report:
    """What was found, and what was measured. Print it, plot it, or show it in a notebook.

    Attributes:
        findings: The root cause first, then its symptoms. Empty for a healthy model.
        layers: Names of the layers with trainable weights, in model order.
        measurements: For each measure, an array with one value for each of `layers`. NaN marks
            a value that does not apply.
        notes: What could not be inspected, and how far the trial went.
        learned: Whether the model beat the best constant prediction. None means not known.
    """

    findings: list[Finding]
    layers: list[str]
    measurements: dict[str, np.ndarray]
    notes: list[str] = field(default_factory=list)
    learned: bool | None = None

    def _table(self) -> tuple[list[str], list[list], str]:
        keys = [k for k in _TITLES if np.isfinite(self.measurements.get(k, np.nan)).any()]
        shown, caption = _tables.shown_layers(self.measurements["gradient_norm"])
        rows = [[self.layers[i], *(self.measurements[key][i] for key in keys)] for i in shown]
        return ["Layer", *(_TITLES[key] for key in keys)], rows, caption

    def _verdict(self) -> str:
        numbered = [f"{number}. {finding}" for number, finding in enumerate(self.findings, 1)]
        if numbered:
            return "\n".join(numbered)
        if self.learned:
            return "No findings: nothing measured stops this model from learning."
        return "No cause was found, but this model has not been shown to learn. See the notes."

    def __repr__(self) -> str:
        sections = (self._verdict(), _tables.as_text(*self._table()), "\n".join(self.notes))
        return _tables.printable("\n\n".join(filter(None, sections)))

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f"<pre>{html.escape(self._verdict())}</pre>{_tables.as_html(*self._table())}{notes}"

    def plot(self, ax: Any = None) -> Any:
        """Draw gradients and outputs over depth on a pair of axes, and return the pair."""
        from keras_vanish import plots

        return plots.report(self, ax)
