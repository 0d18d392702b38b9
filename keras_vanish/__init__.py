"""See why a Keras network will not train, fix it, and build networks that train at any depth."""

from keras_vanish import adapters, callbacks, initializers, layers, models, optimizers
from keras_vanish._compare import compare
from keras_vanish._diagnose import diagnose
from keras_vanish._repair import repair

__version__ = "0.4.0"
__all__ = [
    "adapters",
    "callbacks",
    "compare",
    "diagnose",
    "initializers",
    "layers",
    "models",
    "optimizers",
    "repair",
]
