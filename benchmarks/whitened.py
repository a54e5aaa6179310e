"""CIFAR-10 in memory: subtract the mean image, shift by up to 10% with edge fill, flip both ways, whiten (ZCA).

Both fit the whitening to the same 5,000 images, before the clock starts.
"""

import numpy as np
from small import images_in

BATCH, SHAPE = 256, (3, 32, 32)
FIT_TO = 5000


def stoker(folder, workers):
    """Stoker"""
    import stoker
    from stoker import vision

    data = stoker.open(folder).map(vision.Normalize(images_in(folder).mean(axis=0) / 255, 128 / 255))
    data = data.shuffle().map(
        vision.RandomAffine(0, translate=(0.1, 0.1), subpixel=True, fill_mode="nearest"),
        vision.RandomHorizontalFlip(),
        vision.RandomVerticalFlip(),
        vision.ZCAWhitening().fit(data.take(FIT_TO)),
    )
    loader = stoker.Loader(data.batch(BATCH, drop_last=True), workers=workers)
    while True:
        yield from (batch["image"] for batch in loader)


def keras(folder, workers):
    """Keras ImageDataGenerator"""
    from tensorflow.keras.preprocessing.image import ImageDataGenerator

    images = images_in(folder).astype(np.float32)
    images = (images - images.mean(axis=0)) / 128
    shifts = {"width_shift_range": 0.1, "height_shift_range": 0.1, "fill_mode": "nearest"}
    flips = {"horizontal_flip": True, "vertical_flip": True}
    generator = ImageDataGenerator(featurewise_center=True, zca_whitening=True, **shifts, **flips)
    generator.fit(images[:FIT_TO])
    flow = generator.flow(images[: len(images) // BATCH * BATCH], batch_size=BATCH)
    # On one thread: its matrix product already uses every core, and a second thread halves its rate.
    return (batch.transpose(0, 3, 1, 2) for batch in flow)


RECIPES = [stoker, keras]
