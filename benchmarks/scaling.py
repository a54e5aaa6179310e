"""What cannot run in parallel, and the ceilings that follow from it for machines with more cores.

python benchmarks/scaling.py CLASS_FOLDERS

py-spy looks at the process from outside, and counts the moments at which each thread holds the GIL.
"""

import collections
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import photos

BATCH, SECONDS, LOOKS_PER_S = 256, 15, 1000
CORES = 16, 64


def measure(batches):
    for _ in range(4):
        next(batches)
    with tempfile.NamedTemporaryFile("r") as stacks:
        spy = [Path(sys.executable).with_name("py-spy"), "record", "--pid", str(os.getpid()), "--nonblocking", "--idle"]
        spy += ["--threads", "--format", "raw", "--rate", str(LOOKS_PER_S), "--duration", str(SECONDS)]
        looking = subprocess.Popen([*spy, "--gil", "--output", stacks.name], stdout=subprocess.PIPE, text=True)
        began, cpu, count = time.perf_counter(), time.process_time(), 0
        while looking.poll() is None:
            next(batches)
            count += 1
        share_seen, cpu = SECONDS / (time.perf_counter() - began), time.process_time() - cpu
        held = collections.Counter()
        for line in Path(stacks.name).read_text().splitlines():
            held["worker" if "_work (" in line else "loop"] += int(line.rpartition(" ")[2]) / LOOKS_PER_S / share_seen
        words = looking.stdout.read().split()
    # A look fails when the stack changes under it, and so only at a thread that holds the GIL.
    failed = int(words[words.index("Errors:") + 1]) / LOOKS_PER_S / share_seen
    return cpu / count / BATCH, (held["worker"] + failed) / count / BATCH, held["loop"] / count


def main(folder):
    import stoker

    subprocess.run([sys.executable, "-m", "stoker", "index", folder], check=True, stdout=sys.stderr)
    ceilings = " | ".join(f"{cores} cores, images/s" for cores in CORES)
    print(f"| Photos | CPU, µs each | GIL in workers, µs each | GIL elsewhere, µs a batch | {ceilings} |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for title, data in {"Indexed": stoker.open(folder), "Decoded cache": stoker.open(folder).cache()}.items():
        batches = photos.batches_of(data.repeat(100).shuffle().map(*photos.operators()), 1, BATCH)
        cpu, each, per_batch = measure(batches)
        batches.close()
        rates = " | ".join(f"{min(cores / cpu, 1 / (each + per_batch / BATCH)):,.0f}" for cores in CORES)
        print(f"| {title} | {cpu * 1e6:,.0f} | {each * 1e6:.1f} | {per_batch * 1e6:,.0f} | {rates} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["STOKER_CACHE"]:
        main(sys.argv[1])
