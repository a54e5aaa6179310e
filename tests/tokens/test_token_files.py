"""Flat files of tokens, and Megatron's pairs."""

import json
import struct

import fsspec
import numpy as np
import pytest
from documents import documents, megatron, megatron_index, pieces_in, some_lengths, tokens_in
from support import epoch, plain, real

import stoker
from stoker.storage.cache import cache_folder

UINT16 = {"dtypes": {"input_ids": "uint16"}}


def listed(data):
    return [doc["input_ids"].tolist() for doc in data]


def test_pairs_that_megatron_wrote():
    folder = real("text") / "tokens"
    chapters, paragraphs = (listed(stoker.open(folder / name)) for name in ("moby-uint16", "moby-int32-paragraphs.idx"))
    assert (len(chapters), [len(each) for each in chapters[:3]], sum(map(sum, chapters))) == (
        12,
        [2864, 1927, 7906],
        124_702_372,
    )
    assert (len(paragraphs), sum(map(len, paragraphs)), sum(map(sum, paragraphs))) == (4, 2908, 13_639_051)
    assert sum(tokens_in(epoch(stoker.open(folder).shuffle().pack(512).batch(8)))) == 124_702_372 + 13_639_051


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_a_document_may_have_any_number_of_sequences(dtype, tmp_path):
    megatron(tmp_path / "a", [[[1, 2], [3]], [], [[], [60000]]], dtype)
    megatron(tmp_path / "b", [[[7]]], dtype)
    for path in (tmp_path, tmp_path / "*", tmp_path / "*.bin", [tmp_path / "a.bin", tmp_path / "b"]):
        assert listed(data := stoker.open(path)) == [[1, 2, 3], [], [60000], [7]]
        assert tokens_in(data.pack(3)) == [1, 2, 3, 60000, 7]
    assert data[0]["input_ids"].dtype == np.int64


def test_flat_files_with_and_without_a_header(tmp_path):
    tokens = np.array([5, 6, 9, 7, 9, 65535], np.uint16)
    tokens.tofile(tmp_path / "train.bin")
    tokens[:2].tofile(tmp_path / "val.bin")
    assert listed(stoker.open(tmp_path, **UINT16)) == [tokens.tolist()]
    assert listed(stoker.open(tmp_path, split="val", **UINT16)) == [[5, 6]]
    assert listed(stoker.open(tmp_path / "train.bin", eos=9, **UINT16)) == [[5, 6, 9], [7, 9], [65535]]
    assert listed(stoker.open(tmp_path / "train.bin", shapes={"input_ids": 4}, **UINT16)) == [[5, 6, 9, 7], [9, 65535]]
    np.save(tmp_path / "flat.npy", tokens.astype(">i4"))
    np.save(tmp_path / "rows.npy", tokens.reshape(2, 3))
    (tmp_path / "llmc.bin").write_bytes(struct.pack("<3i", 20240520, 1, 6).ljust(1024, b"\0") + tokens.tobytes())
    assert listed(stoker.open(tmp_path / "rows.npy", **UINT16)) == tokens.reshape(2, 3).tolist()
    for name in ("flat.npy", "llmc.bin"):
        assert tokens_in(stoker.open(tmp_path / name).pack(4)) == tokens.tolist()
    for path in (tmp_path / "train.bin", tmp_path):
        with pytest.raises(stoker.StokerError, match=r'dtypes={"input_ids": "uint16"}'):
            stoker.open(path)


def test_a_shuffled_flat_file_gives_other_windows_in_each_epoch(tmp_path):
    np.arange(1, 5001, dtype=np.uint16).tofile(path := tmp_path / "train.bin")
    with stoker.Loader(stoker.open(path, **UINT16).shuffle().pack(64).batch(8)) as loader:
        epochs = [list(loader) for _ in range(3)]
    starts = [[row[0][0] for row in pieces_in(batches)] for batches in epochs]
    assert all(sorted(tokens_in(batches)) == list(range(1, 5001)) for batches in epochs)
    assert starts[0] != sorted(starts[0])
    assert len(set(map(frozenset, starts))) > 1


@pytest.mark.parametrize(("written", "read"), [("uint32", "uint16"), ("uint16", "uint32")])
def test_a_wrong_type_is_noticed(written, read, tmp_path):
    np.random.default_rng(0).integers(0, 50000, 1000).astype(written).tofile(path := tmp_path / "a.bin")
    with pytest.warns(stoker.StokerWarning, match=f"is read as {read}, but"):
        stoker.open(path, dtypes={"input_ids": read})


def test_offsets_and_counts_pass_32_bits(tmp_path):
    lengths = [2**31 - 1, 2**31 - 1, 2**31 - 1, 3]
    with (path := megatron_index(tmp_path / "a", lengths, [0, 2, 3, 4], "uint16")).open("wb") as file:
        file.seek(2 * sum(lengths[:3]))  # the rest is a hole, which takes no room
        file.write(np.array([7, 8, 9], np.uint16).tobytes())
    assert stoker.open(path)[2]["input_ids"].tolist() == [7, 8, 9]
    rows = stoker.open(path).pack(1024)
    assert len(rows) == 3 * 2**21
    assert pieces_in([rows[-1]])[0][1] == [7, 8, 9]
    path.with_suffix(".idx").unlink()
    flat = stoker.open(path, **UINT16)
    assert flat.pack(1024)[-1]["input_ids"][-3:].tolist() == [7, 8, 9]
    with pytest.raises(stoker.StokerError, match="Call pack straight on it"):
        flat[0]


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bin", lambda data: data[:-2], "describes 12 bytes of tokens, and the .bin has 10"),
        (".bin", lambda data: data[:-1], "no whole number"),
        (".idx", lambda data: data[:-8], "where its header says"),
        (".idx", lambda data: data[:20], "cut off"),
        (".idx", lambda data: data[:17] + b"\7" + data[18:], "type 7"),
        (".idx", lambda data: data[:34] + b"\5" + data[35:], "do not lie end to end"),
        (".idx", lambda data: data[:-16] + b"\11" + data[-15:], "do not follow each other"),
    ],
)
def test_a_damaged_pair_is_refused(suffix, damage, message, tmp_path):
    path = megatron(tmp_path / "a", documents([2, 4])).with_suffix(suffix)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"a.idx: .*{message}"):
        stoker.open(path)


def test_a_file_that_shrinks_is_an_error(tmp_path):
    data = stoker.open(path := megatron(tmp_path / "a", documents([2, 4]))).pack(8)
    path.write_bytes(b"12")
    with pytest.raises(OSError, match=r"a.bin failed: it has become shorter"):
        epoch(data, on_error="skip")


def test_a_large_index_is_kept_and_follows_its_files(tmp_path, monkeypatch, command):
    monkeypatch.setattr("stoker.sources.tokens.files._MOST_UNKEPT_BYTES", 0)
    monkeypatch.setattr("stoker.storage.tokens._MOST_OFFSETS", 0)
    monkeypatch.setattr("stoker.formats.tokens._AT_ONCE", 7)
    for seed in range(2):
        path = megatron(tmp_path / "a", docs := documents(some_lengths(100, seed=seed)))
        assert f"{sum(map(len, docs)):,} tokens in 100 documents" in command("index", path)
        kept = list((cache_folder() / "indexes").iterdir())
        assert len(kept) == seed + 1
        assert listed(stoker.open(path)) == [each.tolist() for each in docs]
    for index in kept:
        index.write_bytes(index.read_bytes()[:-4] + b"\1\1\0\0")
    assert listed(stoker.open(path)) == [each.tolist() for each in docs]


@pytest.mark.parametrize("local_copy", [False, True])
def test_remote_files_give_the_same_and_a_rank_fetches_only_its_rows(local_copy, tmp_path, monkeypatch):
    from stoker.storage.remote.client import Remote

    path = megatron(tmp_path / "a", documents(some_lengths(100)))
    for suffix in (".bin", ".idx"):
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/a{suffix}", path.with_suffix(suffix).read_bytes())
    remote, local = (
        stoker.open(each, local_copy=local_copy).shuffle().pack(32).batch(2)
        for each in (f"memory://{tmp_path.name}", path)
    )
    read, sizes = Remote.read, []
    monkeypatch.setattr(
        Remote, "read", lambda self, url, start, end: sizes.append(end - start) or read(self, url, start, end)
    )
    batches = epoch(remote, rank=1, world_size=3, workers=0)
    assert plain(batches) == plain(epoch(local, rank=1, world_size=3))
    assert sum(sizes) == (0 if local_copy else 2 * len(tokens_in(batches)))


def test_inspect_gives_tokens_lengths_and_padding(tmp_path, command):
    path = megatron(tmp_path / "a", documents([2, 5, 9]))
    tokens = json.loads(command("inspect", path, "--json", "--length", 8))["splits"]["train"]["tokens"]
    assert (tokens["tokens"], tokens["lengths"]) == (16, {"min": 2, "median": 5, "max": 9})
    assert (tokens["longer"], tokens["lost_by_cutting"], tokens["rows"]) == (1, 1, {"concat": 2, "best_fit": 2})
    assert tokens["padding"]["fixed"] == 9 / 24
    path.with_suffix(".idx").unlink()
    assert "16 in 1 document" in command("inspect", path, "--dtype", "input_ids=uint16")
