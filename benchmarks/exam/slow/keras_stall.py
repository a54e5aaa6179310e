import os
import time

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import numpy as np


class Upload(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if 10 <= batch < 20:
            time.sleep(0.25)


model = keras.Sequential(
    [keras.layers.Conv2D(16, 3, activation="relu"), keras.layers.Flatten(), keras.layers.Dense(10)]
)
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
images, labels = np.random.rand(2560, 32, 32, 3).astype("float32"), np.random.randint(10, size=2560)
model.fit(images, labels, batch_size=64, epochs=2, callbacks=[Upload()], verbose=0)
