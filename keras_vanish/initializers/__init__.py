"""Which initialisation suits which activation and depth."""

from keras_vanish.initializers.by_activation import for_activation
from keras_vanish.initializers.by_depth import critical_tanh, tailored_slope
from keras_vanish.initializers.from_data import lsuv
from keras_vanish.initializers.mirrored import Mirrored
from keras_vanish.initializers.over_time import Chrono, chrono

__all__ = [
    "Chrono",
    "Mirrored",
    "chrono",
    "critical_tanh",
    "for_activation",
    "lsuv",
    "tailored_slope",
]
