"""torchvision's `Compose`, classic and v2: run its steps in turn, fuse what can be, and time each for `explain`."""

import functools
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

from stoker.data.run.program import name_of
from stoker.torch.fusion import fetch, geometry, lookup, targets
from stoker.torch.fusion.checks import Check
from stoker.torch.fusion.fetch import FusedFetch
from stoker.torch.fusion.pillow import deferred_core
from stoker.torch.fusion.small import small_chain
from stoker.torch.fusion.substitutes import is_unpatched, substitute
from stoker.torch.fusion.tensors import Undecoded, decoded

_converting_check = Check("ToPILImage")


def _is_torchvisions(step: Any) -> bool:
    return type(step).__module__.startswith("torchvision.")


def _name(step: Any) -> str:
    """Return the name of a transform's class, or of the function that it wraps."""
    step = step.lambd if type(step).__name__ == "Lambda" and _is_torchvisions(step) else step
    step = step.func if type(step) is functools.partial else step
    return name_of(step) if type(step) in (FunctionType, BuiltinFunctionType) else type(step).__name__


def _to_pillow(steps: Sequence[Any], image: Undecoded, current: FusedFetch) -> Any:
    return _converting_check.run(lambda: image.image(current), lambda: lookup.as_written(steps, image.tensor()))


def _fusion(steps: Sequence[Any], start: int, value: Any, current: FusedFetch) -> tuple[int, Any]:
    """Return how many steps from `start` on can be fused for this value, and the function that runs them."""
    if count := geometry.count_geometric(steps, start, value, current):
        return count, geometry.run_geometric
    if type(value) is Undecoded:
        return int(lookup.is_stock_transform(steps[start], {"ToPILImage"}) and steps[start].mode is None), _to_pillow
    return lookup.count_pointwise(steps, start, value), lookup.look_up


def _is_fused(step: Any, given: Any, result: Any) -> bool:
    """Whether a step that the library ran has only noted its work on the image.

    A random transform of torchvision's that has left the image alone counts too.
    """
    is_idle = _is_torchvisions(step) and (hasattr(step, "p") or type(step).__name__ == "RandomIoUCrop")
    return bool(deferred_core(result)) and (result is not given or is_idle)


def _joined(steps: Sequence[Any]) -> str:
    return " + ".join([type(each).__name__ for each in steps])


def _run(steps: Sequence[Any], value: Any, current: FusedFetch) -> Any:
    """Run the steps. One counts as fused if its work on the pixels was deferred or ours, and none was a library's."""
    current.is_used, start = True, 0
    while start < len(steps):
        if chain := small_chain(steps[start:], value, current):
            with current.step(chain.name) as stage:
                value, start, stage.is_fused = chain.run(value), start + chain.count, chain.is_sound
            continue
        step, (count, run_fused) = steps[start], _fusion(steps, start, value, current)
        if type(value) is Undecoded and not count and not takes_undecoded(step):
            value = value.tensor()
            continue
        together, start = steps[start : start + count], start + (count or 1)
        if type(step).__name__ == "Compose":  # its own steps are timed
            value = step(value)
            continue
        fallbacks, shortcuts, given = current.fallbacks, current.shortcuts, value
        with current.step(_joined(together) or _name(step)) as stage:
            value = run_fused(together, value, current) if count else step(value)
            is_ours = count or current.shortcuts > shortcuts or _is_fused(step, given, value)
            stage.is_fused = bool(is_ours) and current.fallbacks == fallbacks
    return decoded(value)


def _fusion_apart(steps: Sequence[Any], start: int, image: Any, current: FusedFetch) -> tuple[int, Any, Any]:
    """Do as `_fusion` does for an image with targets, and also return the stand-in that goes with those."""
    count = geometry.count_geometric(steps, start, image, current)
    if count > 1 or (count and type(image) is Undecoded):  # on Pillow's images, the library's own step only notes it
        run_fused, stand_in = geometry.run_geometric, targets.blank_like
    else:
        count, run_fused, stand_in = lookup.count_pointwise(steps, start, image), lookup.look_up, lookup.ramp_like
    return (count, run_fused, stand_in(image)) if count and targets.are_v2(steps[start : start + count]) else (0, 0, 0)


def _run_with_targets(steps: Sequence[Any], values: tuple[Any, ...], current: FusedFetch) -> Any:
    """Do as `_run` does for v2, with several arguments or with one that holds the image among other things."""
    current.is_used, start, unpacks = True, 0, len(values) > 1
    sample = values if unpacks else values[0]
    image = targets.image_in(sample)

    def as_written(some: Sequence[Any], sample: Any) -> Any:
        for step in some:
            sample = step(*sample) if unpacks else step(sample)
        return sample

    while start < len(steps):
        step, (count, run_fused, stand_in) = steps[start], _fusion_apart(steps, start, image, current)
        if not (start or count) and unpacks and Undecoded in map(type, sample):
            sample = tuple(map(decoded, sample))
            image = targets.image_in(sample)
            continue
        together, start = steps[start : start + count], start + (count or 1)
        if type(step).__name__ == "Compose":  # its own steps are timed
            image = targets.image_in(sample := as_written([step], sample))
            continue
        fallbacks, shortcuts, given = current.fallbacks, current.shortcuts, image
        with current.step(_joined(together) or _name(step)) as stage:
            if count:
                on_image = functools.partial(run_fused, together, image, current)
                on_targets = functools.partial(as_written, together)
                sample = targets.run_apart(sample, image, on_image, stand_in, on_targets, current)
            else:
                sample = as_written([step], sample)
            image = targets.image_in(sample)
            is_ours = count or current.shortcuts > shortcuts or _is_fused(step, given, image)
            stage.is_fused = bool(is_ours) and current.fallbacks == fallbacks
    return sample


def takes_undecoded(callee: Any) -> bool:
    """Whether it is a `Compose` whose call comes straight to `_run`."""
    if not lookup.is_stock_transform(callee, {"Compose"}) or type(callee.transforms) not in (list, tuple):
        return False
    method = getattr(type(callee), "forward", type(callee).__call__)
    return getattr(method, "__globals__", None) is globals() and vars(callee).get("_compiled_call_impl") is None


@substitute("torchvision.transforms.transforms", "Compose.__call__")
@substitute("torchvision.transforms.v2._container", "Compose.forward")
def _compose(original: Callable[..., Any]) -> Callable[..., Any]:
    if not is_unpatched(original):
        return original
    is_v2 = ".v2." in original.__module__

    @functools.wraps(original)
    def compose(self: Any, *values: Any, **named: Any) -> Any:
        current = fetch.current()
        if current and values and not named and type(self.transforms) in (list, tuple) and self.transforms:
            if is_v2 and (len(values) > 1 or type(values[0]) in (tuple, list, dict)):
                return _run_with_targets(self.transforms, values, current)
            if len(values) == 1:
                return _run(self.transforms, values[0], current)
        return original(self, *map(decoded, values), **{name: decoded(each) for name, each in named.items()})

    return compose
