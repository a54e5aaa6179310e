"""Feeding a language model: packed rows, tokenising, and 100 million documents.

python benchmarks/tokens.py [--text FOLDER] [--work packed tokenising many-documents]

Each figure is from a fresh process. The tokenizer is GPT-2's, from the Hugging Face Hub.
"""

import argparse
import json
import os
import resource
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from itertools import chain, count, pairwise
from pathlib import Path

import numpy as np

ROWS = ["packed", "tokenising", "many-documents"]
TOKENIZER, EOS, LENGTH, BATCH = "openai-community/gpt2", 50256, 2048, 8
TOKENS, CHARACTERS, DOCUMENTS = 30_000_000, 12_000_000, 100_000_000
WARM_UP_S, SECONDS = 1.5, 1.0


def texts_in(folder):
    """A document for each line of JSON, and for each other file."""
    paths = Path(os.__file__).parent.glob("*.py") if folder is None else Path(folder).rglob("*")
    texts = []
    for path in sorted(path for path in paths if path.suffix in (".jsonl", ".txt", ".py")):
        with path.open(encoding="utf-8") as file:
            texts += [json.loads(line)["text"] for line in file] if path.suffix == ".jsonl" else [file.read()]
    return texts


def write_index(path, lengths):
    """Megatron's index of documents of uint16."""
    with path.open("wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1))
        lengths.astype("<i4", copy=False).tofile(file)
        start = 0
        for part in np.array_split(lengths, 100):
            (start + 2 * (part.cumsum(dtype="<i8") - part)).tofile(file)
            start += 2 * int(part.sum(dtype=np.int64))
        for first in range(0, len(lengths) + 1, 1 << 20):
            np.arange(first, min(first + (1 << 20), len(lengths) + 1), dtype="<i8").tofile(file)


def prepare(folder, text, has_many):
    from tokenizers import Tokenizer

    texts, tokenizer = texts_in(text), Tokenizer.from_pretrained(TOKENIZER)
    tokenizer.save(str(folder / "tokenizer.json"))
    with (folder / "text.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": each}) + "\n" for each in texts * -(-CHARACTERS // sum(map(len, texts))))
    documents = [np.array([*each.ids, EOS], np.uint16) for each in tokenizer.encode_batch_fast(texts)]
    lengths = np.array([len(each) for each in documents], np.int32)
    copies = -(-TOKENS // int(lengths.sum()))
    np.concatenate(documents * copies).tofile(folder / "tokens.bin")
    write_index(folder / "tokens.idx", np.tile(lengths, copies))
    if has_many:
        lengths = lengths[np.random.default_rng(0).integers(len(lengths), size=DOCUMENTS, dtype=np.int32)]
        write_index(folder / "many.idx", lengths)
        with (folder / "many.bin").open("wb") as file:
            file.truncate(2 * int(lengths.sum(dtype=np.int64)))  # a hole, which takes no room


def ours(folder, strategy):
    import stoker

    loader = stoker.Loader(stoker.open(folder / "tokens.bin").shuffle().pack(LENGTH, strategy).batch(BATCH, True))
    return (batch["input_ids"] for _ in count() for batch in loader)


def nanogpt(folder, maps_anew):
    """Random windows and their targets, as in its `get_batch`."""
    rng, data = np.random.default_rng(0), None
    while True:
        if maps_anew or data is None:
            data = np.memmap(folder / "tokens.bin", np.uint16, "r")
        starts = rng.integers(len(data) - LENGTH, size=BATCH)
        inputs = np.stack([data[start : start + LENGTH].astype(np.int64) for start in starts])
        np.stack([data[start + 1 : start + 1 + LENGTH].astype(np.int64) for start in starts])
        yield inputs


def grains(folder, strategy):
    """Without reader threads, as its guide advises for data in memory."""
    import grain

    tokens = np.asarray(np.memmap(folder / "tokens.bin", np.uint16, "r"))
    edges = [0, *(np.flatnonzero(tokens == EOS) + 1).tolist()]
    if strategy == "best_fit":  # it refuses a document that is longer than a row
        edges = [*chain.from_iterable(range(start, end, LENGTH) for start, end in pairwise(edges)), edges[-1]]
    data = grain.MapDataset.source(list(pairwise(edges))).shuffle(0).repeat()
    data = data.map(lambda span: {"input_ids": tokens[span[0] : span[1]].astype(np.int64)})
    data, lengths = data.to_iter_dataset(grain.ReadOptions(0, 0)), {"input_ids": LENGTH}
    if strategy == "concat":
        data = grain.experimental.ConcatThenSplitIterDataset(data, length_struct=lengths)
    else:
        data = grain.experimental.BestFitPackIterDataset(data, length_struct=lengths, num_packing_bins=128)
    return (batch["input_ids"] for batch in data.batch(BATCH))


PACKERS = {
    "Stoker, concat": (ours, "concat"),
    "Stoker, best_fit": (ours, "best_fit"),
    "Grain, concatenate and split": (grains, "concat"),
    "Grain, best fit in 128 bins": (grains, "best_fit"),
    "nanoGPT, mapping the file for each batch": (nanogpt, True),
    "nanoGPT, with the file kept mapped": (nanogpt, False),
}


def packed(folder, name):
    make, argument = PACKERS[name]
    batches = make(folder, argument)
    first = next(batches)
    assert (first.shape, first.dtype) == ((BATCH, LENGTH), np.int64)
    for seconds in (WARM_UP_S, SECONDS):
        start, cpu, rows = time.perf_counter(), time.process_time(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            rows += len(next(batches))
    return rows / elapsed, rows / (time.process_time() - cpu)


def tokenising(folder, name):
    """Stoker goes from the file to its cache. The tokenizer alone has the texts in memory, and keeps nothing."""
    from tokenizers import Tokenizer

    import stoker

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if name == "Stoker":
        step = stoker.text.Tokenize(tokenizer, eos=EOS)
        stoker.open(folder / "text.jsonl")[0]  # imports, and loads the kernels
        with tempfile.TemporaryDirectory() as os.environ["STOKER_CACHE"]:
            start = time.perf_counter()
            tokens = len(stoker.open(folder / "text.jsonl").map(step).pack(LENGTH)) * LENGTH
            return [tokens / (time.perf_counter() - start)]
    texts, tokens = [json.loads(line)["text"] for line in (folder / "text.jsonl").open()], 0
    start = time.perf_counter()
    for first in range(0, len(texts), 1000):
        tokens += sum(len(each.ids) + 1 for each in tokenizer.encode_batch_fast(texts[first : first + 1000]))
    return [tokens / (time.perf_counter() - start)]


def many_documents(folder, name):
    """From before the import to the first batch. A resume is at nine tenths of the fourth epoch."""
    start = time.perf_counter()
    import stoker

    data, (way, _, is_resumed) = stoker.open(folder / "many.bin").shuffle(), name.partition(", ")
    if way != "indexing":
        data = data.bucket(16384, long="split") if way == "bucket" else data.pack(LENGTH, way).batch(BATCH)
        loader = stoker.Loader(data, rank=3, world_size=8)
        if is_resumed:
            position = len(loader) * 9 // 10 * 8 * (1 if way == "bucket" else BATCH)
            loader.load_state_dict(loader.state_dict() | {"epoch": 3, "cursor": [position]})
        next(iter(loader))
    return time.perf_counter() - start, peak_bytes() / 1e6


def peak_bytes():
    """Linux's `getrusage` would count the parent's memory too."""
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measured(work, names, folder, rounds):
    """The median of each figure, by name."""
    runs = {name: [] for name in names}
    for turn in range(rounds):
        for name in list(names)[:: -1 if turn % 2 else 1]:
            command = [sys.executable, __file__, "--measure", work.__name__, folder, name]
            environment = os.environ | {"STOKER_CACHE": str(folder / "cache"), "STOKER_COMPILE": "wait"}
            printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment, check=True).stdout
            runs[name].append(json.loads(printed.splitlines()[-1]))
    return {name: [statistics.median(each) for each in zip(*figures, strict=True)] for name, figures in runs.items()}


def compare(rows, rounds, text):
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name), text, "many-documents" in rows)
        if "packed" in rows:
            results = measured(packed, PACKERS, folder, rounds)
            print(f"\nShuffled rows of {LENGTH:,} tokens in batches of {BATCH}, median of {rounds} rounds.\n")
            print("| Loader | Rows/s | Rows per CPU-second | Stoker's lead |\n| --- | ---: | ---: | ---: |")
            for title, (rate, per_cpu) in results.items():
                own = results["Stoker, best_fit" if PACKERS[title][1] == "best_fit" else "Stoker, concat"][0]
                print(f"| {title} | {rate:,.0f} | {per_cpu:,.0f} | {own / rate:.2f}x |")
        if "tokenising" in rows:
            [own], [alone] = measured(tokenising, ["Stoker", "alone"], folder, rounds).values()
            print(
                f"\nTokenising: {own:,.0f} tokens/s, which is {own / alone:.0%} of the tokenizer alone ({alone:,.0f})."
            )
        if "many-documents" in rows:
            results = measured(many_documents, ["indexing"], folder, 1)
            names = [way + resumed for way in ("concat", "best_fit", "bucket") for resumed in ("", ", resumed")]
            results |= measured(many_documents, names, folder, rounds)
            print(f"\nThe first batch of {DOCUMENTS:,} documents.\n")
            print("| Work | Seconds | Peak memory, MB |\n| --- | ---: | ---: |")
            for title, (seconds, megabytes) in results.items():
                print(f"| {title} | {seconds:.1f} | {megabytes:,.0f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(globals()[sys.argv[2]](Path(sys.argv[3]), sys.argv[4])))
        sys.exit()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", help="a folder of JSON Lines and text files; default: Python's own source")
    parser.add_argument("--work", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    compare(options.work, options.rounds, options.text)
