"""Text for language models: tokenising, and turning packed rows into a model's inputs."""

from stoker.text.inputs import causal_lm_inputs
from stoker.text.tokenize import Tokenize

__all__ = ["Tokenize", "causal_lm_inputs"]
