"""`RandomApply`, and the pass that changes only some of its images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stoker.errors import UsageError
from stoker.kernels.array_types import Keys
from stoker.kernels.effects.choice import choose_images, copy_images
from stoker.kernels.image.pixels import flat_input
from stoker.vision import arguments
from stoker.vision.ops.base import ImageOperator
from stoker.vision.passes import ImageSpec, ImageStack, Move, Pass, Size
from stoker.vision.window import Chain


@dataclass(frozen=True, eq=False)
class Conditional(Pass):
    """Passes that each image goes through with some probability. The other images are copied."""

    passes: Sequence[Pass]
    probability: float
    salt: int

    def result(self, spec: ImageSpec) -> ImageSpec:
        for step in self.passes:
            if (changed := step.result(spec)) != spec:
                raise UsageError(
                    f"RandomApply's operators must keep the image's shape, but one makes {changed.shape} of "
                    f"{spec.shape}. Put it outside RandomApply; to turn some images grey, use RandomGrayscale."
                )
        return spec

    def moves(self, key: Keys, size: Size) -> list[Move]:
        [is_chosen], own_key = choose_images(key, self.salt, self.probability)
        return [move for step in self.passes for move in step.moves(own_key, size)] if is_chosen else []

    def run(self, images: ImageStack, keys: Keys, out: ImageStack) -> None:
        chosen, own_keys = choose_images(keys, self.salt, self.probability)
        source, target = flat_input(images.array).view(np.uint8), out.array.reshape(-1).view(np.uint8)
        copy_images(source, images.array[0].nbytes, images.rows[~chosen], target, out.rows[~chosen])
        if not chosen.any():
            return
        some, own_keys = ImageStack(images.array, images.rows[chosen]), own_keys[chosen]
        for step in self.passes[:-1]:
            result = ImageStack.empty(some.spec, len(own_keys))
            step.run(some, own_keys, result)
            some = result
        self.passes[-1].run(some, own_keys, ImageStack(out.array, out.rows[chosen]))


def _check_member(step: object) -> None:
    """Raise unless `RandomApply` can hold this step."""
    if isinstance(step, ImageOperator) and step._keeps_shape:
        return
    if isinstance(step, ImageOperator):
        raise UsageError(
            "RandomApply takes operators that keep the image's size and type, such as ColorJitter and GaussianBlur, "
            f"and {type(step).__name__} may change them. Put it before or after RandomApply."
        )
    kind = step if hasattr(step, "__qualname__") else type(step)
    raise UsageError(
        "RandomApply takes operators of stoker.vision that change one image's pixels, such as vision.GaussianBlur(3), "
        f"not {kind.__module__}.{getattr(kind, '__qualname__', '')}. For another library's transform or a function, "
        "wrap torchvision's RandomApply in vision.Apply."
    )


class RandomApply(ImageOperator):
    """With probability `p`, apply all the operators in order. Otherwise leave the image as it is.

    Args:
        transforms: A list of operators that keep the image's size and type, such as `ColorJitter` and `GaussianBlur`.
        p: The probability that an image goes through them.
    """

    _is_random = _keeps_shape = True

    def __init__(self, transforms: Sequence[ImageOperator], p: float = 0.5) -> None:
        if not isinstance(transforms, Sequence) or not transforms:
            raise UsageError(f"RandomApply takes a list of one or more operators, not {transforms!r}.")
        for step in transforms:
            _check_member(step)
        self._operators = self._arguments["transforms"] = list(transforms)
        [self._probability] = arguments.numbers("p", p, (1,), 0, 1)
        self._moves_pixels = any(operator._moves_pixels for operator in self._operators)

    def _add_to(self, chain: Chain, salt: int) -> None:
        # They draw from keys of their own, so their salts start again from 0.
        inner, inner_salt = Chain(), 0
        for operator in self._operators:
            operator._add_to(inner, inner_salt)
            inner_salt += operator._is_random
        chain.add(Conditional(inner.passes, self._probability, salt))
