"""See why a Keras network will not train, fix it, and build networks that train at any depth."""

from keras_vanish import callbacks, initializers, layers, models, optimizers
from keras_vanish._compare import compare
from keras_vanish.diagnosis import diagnose
from keras_vanish.repairing import repair

__version__ = "0.2.0"
__all__ = [
    "callbacks",
    "compare",
    "diagnose",
    "initializers",
    "layers",
    "models",
    "optimizers",
    "repair",
]
