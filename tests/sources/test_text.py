"""JSON Lines and text: their documents, their indexes, and the layouts that they come in."""

import gzip
import json
import os
import pickle
import random
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import zstandard
from shards import quietly
from support import ROOT, epoch

import stoker
from stoker.data.cache.fingerprint import fingerprint
from stoker.errors import DataError, SampleError, StokerWarning, UsageError
from stoker.formats import documents
from stoker.sources.text import index, source
from stoker.storage import pieces

PACK = {".gz": lambda data: gzip.compress(data, mtime=0), ".zst": zstandard.compress}
ENDINGS = ["", ".gz", ".zst"]


@pytest.fixture(autouse=True)
def in_miniature(monkeypatch):
    """Makes a file of a few kilobytes take the paths of a large one."""
    monkeypatch.setattr(documents, "_BLOCK_BYTES", 64)
    monkeypatch.setattr(source, "_PIECE_BYTES", 100)
    monkeypatch.setattr(pieces, "HELD_BYTES", 4 * pieces._LEAST_BYTES)
    monkeypatch.setattr(index, "SMALL_BYTES", 0)
    monkeypatch.setattr(index, "MOST_IN_MEMORY", 50)


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = data if isinstance(data, bytes) else "".join(json.dumps(row) + "\n" for row in data).encode()
    path.write_bytes(PACK.get(path.suffix, bytes)(data))
    return path


def rows(start, stop):
    return [{"n": n, "text": "é word" * (n % 37)} for n in range(start, stop)]


def texts(data):
    return [sample["text"] for sample in data]


def cached(pattern):
    return list(Path(os.environ["STOKER_CACHE"]).glob(f"lines/{pattern}"))


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("remote", [False, True])
def test_json_lines_have_a_length_and_are_read_in_place(tmp_path, ending, remote):
    for part in range(3):
        path = write(tmp_path / f"part-{part}.jsonl{ending}", rows(40 * part, 40 * part + 40))
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{path.name}", path.read_bytes())
    top = f"memory://{tmp_path.name}" if remote else str(tmp_path)
    for location in (top, f"{top}/part-*", f"{top}/part-{{0..2}}.jsonl{ending}"):
        data = quietly(location)
        assert (len(data), data[-1], data[41]) == (120, *rows(119, 120), *rows(41, 42))
    for workers in (0, 2):
        assert not cached("*.text")
        batches = epoch(quietly(top, indexed=True).batch(16, collate=list).repeat(3), workers=workers)
        assert [row for batch in batches for row in batch] == list(data) * 3 == rows(0, 120) * 3
    fsspec.filesystem("memory").rm(f"/{tmp_path.name}", recursive=True)


@pytest.mark.parametrize("seed", range(24))
def test_lines_paragraphs_and_documents_are_those_that_python_finds(tmp_path, seed):
    rng = random.Random(seed)
    lines = rng.choices(
        ["", "", " \t", "上 a", " indented", "\ufefb", "long " * 40, "x\u2028y"], k=rng.randrange(1, 30)
    )
    text = "\n".join(["first", *lines, "last"]) + rng.choice(["", "\n"])
    encoding = ["utf-8", "utf-8-sig", "utf-16", "utf-32"][seed % 4]
    path = write(
        tmp_path / f"a.txt{ENDINGS[seed % 3]}", text.replace("\n", rng.choice(["\n", "\r\n"])).encode(encoding)
    )
    marked = "\n".join(line if line.strip() else "\0" for line in text.split("\n"))
    expected = {
        "line": ["first", *lines, "last"],
        "paragraph": [each.strip("\n") for each in marked.split("\0") if each.strip("\n")],
        "document": [text],
    }
    for unit, wanted in expected.items():
        assert texts(quietly(path, sample_by=unit, indexed=True)) == wanted


def test_text_and_json_equal_hugging_faces(tmp_path):
    import datasets

    prose = write(tmp_path / "a.txt", b"one\ntwo\n\nthree\n\nfour\nfive")
    for unit in ("line", "paragraph", "document"):
        theirs = datasets.Dataset.from_text(str(prose), sample_by=unit, cache_dir=str(tmp_path / unit))
        assert list(quietly(prose, sample_by=unit)) == list(theirs)
    path = write(tmp_path / "a.jsonl.zst", rows(0, 9))
    assert list(quietly(path)) == list(datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path / "json")))


def test_where_a_sample_could_be_several_things_a_message_names_the_argument(tmp_path):
    first = write(tmp_path / "books/the-last-train.txt", b"one\ntwo\n\nthree\n")
    with pytest.warns(StokerWarning, match=r"blank lines.*sample_by="):
        assert len(stoker.open(first)) == 4
    with pytest.raises(stoker.StokerError, match="sample_by="):
        stoker.open(first.parent)
    write(tmp_path / "books/a-tale.txt", b"four\n")
    with pytest.warns(StokerWarning, match=r"holds text files.*sample_by="):
        assert len(stoker.open(first.parent)) == 5
    for location in (first.parent, tmp_path / "**/*.txt"):
        assert texts(quietly(location, sample_by="document")) == ["four\n", "one\ntwo\n\nthree\n"]
    for text, unit in ((b"one\rtwo\r", "paragraph"), (b'{"a": 1}\r{"a": 2}\r', None)):
        with pytest.warns(StokerWarning, match="carriage return"):
            stoker.open(write(tmp_path / "mac.txt", text), sample_by=unit)
    for options in ({"sample_by": "page"}, {"sample_by": "line", "format": "jsonl"}):
        with pytest.raises(UsageError, match="sample_by"):
            stoker.open(first, **options)


LAYOUTS = {
    "C4": "en/c4-train.00000-of-00002.json.gz en/c4-train.00001-of-00002.json.gz "
    "en/c4-validation.00000-of-00001.json.gz",
    "the Pile": "train/00.jsonl.zst train/01.jsonl.zst val.jsonl.zst",
    "Dolma": "documents/train/a-0000.json.gz documents/train/a-0001.json.gz documents/valid/a-0000.json.gz "
    "attributes/quality/train/a-0000.json.gz",
    "SlimPajama": "train/chunk1/example_train_0.jsonl.zst train/chunk2/example_train_0.jsonl.zst "
    "validation/chunk1/example_holdout_0.jsonl.zst",
    "a repository": "data/train-0.json data/train-1.json data/validation-0.json",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_public_layouts(tmp_path, layout):
    for number, name in enumerate(LAYOUTS[layout].split()):
        write(tmp_path / name, rows(3 * number, 3 * number + 3))
    write(tmp_path / "README.md", b"# About\n")
    assert (list(quietly(tmp_path)), list(quietly(tmp_path, split="validation"))) == (rows(0, 6), rows(6, 9))


@pytest.mark.parametrize(("unit", "names"), [("line", "wiki.train.txt wiki.valid.txt"), ("document", "train/a dev/b")])
def test_splits_of_text(tmp_path, unit, names):
    for name in names.split():
        write(tmp_path / name, name.encode())
    assert [texts(quietly(tmp_path, sample_by=unit, split=s))[0] for s in ("train", "val")] == names.split()


@pytest.mark.parametrize(("ending", "indexed"), [("", False), (".gz", False), (".zst", True)])
def test_a_bad_line_is_named_and_can_be_skipped(tmp_path, ending, indexed):
    path = write(tmp_path / f"a.jsonl{ending}", b'{"n": 0}\n\n{"n": 1\n{"n": "\xff"}\n{"n": 3}')
    data = quietly(path, indexed=indexed)
    with pytest.raises(SampleError, match=rf"line 3, .*{path.name}, at byte 10: it is not JSON"):
        list(data)
    with stoker.Loader(data, on_error="skip", pad=False) as loader:
        assert list(loader) == [{"n": 0}, {"n": 3}]
        assert "at byte 18: it is not UTF-8" in loader.explain()


@pytest.mark.parametrize("ending", [".gz", ".zst"])
def test_joined_frames_are_read_and_a_cut_file_is_an_error(tmp_path, ending):
    path = write(tmp_path / f"a.jsonl{ending}", rows(0, 30))
    skipped = b"\x50\x2a\x4d\x18\2\0\0\0ab" * (ending == ".zst")
    path.write_bytes(whole := (skipped + path.read_bytes()) * 2)
    assert list(quietly(path)) == rows(0, 30) * 2
    path.write_bytes(whole[:-5])
    for read in (len, epoch):
        with pytest.raises(DataError, match=f"{path.name}.*cut off"):
            read(quietly(path))


def test_a_line_past_the_limit_is_named(tmp_path):
    path = write(tmp_path / "a.txt", b"short\n" + b"x" * 500 + b"\n")
    with pytest.raises(DataError, match=r"line 2, .*max_record_bytes"):
        stoker.open(path, max_record_bytes=100)


def test_columns_select_the_fields_of_json(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": "a", "meta": {"x": 1}}, {"text": "b", "meta": {"y": 2}}])
    assert epoch(quietly(path, columns=["text"]).batch(2)) == [{"text": ["a", "b"]}]


def test_a_global_shuffle_unpacks_once_and_gives_the_order_of_plain_files(tmp_path, caplog):
    plain, packed = (write(tmp_path / f"a.jsonl{ending}", rows(0, 200)) for ending in ("", ".gz"))
    data = quietly(packed, indexed=True).shuffle()
    assert list(data) == list(quietly(plain).shuffle())
    assert "unpacked once" in caplog.text
    [copy] = cached("*.text")
    copy.unlink()
    assert epoch(data, workers=2, processes=True) == list(data)
    with pytest.raises(stoker.StokerError, match="indexed=True"):
        quietly(packed).shuffle()[0]


def test_a_loader_streams_compressed_lines_without_an_index(tmp_path):
    data = quietly(write(tmp_path / "a.jsonl.gz", rows(0, 20)))
    assert len(epoch(stoker.concat([data, data]).shuffle().batch(8))) == 5
    assert not cached("*")
    rest, held = data.split(0.25)
    assert sorted(row["n"] for side in (rest, held) for row in epoch(side)) == list(range(20))


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_the_index_is_kept_mended_and_renewed(tmp_path, ending, monkeypatch):
    path = write(tmp_path / f"a.jsonl{ending}", rows(0, 30))

    def opened():
        data = quietly(path, indexed=True)
        return data, list(data.cache(tmp_path / "kept")), fingerprint(data._recipe.source)

    data, samples, identity = opened()
    assert fingerprint(pickle.loads(pickle.dumps(data._recipe.source))) == identity
    with monkeypatch.context() as patched:
        patched.delattr(index, "spans_in")
        assert opened()[1:] == (samples, identity)
    [stored] = cached("*.v1")
    sound = stored.read_bytes()
    for damaged in (b"", sound[:-24], sound[:32] + b"\1" + sound[33:]):
        stored.write_bytes(damaged)
        assert (list(quietly(path, indexed=True)), stored.read_bytes()) == (rows(0, 30), sound)
    write(path, rows(1, 32))
    assert opened()[1] == rows(1, 32)
    assert opened()[2] != identity


def test_an_index_of_version_1(tmp_path):
    path = write(tmp_path / "a.jsonl", b'{"n": 0}\n\n{"n": 1}\r\n{"n": 2}')
    assert len(quietly(path)) == 3
    [stored] = cached("*.v1")
    assert stored.read_bytes() == (ROOT / "tests/stored/v1/lines.v1").read_bytes()
    assert np.fromfile(stored, "<i8")[3:].tolist() == [0, 9, 1, 10, 20, 3, 20, 28, 4]


def test_the_order_draws_and_states_of_compressed_lines_are_those_of_version_1(tmp_path):
    top = shutil.copytree(ROOT / "tests/stored/v1/stream", tmp_path / "stream")
    data = quietly(top / "*.gz").map(lambda row, rng: [row["n"], int(rng.integers(99))])
    for name, each in {"plain": data, "shuffled": data.shuffle(buffer=8)}.items():
        expected = json.loads((top / "expected.json").read_text())[name]
        with stoker.Loader(each.batch(2), rank=1, world_size=2) as loader:
            loader.load_state_dict(expected["state"])
            assert [batch.tolist() for _ in range(2) for batch in loader] == expected["batches"]


def test_inspect_and_index(tmp_path, command):
    write(tmp_path / "set/train.jsonl.zst", b'{"text": "a", "n": 1}\n{"text"\n{"text": "b", "n": 2}\n')
    write(tmp_path / "set/test.jsonl.zst", rows(5, 7))
    train = json.loads(command("inspect", "set", "--json"))["splits"]["train"]
    assert (train["samples"], train["fields"]) == (3, {"text": {"str": 2}, "n": {"int": 2}})
    assert [each["sample"][:7] for each in train["unreadable"]] == ["line 2,"]
    assert command("index", "set") == "train: 3 samples indexed, in 1 file.\ntest: 2 samples indexed, in 1 file.\n"
    assert len(cached("*.v1")) == 2
    write(tmp_path / "a.txt", b"one\ntwo\n\nthree\n")
    assert command("inspect", "a.txt", "--sample-by", "paragraph").startswith("2 samples")
    assert "2 samples" in command("index", "a.txt", "--sample-by", "paragraph")
