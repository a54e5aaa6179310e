"""Documents for the tests of tokens, writers of their files, and plain readers of what comes out."""

import struct
from itertools import pairwise

import numpy as np

import stoker

WORDS = [f"w{n}" for n in range(50)]


def documents(lengths, first=1):
    """Documents in which no token comes twice, so that each token says where it is from."""
    edges = first + np.cumsum([0, *lengths])
    return [np.arange(start, stop) for start, stop in pairwise(edges)]


def dataset(lengths, first=1):
    return stoker.source([{"input_ids": each} for each in documents(lengths, first)])


def some_lengths(count, longest=40, seed=0):
    return np.random.default_rng(seed).integers(1, longest + 1, count).tolist()


def megatron(prefix, docs, dtype="uint16"):
    """Write a pair. A document is an array, or a list of them for several sequences."""
    docs = [each if isinstance(each, list) else [each] for each in docs]
    sequences = [np.asarray(each, dtype) for doc in docs for each in doc]
    prefix.with_suffix(".bin").write_bytes(b"".join(each.tobytes() for each in sequences))
    return megatron_index(prefix, list(map(len, sequences)), np.cumsum([0, *map(len, docs)]), dtype)


def megatron_index(prefix, lengths, edges, dtype):
    lengths, code = np.array(lengths, np.int64), {"uint8": 1, "int32": 4, "int64": 5, "uint16": 8}[dtype]
    offsets = (lengths.cumsum() - lengths) * np.dtype(dtype).itemsize
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(edges))
    arrays = lengths.astype("<i4"), offsets.astype("<i8"), np.array(edges, "<i8")
    prefix.with_suffix(".idx").write_bytes(head + b"".join(each.tobytes() for each in arrays))
    return prefix.with_suffix(".bin")


def pieces_in(batches, field="input_ids"):
    """Each row as the list of its pieces. It checks the positions and segments on the way."""
    rows = []
    for batch in batches:
        arrays = (np.atleast_2d(batch[name]) for name in (field, "position_ids", "segment_ids"))
        for values, positions, segments in zip(*arrays, strict=True):
            counts = np.bincount(segments)[1:].tolist()
            padding = [0] * (len(segments) - sum(counts))
            assert all(counts)
            assert segments.tolist() == [n for n, count in enumerate(counts, 1) for _ in range(count)] + padding
            assert positions.tolist() == [k for count in counts for k in range(count)] + padding
            rows.append([values[segments == n + 1].tolist() for n in range(len(counts))])
    return rows


def tokens_in(batches):
    """The tokens of rows or buckets in order, without the padding."""
    masked = (each["input_ids"][each.get("segment_ids", each.get("attention_mask")) > 0] for each in batches)
    return [token for tokens in masked for token in tokens.tolist()]


def tokenizer(words=WORDS, start=False):
    """A tokenizer of whole words: <unk> is 0, <s> 1, </s> 2, and the words follow."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    vocabulary = {word: n for n, word in enumerate(["<unk>", "<s>", "</s>", *words])}
    made = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made.add_special_tokens(["<s>", "</s>"])
    if start:
        made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return made


def texts(count, longest=12, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(WORDS[n] for n in rng.integers(0, 50, length)) for length in some_lengths(count, longest, seed)]
