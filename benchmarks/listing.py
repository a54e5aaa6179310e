"""Open a folder of ImageNet's size, made of hard links to a few photos: memory, the first batch, and resuming.

python benchmarks/listing.py CLASS_FOLDERS
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

CLASSES, EACH, BATCH = 1000, 1300, 256


def make(photos, root):
    originals = [shutil.copy(path, root) for path in sorted(Path(photos).glob("*/*"))]
    for label in range(CLASSES):
        (folder := root / "train" / f"n{label:08}").mkdir(parents=True)
        for n in range(EACH):
            os.link(originals[(label * EACH + n) % len(originals)], f"{folder}/{folder.name}_{n:05}.JPEG")


def child(folder):
    import photos

    import stoker

    opener, before = stoker.open, psutil.Process().memory_info().rss
    began, data = time.perf_counter(), opener(folder)
    figures = {"open_s": time.perf_counter() - began, "listing_mb": (psutil.Process().memory_info().rss - before) / 1e6}
    loader = stoker.Loader(data.shuffle().map(*photos.operators()).batch(BATCH))
    next(batches := iter(loader))
    print(flush=True)
    state = loader.state_dict() | {"cursor": [max(0, len(data) - 9 * BATCH)]}
    batches.close()
    began = time.perf_counter()
    loader.load_state_dict(state)
    figures["load_state_s"] = time.perf_counter() - began
    next(iter(loader))
    print(json.dumps(figures | {"resumed_batch_s": time.perf_counter() - began}))


def run(title, folder):
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, __file__, "--child", folder], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        figures = {"first_batch_s": time.perf_counter() - began} | json.loads(process.stdout.readline())
    print(f"{title}:", ", ".join(f"{name} {value:.3f}" for name, value in figures.items()))


if __name__ == "__main__":
    if sys.argv[1] == "--child":
        sys.exit(child(sys.argv[2]))
    with tempfile.TemporaryDirectory() as root:
        os.environ["STOKER_CACHE"] = f"{root}/cache"
        make(sys.argv[1], Path(root))
        time.sleep(4)  # a listing is kept only of folders that have settled
        run("The photos alone", sys.argv[1])
        for title in ["Listing anew", *["Listing cached"] * 3]:
            run(title, f"{root}/train")
