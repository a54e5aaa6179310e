"""The photos with a modern recipe: random resized crop, flip, TrivialAugmentWide, normalise, RandomErasing."""

import os

import photos
from photos import BATCH, SHAPE  # noqa: F401

ERASED = 0.1  # as in torchvision's recipe for ResNet-50


def stoker(folder, workers):
    """Stoker"""
    import stoker
    from stoker import vision

    os.environ["STOKER_SEEK_INDEX"] = "off"
    crop, flip, normalise = photos.operators()
    steps = crop, flip, vision.TrivialAugmentWide(), normalise, vision.RandomErasing(ERASED)
    return photos.batches_of(stoker.open(folder).shuffle().map(*steps), workers)


def dataloader_v2(folder, workers):
    """DataLoader, decode_image, v2 on uint8"""
    from torchvision.transforms import v2

    erase = v2.RandomErasing(ERASED, inplace=True)
    return photos.dataloader_v2(folder, workers, on_bytes=[v2.TrivialAugmentWide()], on_floats=[erase])


def dataloader_pillow(folder, workers):
    """DataLoader, v2 on Pillow images"""
    from torchvision.transforms import v2

    steps = photos.v2_steps([v2.TrivialAugmentWide(), v2.PILToTensor()], [v2.RandomErasing(ERASED, inplace=True)])
    return photos.image_folder(folder, workers, transform=steps)


RECIPES = [stoker, dataloader_v2, dataloader_pillow]
