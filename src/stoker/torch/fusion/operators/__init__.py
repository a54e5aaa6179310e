"""The operators of augmentation policies and of self-supervised views, run by kernels that give the same bytes.

They replace the methods of Pillow on which torchvision, timm and hand-written transforms rest, and torchvision's
functions where those do the work themselves. Their results are deferred images, so a chain stays in plain arrays.
"""

# Importing these registers their substitutes.
from stoker.torch.fusion.operators import filters, hues, masks, padding, tones, warps  # noqa: F401
