"""CIFAR-10 in memory: pad by 4, random crop to 32, flip, normalise, float32 channels first."""

from pathlib import Path

import numpy as np
from photos import batches_of

BATCH, SHAPE = 250, (3, 32, 32)
MEAN, STD = np.float32([0.4914, 0.4822, 0.4465]), np.float32([0.247, 0.243, 0.261])


def images_in(folder):
    """The binary training batches as uint8 N x 32 x 32 x 3, read without Stoker."""
    rows = np.concatenate([np.fromfile(path, np.uint8) for path in sorted(Path(folder).glob("data_batch_*.bin"))])
    return np.ascontiguousarray(rows.reshape(-1, 3073)[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))


def stoker(folder, workers):
    """Stoker"""
    import stoker
    from stoker import vision

    steps = vision.RandomCrop(32, padding=4), vision.RandomHorizontalFlip(), vision.Normalize(MEAN, STD)
    return batches_of(stoker.open(folder).shuffle().map(*steps), workers, BATCH)


def dataloader(folder, workers):
    """DataLoader, classic transforms"""
    from PIL import Image
    from torch.utils.data import DataLoader
    from torchvision import transforms as t

    images = images_in(folder)
    transform = t.Compose([t.RandomCrop(32, 4), t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize(MEAN, STD)])

    class Images:  # as torchvision's CIFAR10, which cannot read the binary files
        def __len__(self):
            return len(images)

        def __getitem__(self, index):
            return transform(Image.fromarray(images[index]))

    loader = DataLoader(Images(), BATCH, shuffle=True, num_workers=workers, persistent_workers=True, drop_last=True)
    while True:
        yield from loader


def tfdata(folder, workers):
    """tf.data"""
    import tensorflow as tf

    def augment(image):
        image = tf.image.random_crop(tf.pad(image, [(4, 4), (4, 4), (0, 0)]), (32, 32, 3))
        return tf.image.random_flip_left_right(image)

    def normalise(batch):
        batch = tf.cast(tf.transpose(batch, (0, 3, 1, 2)), tf.float32)
        return (batch - 255 * MEAN[:, None, None]) / (255 * STD[:, None, None])

    images = images_in(folder)
    data = tf.data.Dataset.from_tensor_slices(images).shuffle(len(images)).repeat()
    data = data.map(augment, workers, deterministic=False).batch(BATCH).map(normalise, workers)
    return iter(data.prefetch(tf.data.AUTOTUNE))


def dali(folder, workers, count=BATCH, resize=None):
    """DALI on the CPU"""
    from nvidia.dali import fn, pipeline_def, types

    images, rng = images_in(folder), np.random.default_rng(0)

    @pipeline_def(batch_size=count, num_threads=workers, device_id=None)
    def pipeline():
        batch = fn.external_source(lambda: images[rng.integers(len(images), size=count)], layout="HWC")
        corner = fn.random.uniform(values=list(range(-4, 5)), shape=[2], dtype=types.INT32)
        batch = fn.slice(batch, start=corner, shape=[32, 32], out_of_bounds_policy="pad", axis_names="HW")
        batch = fn.resize(batch, size=resize, interp_type=types.INTERP_LINEAR) if resize else batch
        return fn.crop_mirror_normalize(batch, mean=255 * MEAN, std=255 * STD, mirror=fn.random.coin_flip())

    running = pipeline()
    while True:
        yield running.run()[0]


RECIPES = [stoker, dataloader, tfdata, dali]
