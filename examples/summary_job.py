"""AlexNet on CIFAR-10, with monitors, and the loss and an input image of every step for TensorBoard."""

import argparse

import torch
from torch import nn

import stoker
from stoker import vision
from stoker.train import Callback, LossMonitor, TimeMonitor, Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="cifar10", help="a folder of CIFAR-10; by default it is downloaded")
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--out", default="runs/summary-job")
parser.add_argument("--resume", action="store_true")
parser.add_argument("--quick", action="store_true", help="three steps")
options = parser.parse_args()


class EveryStep(Callback):
    def __enter__(self):
        print(f"Recording. Look with: tensorboard --logdir {options.out}")

    def __exit__(self, *exception):
        print("Recording ended.")

    def on_step_end(self, run):
        run.summary.scalar("every_step/loss", run.loss, run.step)
        run.summary.image("every_step/input", run.inputs[0], run.step)


def convolution(inputs, outputs, kernel, stride=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, 0 if stride > 1 else "same", bias=False), nn.ReLU()


torch.manual_seed(0)
model = nn.Sequential(
    *(*convolution(3, 96, 11, stride=4), nn.MaxPool2d(3, 2)),
    *(*convolution(96, 256, 5), nn.MaxPool2d(3, 2)),
    *(*convolution(256, 384, 3), *convolution(384, 384, 3), *convolution(384, 256, 3), nn.MaxPool2d(3, 2)),
    *(nn.Flatten(), nn.Linear(256 * 6 * 6, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 10)),
)
for weights in model.parameters():
    nn.init.trunc_normal_(weights, std=0.02, a=-0.04, b=0.04)

train, test = (stoker.open(options.data, split=split) for split in ("train", "test"))
train, test, epochs = (train.take(96), test.take(32), 1) if options.quick else (train, test, options.epochs)
steps = vision.Resize(227), vision.Normalize((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))
moves = vision.RandomCrop(32, padding=4), vision.RandomHorizontalFlip()
train = train.shuffle().map(*moves, *steps).batch(32, drop_last=True)  # the shuffle moves indices, not pixels

optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [int(0.8 * epochs * len(stoker.Loader(train)))])
callbacks = [TimeMonitor(), LossMonitor(), EveryStep()]
trainer = Trainer(model, nn.CrossEntropyLoss(), optimizer, schedule, callbacks=callbacks, out=options.out)
trainer.fit(train, epochs=epochs, resume=options.resume)
print("test:", trainer.evaluate(test.map(*steps).batch(32)))
