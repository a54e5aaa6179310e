"""How many photos a second reach a GPU, and how many a model there learns from, for each way of feeding it.

python benchmarks/gpu.py CLASS_FOLDERS [--seconds S] [--rounds N] [--only RECIPE ...] [--models NAME ...]
"""

import argparse
import functools
import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time

import photos
import torch
from torchvision import datasets, io, models, transforms
from torchvision.transforms import v2

import stoker
import stoker.torch
from stoker.host.cores import available_cores

BATCH, SAMPLES, WARM_UP_S, DEVICE = 256, 500_000, 3, "cuda"


def nothing(folder):
    """One batch that is on the GPU already"""
    images = torch.randn(BATCH, *photos.SHAPE, device=DEVICE).contiguous(memory_format=torch.channels_last)
    yield from itertools.repeat((images, torch.zeros(BATCH, dtype=torch.long, device=DEVICE)))


def image_folder(kind, folder, workers, **how):
    data = datasets.ImageFolder(folder, **how)
    data.samples *= math.ceil(SAMPLES / len(data))
    for batch in kind(data, BATCH, shuffle=True, pin_memory=True, **workers):
        yield [each.to(DEVICE, non_blocking=True) for each in batch]


def classic():
    steps = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()
    return transforms.Compose([*steps, transforms.Normalize(photos.MEAN, photos.STD)])


def dataloader(folder):
    """DataLoader, Pillow, classic transforms"""
    return image_folder(torch.utils.data.DataLoader, folder, {"num_workers": available_cores()}, transform=classic())


def dataloader_v2(folder):
    """DataLoader, decode_image, v2; normalised on the GPU"""
    steps, decode = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]), io.decode_image
    how = {"transform": steps, "loader": functools.partial(decode, mode="RGB")}
    mean, std = (255 * torch.tensor(each, device=DEVICE)[:, None, None] for each in (photos.MEAN, photos.STD))
    for images, labels in image_folder(torch.utils.data.DataLoader, folder, {"num_workers": available_cores()}, **how):
        yield (images - mean) / std, labels


def drop_in(folder):
    """The drop-in, classic transforms"""
    return image_folder(stoker.torch.DataLoader, folder, {}, transform=classic())


def from_loader(data, on_gpu, **how):
    normalise = stoker.torch.Normalize(photos.MEAN, photos.STD, channels_last=True).to(DEVICE)
    data = data.repeat(math.ceil(SAMPLES / len(data))).shuffle().map(*photos.operators()[: 2 if on_gpu else 3])
    with stoker.Loader(data.batch(BATCH), device=DEVICE, **how) as loader:
        try:
            for batch in loader:
                yield normalise(batch["image"]) if on_gpu else batch["image"], batch["label"]
        finally:
            print(loader.explain(), file=sys.stderr)


def loader(folder):
    """Loader"""
    return from_loader(stoker.open(folder), on_gpu=False)


def loader_bytes(folder):
    """Loader; normalised on the GPU"""
    return from_loader(stoker.open(folder), on_gpu=True)


def loader_processes(folder):
    """The same with `processes=True`"""
    return from_loader(stoker.open(folder), on_gpu=True, processes=True)


def indexed(folder):
    """Loader, indexed; normalised on the GPU"""
    return from_loader(stoker.open(folder), on_gpu=True)


def cached(folder):
    """Loader, decoded cache; normalised on the GPU"""
    return from_loader(stoker.open(folder).cache(), on_gpu=True)


RECIPES = nothing, dataloader, dataloader_v2, drop_in, loader, loader_bytes, loader_processes, indexed, cached


def step_of(name):
    if name == "none":
        return lambda images, labels: None
    model = models.get_model(name).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)

    def step(images, labels):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            outputs = model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(outputs, labels)
        loss.backward()
        optimizer.step()

    step(*next(nothing(None)))
    return step


def rate(batches, step, seconds):
    torch.cuda.synchronize()
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        step(*next(batches))
        count += BATCH
    torch.cuda.synchronize()
    return count / (time.perf_counter() - began)


def measure(recipe, folder, steps, seconds):
    """The lightest work comes first, so that no later one begins with batches that piled up."""
    print(f"--- {recipe.__name__}", file=sys.stderr)
    os.environ["STOKER_SEEK_INDEX"] = "on" if recipe is indexed else "off"
    batches, rates = recipe(folder), []
    next(batches)
    for step in steps:
        rate(batches, step, WARM_UP_S if not rates else 1)
        rates.append(rate(batches, step, seconds))
    batches.close()
    print(*(f"{each:,.0f}" for each in rates), file=sys.stderr)
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", metavar="RECIPE")
    parser.add_argument("--models", nargs="+", default=["none", "resnet18", "resnet50"], help="the lightest first")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    subprocess.run([sys.executable, "-m", "stoker", "index", options.folder], check=True, stdout=sys.stderr)
    steps = list(map(step_of, options.models))
    rounds = {each: [] for each in RECIPES if each.__name__ in (options.only or [each.__name__])}
    for number in range(options.rounds):
        for recipe in reversed(rounds) if number % 2 else rounds:
            rounds[recipe].append(measure(recipe, options.folder, steps, options.seconds))
    print(f"| Images/s | {' | '.join(options.models)} |\n| --- |" + " ---: |" * len(steps))
    for recipe, rates in rounds.items():
        medians = (f"{statistics.median(each):,.0f}" for each in zip(*rates, strict=True))
        print(f"| {recipe.__doc__} | {' | '.join(medians)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["STOKER_CACHE"]:
        main()
