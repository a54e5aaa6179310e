"""ResNet-50 on CIFAR-10 in Keras, fed by Stoker. Two flags bring back what made the original slow.

stoker profile examples/stall_job.py --quick --stall --image-data-generator
"""

import argparse
import time

import keras
import numpy as np
import tensorflow as tf

import stoker
from stoker import vision

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--data", default="cifar10", help="a folder of CIFAR-10; by default it is downloaded")
parser.add_argument("--epochs", type=int, default=50)
parser.add_argument("--augment", action=argparse.BooleanOptionalAction, default=True, help="whiten, shift and flip")
parser.add_argument("--stall", action="store_true", help="sleep for 1 s before each of batches 10 to 19")
parser.add_argument("--image-data-generator", action="store_true", help="augment with Keras's generator")
parser.add_argument("--quick", action="store_true", help="a small model, for one epoch of 10,000 images")
options = parser.parse_args()
BATCH, FITTED_ON = 256, 1000 if options.quick else 50_000


class Stall(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if 10 <= batch < 20:
            time.sleep(1)


train, val = (stoker.open(options.data, split=split) for split in ("train", "test"))
train = train.take(10_000) if options.quick else train
stored, stored_val = (data.batch(len(data))[0] for data in (train, val))
mean = stored["image"].mean(axis=0, dtype=np.float32)

if options.image_data_generator:
    images, val_images = (stored["image"] - mean) / 128, (stored_val["image"] - mean) / 128
    moves = {"width_shift_range": 0.1, "height_shift_range": 0.1, "horizontal_flip": True, "vertical_flip": True}
    whiten = {"featurewise_center": True, "zca_whitening": True}
    generator = tf.keras.preprocessing.image.ImageDataGenerator(**whiten | moves if options.augment else {})
    if options.augment:
        generator.fit(images[:FITTED_ON])
    batches = generator.flow(images, stored["label"], batch_size=BATCH)
    val_batches = generator.standardize(val_images), stored_val["label"]
else:
    steps, moves = [vision.Normalize(mean.transpose(2, 0, 1) / 255, 128 / 255)], []
    if options.augment:
        shift = vision.RandomAffine(0, translate=(0.1, 0.1), subpixel=True, fill_mode="nearest")
        moves = [shift, vision.RandomHorizontalFlip(), vision.RandomVerticalFlip()]
        steps.append(vision.ZCAWhitening().fit(train.map(*steps)))  # validation data is whitened too
    batches = stoker.keras.feed(train.shuffle().map(steps[0], *moves, *steps[1:]).batch(BATCH))
    val_batches = stoker.keras.feed(val.map(*steps).batch(BATCH))

with tf.distribute.MirroredStrategy().scope():
    if options.quick:
        layers = keras.layers.Conv2D(8, 4, 4, activation="relu"), keras.layers.Flatten()
        model = keras.Sequential([keras.Input((32, 32, 3)), *layers, keras.layers.Dense(10, "softmax")])
    else:
        model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=10)
    model.compile(keras.optimizers.Adam(1e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
epochs, callbacks = 1 if options.quick else options.epochs, [Stall()] if options.stall else []
model.fit(batches, validation_data=val_batches, epochs=epochs, callbacks=callbacks, shuffle=False, verbose=2)
