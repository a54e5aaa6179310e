"""Feed Keras 3's `fit`, `evaluate` and `predict`, on any back end."""

from stoker.keras.feeding import feed

__all__ = ["feed"]
