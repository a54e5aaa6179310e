"""CIFAR-10 for AlexNet: pad by 4, random crop to 32, flip, resize to 227, normalise, float32 channels first."""

import random

import numpy as np
import small
from photos import batches_of
from small import MEAN, STD, images_in

BATCH, SHAPE = 32, (3, 227, 227)


def stoker(folder, workers):
    """Stoker"""
    import stoker
    from stoker import vision

    steps = vision.RandomCrop(32, 4), vision.RandomHorizontalFlip(), vision.Resize(227), vision.Normalize(MEAN, STD)
    return batches_of(stoker.open(folder).shuffle().map(*steps), workers, BATCH)


def dataloader_v2(folder, workers):
    """DataLoader, v2 on uint8"""
    import torch
    from torchvision.transforms import v2

    images = torch.from_numpy(images_in(folder)).permute(0, 3, 1, 2)
    steps = [v2.RandomCrop(32, 4), v2.RandomHorizontalFlip(), v2.Resize(227), v2.ToDtype(torch.float32, scale=True)]
    transform = v2.Compose([*steps, v2.Normalize(MEAN, STD, inplace=True)])

    class Images:
        def __len__(self):
            return len(images)

        def __getitem__(self, index):
            return transform(images[index])

    loader = torch.utils.data.DataLoader(
        Images(), BATCH, True, num_workers=workers, persistent_workers=True, drop_last=True
    )
    while True:
        yield from loader


def tfdata(folder, workers):
    """tf.data, normalising before it resizes"""
    import tensorflow as tf

    def augment(image):
        image = tf.image.random_crop(tf.pad(image, [(4, 4), (4, 4), (0, 0)]), (32, 32, 3))
        return (tf.cast(tf.image.random_flip_left_right(image), tf.float32) - 255 * MEAN) / (255 * STD)

    def enlarge(batch):
        return tf.transpose(tf.image.resize(batch, SHAPE[1:]), (0, 3, 1, 2))

    images = images_in(folder)
    data = tf.data.Dataset.from_tensor_slices(images).shuffle(len(images)).repeat()
    data = data.map(augment, workers, deterministic=False).batch(BATCH).map(enlarge, workers)
    return iter(data.prefetch(tf.data.AUTOTUNE))


def dali(folder, workers):
    """DALI on the CPU"""
    return small.dali(folder, workers, BATCH, SHAPE[1:])


def grain_opencv(folder, workers):
    """Grain threads, OpenCV, normalising before it resizes"""
    import cv2
    import grain

    def load(padded):
        top, left = random.randint(0, 8), random.randint(0, 8)
        image = padded[top : top + 32, left : left + 32][:, :: random.choice([1, -1])]
        planes, out = ((image - 255 * MEAN) / (255 * STD)).transpose(2, 0, 1), np.empty(SHAPE, np.float32)
        for plane, target in zip(planes, out, strict=True):
            cv2.resize(plane, SHAPE[1:], target, interpolation=cv2.INTER_LINEAR)
        return out

    cv2.setNumThreads(0)
    samples = grain.MapDataset.source(np.pad(images_in(folder), [(0, 0), (4, 4), (4, 4), (0, 0)]))
    samples = samples.shuffle(0).repeat().map(load)
    return iter(samples.to_iter_dataset(grain.ReadOptions(workers, 2 * BATCH)).batch(BATCH))


RECIPES = [stoker, dataloader_v2, tfdata, dali, grain_opencv]
