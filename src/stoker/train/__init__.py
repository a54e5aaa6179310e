"""The trainer behind `stoker train`, and the way back from its `model.pt` to a model."""

from stoker.errors import MissingExtraError

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise MissingExtraError.of("Training", "PyTorch", "train") from error

from stoker.train.model_file import load_model

__all__ = ["load_model"]
