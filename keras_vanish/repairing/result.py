"""What `repair` returns."""

import html
from dataclasses import dataclass, field

import keras

from keras_vanish import _tables
from keras_vanish.diagnosis.report import Report, some_names


@dataclass(frozen=True)
class Change:
    """One change and its reason. `discarded` names the layers whose weights it replaced."""

    description: str
    reason: str
    discarded: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lost = f" New weights in {some_names(self.discarded)}." if self.discarded else ""
        return _tables.printable(f"{self.description}, because {self.reason}.{lost}")


@dataclass(frozen=True, repr=False)
class Repair:
    """The result of `repair`.

    Attributes:
        model: A new compiled model, which takes the same inputs and targets as the original.
        changes: What was changed and why. Empty for a healthy model.
        before: The diagnosis of the original.
        after: The diagnosis of `model`. Its findings are what is left to mend by hand.
        notes: What could not be done.
    """

    model: keras.Model
    changes: list[Change]
    before: Report
    after: Report
    notes: list[str] = field(default_factory=list)

    @property
    def discarded(self) -> list[str]:
        """The layers whose weights were not carried over."""
        return list(dict.fromkeys(name for change in self.changes for name in change.discarded))

    def __repr__(self) -> str:
        lines = [f"{number}. {change}" for number, change in enumerate(self.changes, 1)]
        lines = lines or ["No changes."]
        lines += [f"Not repaired: {finding}" for finding in self.after.findings]
        return _tables.printable("\n".join([*lines, *self.notes]))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
