"""JPEG files to batches: random resized crop to 224, flip, normalise, float32 channels first.

Each recipe takes the data's path and a number of workers, and yields batches of images without end. Peers
get one long list of the files, so that none of them pays for the end of an epoch.
"""

import math
import random
from pathlib import Path

import numpy as np

BATCH, SHAPE = 50, (3, 224, 224)
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)


def files_in(folder):
    files = sorted(str(path) for path in Path(folder).glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg"))
    return files * math.ceil(50_000 / len(files))


def stoker(folder, workers):
    """Stoker"""
    import stoker
    from stoker import vision

    steps = vision.RandomResizedCrop(224), vision.RandomHorizontalFlip(), vision.Normalize(MEAN, STD)
    loader = stoker.Loader(stoker.open(folder).shuffle().map(*steps).batch(BATCH, drop_last=True), workers=workers)
    while True:
        yield from (batch["image"] for batch in loader)


def _dataloader(folder, workers, **how):
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    data = ImageFolder(folder, **how)
    data.samples *= math.ceil(50_000 / len(data))
    loader = DataLoader(data, BATCH, shuffle=True, num_workers=workers, persistent_workers=True, drop_last=True)
    while True:
        yield from (images for images, _ in loader)


def dataloader(folder, workers):
    """DataLoader, Pillow, classic transforms"""
    from torchvision import transforms as t

    steps = [t.RandomResizedCrop(224), t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize(MEAN, STD)]
    return _dataloader(folder, workers, transform=t.Compose(steps))


def dataloader_v2(folder, workers):
    """DataLoader, decode_image, v2 on uint8"""
    import torch
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    to_float = v2.ToDtype(torch.float32, scale=True)
    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), to_float, v2.Normalize(MEAN, STD, inplace=True)]
    return _dataloader(folder, workers, transform=v2.Compose(steps), loader=lambda path: decode_image(path, "RGB"))


def tfdata(folder, workers, antialias=True):
    """tf.data, decode_and_crop_jpeg"""
    import tensorflow as tf

    def load(path):
        data = tf.io.read_file(path)
        start, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(data),
            tf.zeros([0, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=RATIO,
            area_range=SCALE,
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(data, tf.concat([start[:2], size[:2]], 0), channels=3)
        image = tf.image.random_flip_left_right(tf.image.resize(image, (224, 224), antialias=antialias))
        return (tf.transpose(image, (2, 0, 1)) - 255 * MEAN[:, None, None]) / (255 * STD[:, None, None])

    files = files_in(folder)
    data = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files)).repeat()
    return iter(data.map(load, workers, deterministic=False).batch(BATCH).prefetch(tf.data.AUTOTUNE))


def tfdata_aliased(folder, workers):
    """tf.data, not antialiased"""
    return tfdata(folder, workers, antialias=False)


def dali(folder, workers):
    """DALI on the CPU, image_random_crop"""
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=workers, device_id=None)
    def pipeline():
        data, _ = fn.readers.file(files=files_in(folder), random_shuffle=True)
        images = fn.decoders.image_random_crop(data, random_area=SCALE, random_aspect_ratio=RATIO, num_attempts=10)
        images = fn.resize(images, size=(224, 224), interp_type=types.INTERP_LINEAR, antialias=True)
        return fn.crop_mirror_normalize(images, mean=255 * MEAN, std=255 * STD, mirror=fn.random.coin_flip())

    running = pipeline()
    while True:
        yield running.run()[0]


def _normalised(pixels):
    """uint8 H x W x 3 to float32 3 x H x W, in the fastest way that NumPy has."""
    image = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
    image *= (1 / (255 * STD))[:, None, None]
    image -= (MEAN / STD)[:, None, None]
    return image


def mlx_data(folder, workers):
    """mlx-data"""
    import mlx.data as dx

    samples = dx.buffer_from_vector([{"image": path.encode()} for path in files_in(folder)]).shuffle().to_stream()
    samples = samples.repeat(-1).load_image("image").image_random_area_crop("image", SCALE, RATIO)
    samples = samples.image_resize("image", 224, 224).image_random_h_flip("image", 0.5)
    batches = samples.key_transform("image", _normalised).batch(BATCH).prefetch(2 * workers, workers)
    return (batch["image"] for batch in batches)


def _with_opencv(path):
    import cv2

    image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
    height, width = h, w = image.shape[:2]
    for _ in range(10):
        area, ratio = height * width * random.uniform(*SCALE), math.exp(random.uniform(*map(math.log, RATIO)))
        tried = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < tried[0] <= height and 0 < tried[1] <= width:
            h, w = tried
            break
    top, left = random.randint(0, height - h), random.randint(0, width - w)
    image = cv2.resize(image[top : top + h, left : left + w], (224, 224), interpolation=cv2.INTER_LINEAR)
    return _normalised(cv2.flip(image, 1) if random.random() < 0.5 else image)


def grain_opencv(folder, workers):
    """Grain threads, OpenCV, not antialiased"""
    import cv2
    import grain

    cv2.setNumThreads(0)
    samples = grain.MapDataset.source(files_in(folder)).shuffle(0).repeat().map(_with_opencv)
    return iter(samples.to_iter_dataset(grain.ReadOptions(workers, 2 * BATCH)).batch(BATCH))


def spdl_opencv(folder, workers):
    """SPDL threads, OpenCV, not antialiased"""
    import cv2
    from spdl.pipeline import PipelineBuilder

    cv2.setNumThreads(0)
    files = files_in(folder)
    builder = PipelineBuilder().add_source(iter(lambda: random.choice(files), None))
    builder = builder.aggregate(BATCH).pipe(lambda paths: np.stack([*map(_with_opencv, paths)]), concurrency=workers)
    pipeline = builder.add_sink(3).build(num_threads=workers)
    with pipeline.auto_stop():
        yield from pipeline


RECIPES = [stoker, dataloader, dataloader_v2, tfdata, tfdata_aliased, dali, mlx_data, grain_opencv, spdl_opencv]
