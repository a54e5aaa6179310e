import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np
from keras import layers

model = keras.Sequential(
    [layers.Conv2D(32, 3, activation="relu"), layers.Conv2D(64, 3), layers.Flatten(), layers.Dense(10)]
)
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
images, labels = np.random.rand(2560, 28, 28, 1).astype("float32"), np.random.randint(10, size=2560)
model.fit(images, labels, batch_size=64, epochs=2, validation_split=0.1)
