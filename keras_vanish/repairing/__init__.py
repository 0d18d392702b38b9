"""Mend a model that will not learn."""

from keras_vanish.repairing.result import Change, Repair
from keras_vanish.repairing.search import repair

__all__ = ["Change", "Repair", "repair"]
