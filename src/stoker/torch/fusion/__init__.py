"""Make cheap what a user's `__getitem__` calls, without changing what it gets.

The dataset's own code always runs, and so do its transforms, with their own random draws. While a batch is fetched,
a few functions of the libraries beneath them are replaced (`substitutes.py`):

- Pillow puts off decoding a JPEG, and notes crops, resizes and flips, until something needs the pixels. Then only
  the part that is left is decoded (`pillow.py`, `deferred.py`, `render.py`).
- In a `Compose`, the steps from an image to a normalised tensor become one table look-up (`chains.py`, `lookup.py`).
- torchvision's random crop and flip make their draws with fewer calls of torch (`geometry.py`, `draws.py`).
- Changes of colour, blurs and affine warps are done by kernels that give the same bytes (`operators/`).
- A small image takes its pads, crops, flips and look-up in one step (`small.py`).
- In v2, an image takes the fused steps apart from its masks, boxes and keypoints (`targets.py`).
- torchvision's readers and OpenCV's put off decoding where their result provably goes only to a `Compose`
  (`readers/`).
- Arrays and tensors are resized and normalised with less work (`albumentations.py`, `tensors.py`, `processors.py`).

Each replacement is compared with the function that it stands for, on real samples (`checks.py`).
"""

# Importing these registers their substitutes.
from stoker.torch.fusion import albumentations, chains, operators, pillow, processors, readers  # noqa: F401
