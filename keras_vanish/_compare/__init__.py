"""`compare`: train variants of a model side by side, fairly."""

from keras_vanish._compare.verb import compare

__all__ = ["compare"]
