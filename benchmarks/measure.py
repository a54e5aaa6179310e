"""Time one recipe in this process and print the figures as JSON. `run.py` starts it."""

import json
import os
import pkgutil
import sys
import time

import numpy as np
import psutil

WARM_UP_S, MEMORY_S = 1.5, 1.0


def family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds():
    return sum(sum(process.cpu_times()[:2]) for process in family())


def memory_bytes():
    """Proportional set size where the system has it, so that pages shared with workers count once."""
    infos = [process.memory_full_info() for process in family()]
    return sum(getattr(info, "pss", info.rss) for info in infos)


def check(batch, work):
    """Every recipe must give the same kind of thing."""
    images = np.asarray(batch.as_array() if hasattr(batch, "as_array") else batch)
    if images.shape != (work.BATCH, *work.SHAPE) or images.dtype != np.float32:
        sys.exit(f"gave {images.dtype} of shape {images.shape}")
    if not (abs(images.mean()) < 1 and 0.3 < images.std() < 5):
        sys.exit(f"gave values with mean {images.mean():.2f} and deviation {images.std():.2f}: not normalised")


def consume(batches, seconds, after_each=lambda: None):
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        next(batches)
        after_each()
        count += 1
    return count, elapsed


def main(work_name, recipe, folder, workers, seconds):
    work = pkgutil.resolve_name(work_name)
    batches = getattr(work, recipe)(folder, int(workers))
    check(next(batches), work)
    consume(batches, WARM_UP_S)
    cpu_before = cpu_seconds()
    count, elapsed = consume(batches, float(seconds))
    cpu, images = cpu_seconds() - cpu_before, count * work.BATCH
    sizes = []  # reading them is slow, so it has a stretch of its own
    consume(batches, MEMORY_S, lambda: sizes.append(memory_bytes()))
    print(json.dumps({"rate": images / elapsed, "per_cpu": images / cpu, "memory": max(sizes)}), flush=True)
    for child in family()[1:]:
        child.kill()
    os._exit(0)  # some peers hang or crash when they are torn down mid-epoch


if __name__ == "__main__":
    main(*sys.argv[1:])
