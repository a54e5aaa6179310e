"""The time to the first batch in a fresh process, and resident memory over 20 epochs.

python benchmarks/footprint.py DATA
"""

import statistics
import subprocess
import sys
import time

import psutil

EPOCHS, STARTS = 20, 5


def loader_for(path):
    import stoker
    from stoker import vision

    data = stoker.open(path)
    side = min(data[0]["image"].shape[:2])
    crop = vision.RandomCrop(side, padding=4) if side <= 64 else vision.RandomResizedCrop(224)
    return stoker.Loader(data.shuffle().map(crop, vision.RandomHorizontalFlip(), vision.Normalize(0.5, 0.25)).batch(64))


def first_batch_seconds(path):
    """From before the interpreter starts."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, __file__, path, "--first"], stdout=subprocess.PIPE) as child:
        if not child.stdout.readline():
            sys.exit("The loader failed.")
        return time.perf_counter() - start


def main(path):
    first_batch_seconds(path)  # compiles the kernels, if this is their first use
    times = [first_batch_seconds(path) for _ in range(STARTS)]
    print(f"First batch: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
    sizes = []
    with loader_for(path) as loader:
        for _ in range(EPOCHS):
            for _batch in loader:
                pass
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    print("Resident MB after each epoch:", *(f"{size:.0f}" for size in sizes))


if __name__ == "__main__":
    if sys.argv[2:] == ["--first"]:
        print(next(iter(loader_for(sys.argv[1])))["image"].shape, flush=True)
    else:
        main(sys.argv[1])
