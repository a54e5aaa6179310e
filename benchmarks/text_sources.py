"""Read text and token ids in order, in batches of 256, and print each reader's rate and memory.

python benchmarks/text_sources.py TEXT_FILE... [--mb 200]

The words of the files are drawn into documents. Each reader runs in a fresh process, with its imports done before the
clock starts, and makes one pass with nothing cached. All give lists of Python strings, or arrays of ids.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas  # noqa: F401  # PyArrow would import it while the clock runs
import psutil
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import zstandard

BATCH = 256
FILES = ["a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.parquet", "large.parquet", "a.arrow", "ids.parquet"]


def write(folder, sources, size):
    rng = np.random.default_rng(0)
    words = np.array(" ".join(Path(each).read_text() for each in sources).split(), object)
    lengths = rng.lognormal(5.8, 0.9, size // 3000).astype(int) + 1
    starts = rng.integers(len(words), size=len(lengths))
    texts = [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]
    table = pa.table({"id": range(len(texts)), "text": texts})
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in table.to_pylist()).encode()
    (folder / "a.jsonl").write_bytes(lines)
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines, 1))
    (folder / "a.jsonl.zst").write_bytes(zstandard.compress(lines))
    pq.write_table(table, folder / "a.parquet", row_group_size=1000)
    with pa.ipc.new_stream(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table, 1000)
    ids = pa.ListArray.from_arrays(
        np.append(0, np.cumsum(lengths)), rng.integers(50_000, size=lengths.sum(), dtype="i4")
    )
    pq.write_table(pa.table({"id": table["id"], "ids": ids}), folder / "ids.parquet", row_group_size=1000)


def write_large(folder):
    """Writes five times the text as a single row group."""
    table = pa.concat_tables([pq.read_table(folder / "a.parquet")] * 5)
    pq.write_table(table, folder / "large.parquet", row_group_size=len(table), write_batch_size=128)


def stoker(path, field, **options):
    import stoker

    def read(path):
        data = stoker.open(path, **options).batch(BATCH, pad=0)
        return (batch[field] for batch in stoker.Loader(data))

    (small := path.with_name("small.jsonl")).write_text(json.dumps({field: "a"}))
    list(read(small))  # loads the compiled kernels
    return lambda: read(path)


def stoker_indexed(path, field):
    return stoker(path, field, indexed=True)


def datasets(path, field):
    import datasets

    def read():
        if path.suffix == ".arrow":
            data = datasets.Dataset.from_file(str(path))
        else:
            maker = datasets.IterableDataset.from_parquet if path.suffix == ".parquet" else from_json
            data = maker(str(path))
        return (batch[field] for batch in data.with_format("numpy" if field == "ids" else None).iter(BATCH))

    def from_json(name):
        return datasets.io.json.JsonDatasetReader(name, streaming=True).read()

    import datasets.io.json

    return read


def pyarrow_alone(path, field):
    def read():
        if path.suffix == ".parquet":
            batches = pq.ParquetFile(path).iter_batches(BATCH)
        elif path.suffix == ".arrow":
            batches = pa.ipc.open_stream(pa.memory_map(str(path)))
        else:
            batches = pyarrow.json.open_json(pa.input_stream(path))
        for batch in batches:
            batch["id"].to_numpy()
            yield batch[field].to_numpy(zero_copy_only=False) if field == "ids" else batch[field].to_pylist()

    return read


READERS = {each.__name__: each for each in (stoker, stoker_indexed, datasets, pyarrow_alone)}


def measure(reader, path):
    read, process = READERS[reader](path, "ids" if path.name.startswith("ids") else "text"), psutil.Process()

    def own_memory():
        return (info := process.memory_info()).rss - info.shared

    before, began, rows, most = own_memory(), time.perf_counter(), 0, 0
    for number, batch in enumerate(read()):
        rows, most = rows + len(batch), most if number % 8 else max(most, own_memory())
    print(json.dumps([rows, time.perf_counter() - began, most - before]), flush=True)
    os._exit(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs="+", metavar="TEXT_FILE")
    parser.add_argument("--mb", type=int, default=200, help="of text, roughly")
    parser.add_argument("--files", nargs="+", default=FILES, choices=FILES)
    parser.add_argument("--readers", nargs="+", default=list(READERS), choices=READERS)
    parser.add_argument("--folder", type=Path, help="where the files are kept for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.folder or Path(scratch)).mkdir(exist_ok=True)
        if not (folder / FILES[-1]).exists():
            write(folder, options.texts, options.mb << 20)
        if "large.parquet" in options.files and not (folder / "large.parquet").exists():
            write_large(folder)
        print("file, reader: thousand documents a second; MB of memory gained")
        for name in options.files:
            counts = set()
            for reader in options.readers:
                if reader == "stoker_indexed" and not name.endswith((".gz", ".zst")):
                    continue
                cache = tempfile.mkdtemp(dir=scratch)
                environment = os.environ | {"STOKER_CACHE": cache, "HF_DATASETS_CACHE": cache, "HF_HUB_OFFLINE": "1"}
                command = [sys.executable, __file__, "--measure", reader, folder / name]
                rows, seconds, memory = json.loads(subprocess.check_output(command, env=environment))
                counts.add(rows)
                print(f"{name}, {reader}: {rows / seconds / 1000:,.0f}; {memory / 1e6:,.0f}", flush=True)
            assert len(counts) == 1, f"the readers of {name} disagree on its rows: {counts}"


if __name__ == "__main__":
    measure(sys.argv[2], Path(sys.argv[3])) if sys.argv[1:2] == ["--measure"] else main()
