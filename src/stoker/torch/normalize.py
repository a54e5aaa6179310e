"""`Normalize`, for batches that travel to the device as uint8."""

from collections.abc import Sequence

import torch

from stoker.errors import UsageError


class Normalize(torch.nn.Module):
    """`vision.Normalize` on the device: uint8 N x H x W x C in, floats N x C x H x W out.

    Bytes are a quarter of the size of floats, in host memory and on the bus. The result has `dtype`, by default
    the module's; with `channels_last`, it is in that memory format. Nothing is added to a `state_dict`.
    """

    _constants: torch.Tensor
    _like: torch.Tensor

    def __init__(
        self,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        *,
        dtype: torch.dtype | None = None,
        channels_last: bool = False,
    ) -> None:
        super().__init__()
        means, deviations = (torch.as_tensor(each, dtype=torch.float32).double().reshape(-1) for each in (mean, std))
        if not deviations.all() or means.max() > 2 or len({len(means), len(deviations), 1}) > 2:
            raise UsageError(
                f"mean and std need a value for each channel, on the scale from 0 to 1, and std no zero: {mean}, {std}."
            )
        constants = torch.stack([1 / (255 * deviations) + 0 * means, -means / deviations]).float()
        # Kept as bits, or model.half() would round them.
        self.register_buffer("_constants", constants.view(torch.int32), persistent=False)
        self.register_buffer("_like", torch.empty(0), persistent=False)
        self._dtype, self._format = dtype, torch.channels_last if channels_last else torch.contiguous_format

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        channels = self._constants.shape[1]
        if images.dtype != torch.uint8 or images.ndim != 4 or channels not in (1, images.shape[3]):
            raise UsageError(
                f"stoker.torch.Normalize takes uint8 N x H x W x {channels if channels > 1 else 'C'}, not "
                f"{images.dtype} of shape {tuple(images.shape)}. Leave vision.Normalize out of the pipeline."
            )
        scale, bias = self._constants.to(images.device).view(torch.float32)
        floats = torch.addcmul(bias, images, scale).permute(0, 3, 1, 2)
        return floats.to(self._dtype or self._like.dtype).contiguous(memory_format=self._format)
