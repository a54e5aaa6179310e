"""How CPU time and peak memory grow when the data is ten times as large.

python benchmarks/growth.py [COUNT]

Each task runs in a fresh process, on 100 samples, on COUNT and on ten times COUNT. The first is taken from the others,
which leaves out imports.
"""

import io
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

STOKER = "-m", "stoker"
EPOCH = """
import sys, stoker
data = stoker.open(sys.argv[1]).split(0.1)[0].shuffle().map(stoker.vision.RandomCrop(8)).batch(256)
for _ in stoker.Loader(data, workers=0): pass
"""
STEPS = """
import sys, stoker
for _ in range(10 * int(sys.argv[1])): stoker.step()
"""


def tasks(count):
    return {
        "An epoch of class folders": ("-c", EPOCH, "files"),
        "An epoch of a manifest": ("-c", EPOCH, "list.csv"),
        "Unpacking a zip, and an epoch": ("-c", EPOCH, "files.zip"),
        "`stoker inspect`": (*STOKER, "inspect", "files"),
        "`stoker pack`": (*STOKER, "pack", "files", "packed"),
        "An epoch of the shards": ("-c", EPOCH, "packed"),
        "`stoker train`, one epoch": (*STOKER, "train", "files", "--model=linear", "--epochs=1", "--batch-size=64"),
        "`stoker profile`, ten steps for each": (*STOKER, "profile", "steps.py", str(count)),
    }


def make(folder, count):
    rng, rows = np.random.default_rng(0), ["image,label"]
    for number in range(count):
        (path := folder / "files" / f"c{number % 10}" / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(file := io.BytesIO(), "JPEG")
        path.write_bytes(file.getvalue())
        rows.append(f"{path.relative_to(folder)},{path.parent.name}")
    (folder / "list.csv").write_text("\n".join(rows))
    (folder / "steps.py").write_text(STEPS)
    subprocess.run([sys.executable, "-m", "zipfile", "-c", "files.zip", "files"], cwd=folder, check=True)


def costs(count):
    """CPU seconds and peak megabytes, by task."""
    found = {}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as os.environ["STOKER_CACHE"]:
        make(Path(folder), count)
        for title, arguments in tasks(count).items():
            with open(Path(folder, "log"), "w+") as log:
                child = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=log, stderr=log)
                _, status, used = os.wait4(child.pid, 0)
                if status:
                    log.seek(0)
                    shutil.copyfileobj(log, sys.stderr)
                    sys.exit(f"{title} failed.")
            found[title] = np.array([used.ru_utime + used.ru_stime, used.ru_maxrss / 1e3])
    return found


def main(count=10_000):
    costs(100)  # compiles the kernels
    base, usual, large = map(costs, (100, count, 10 * count))
    print(f"| Task | CPU s, {count:,} | {10 * count:,} | Ratio | MB, {count:,} | {10 * count:,} |")
    print("| --- |" + " ---: |" * 5)
    for title in base:
        (cpu, memory), (more_cpu, more_memory) = usual[title] - base[title], large[title] - base[title]
        print(f"| {title} | {cpu:.1f} | {more_cpu:.1f} | {more_cpu / cpu:.1f} | {memory:.0f} | {more_memory:.0f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
