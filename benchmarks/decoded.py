"""The same photos, already decoded in memory: random resized crop to 224, flip, normalise."""

import random

import numpy as np
import photos
from photos import BATCH, MEAN, RATIO, SCALE, SHAPE, STD, cropped_by_opencv, files_in, normalised  # noqa: F401
from PIL import Image


def pixels_in(folder):
    return [np.array(Image.open(path).convert("RGB")) for path in dict.fromkeys(files_in(folder))]


def stoker(folder, workers):
    """Stoker"""
    return photos.stoker_cached(folder, workers)


def dataloader_v2(folder, workers):
    """DataLoader, v2 on uint8"""
    import torch

    paths = dict.fromkeys(files_in(folder))
    tensors = dict(zip(paths, (torch.from_numpy(each).permute(2, 0, 1) for each in pixels_in(folder)), strict=True))
    return photos.image_folder(folder, workers, transform=photos.v2_steps(), loader=tensors.__getitem__)


def tfdata_aliased(folder, workers):
    """tf.data, not antialiased"""
    import tensorflow as tf

    def crop(image):
        start, size = photos.box_by_tensorflow(tf.shape(image))
        return photos.finished_by_tensorflow(tf.slice(image, start, size), antialias=False)

    images = pixels_in(folder)
    data = tf.data.Dataset.from_generator(lambda: images, output_signature=tf.TensorSpec((None, None, 3), tf.uint8))
    data = data.cache().repeat().shuffle(len(images))
    return iter(data.map(crop, workers, deterministic=False).batch(BATCH).prefetch(tf.data.AUTOTUNE))


def dali(folder, workers):
    """DALI on the CPU"""
    from nvidia.dali import fn, pipeline_def

    images = pixels_in(folder)

    @pipeline_def(batch_size=BATCH, num_threads=workers, device_id=None)
    def pipeline():
        batch = fn.external_source(lambda: random.choices(images, k=BATCH), layout="HWC", no_copy=True)
        batch = fn.random_resized_crop(batch, size=(224, 224), random_area=SCALE, random_aspect_ratio=RATIO)
        return fn.crop_mirror_normalize(batch, mean=255 * MEAN, std=255 * STD, mirror=fn.random.coin_flip())

    running = pipeline()
    while True:
        yield running.run()[0]


def mlx_data(folder, workers):
    """mlx-data"""
    import mlx.data as dx

    samples = dx.buffer_from_vector([{"image": image} for image in pixels_in(folder)]).shuffle().to_stream()
    samples = samples.repeat(-1).image_random_area_crop("image", SCALE, RATIO)
    samples = samples.image_resize("image", 224, 224).image_random_h_flip("image", 0.5)
    batches = samples.key_transform("image", normalised).batch(BATCH).prefetch(2 * workers, workers)
    return (batch["image"] for batch in batches)


def grain_opencv(folder, workers):
    """Grain threads, OpenCV, not antialiased"""
    import cv2
    import grain

    cv2.setNumThreads(0)
    samples = grain.MapDataset.source(pixels_in(folder)).shuffle(0).repeat().map(cropped_by_opencv)
    return iter(samples.to_iter_dataset(grain.ReadOptions(workers, 2 * BATCH)).batch(BATCH))


RECIPES = [stoker, dataloader_v2, tfdata_aliased, dali, mlx_data, grain_opencv]
