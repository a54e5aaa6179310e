"""Parquet and Arrow files with any columns, and when they are unpacked."""

import datetime
import json
import os
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shards import pictures, quietly, table
from support import epoch, photo, plain

import stoker
from stoker.data.cache.fingerprint import fingerprint
from stoker.errors import DataError, SampleError, UsageError
from stoker.storage import pieces

KINDS = ["parquet", "stream.arrow", "file.arrow", "lz4.arrow"]


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(pieces, "HELD_BYTES", 4 * pieces._LEAST_BYTES)


def mixed(start, stop):
    numbers = range(start, stop)
    columns = {
        "n": list(numbers),
        "score": pa.array([None if n % 11 == 0 else n / 2 for n in numbers], pa.float32()),
        "text": [None if n % 13 == 0 else "é" * n for n in numbers],
        "ids": pa.array([None if n == 20 else [n] * (n % 4) for n in numbers], pa.list_(pa.uint16())),
        "grid": [[[n, 1], [2, 3]] for n in numbers],
        "turns": [[{"role": "user", "said": str(n)}] for n in numbers],
        "meta": [{"day": datetime.date(2020, 1, 1 + n % 9), "tags": ["a"]} for n in numbers],
        "kind": pa.array(["ab"[n % 2] for n in numbers]).dictionary_encode(),
    }
    return pa.table(columns)


def write(path, rows, group=7):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(rows, path, row_group_size=group)
        return path
    options = pa.ipc.IpcWriteOptions(compression="lz4" if "lz4" in path.name else None)
    with (pa.ipc.new_stream if "stream" in path.name else pa.ipc.new_file)(path, rows.schema, options=options) as out:
        out.write_table(rows, group)
    return path


def as_python(samples):
    return [{name: v.tolist() if hasattr(v, "tolist") else v for name, v in each.items()} for each in samples]


def unbatched(data, size, **options):
    return [sample for batch in epoch(data.batch(size, collate=list), **options) for sample in batch]


def copies():
    return [*(top := Path(os.environ["STOKER_CACHE"])).glob("parquet/*.rows"), *top.glob("parquet/*.v1")]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("remote", [False, True])
def test_rows_equal_pyarrows_and_are_read_in_place(tmp_path, kind, remote):
    for part in range(2):
        path = write(tmp_path / f"part-{part}.{kind}", mixed(30 * part, 30 * part + 30))
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{path.name}", path.read_bytes())
    data, expected = quietly(f"memory://{tmp_path.name}" if remote else tmp_path), mixed(0, 60).to_pylist()
    alone, together = list(data), unbatched(data, 25, workers=2)
    assert (len(data), as_python(alone), as_python(together)) == (60, expected, expected)
    assert [list(map(type, each.values())) for each in alone] == [list(map(type, each.values())) for each in together]
    assert (type(data[1]["n"]), data[1]["score"].dtype, data[4]["ids"].dtype) == (int, np.float32, np.uint16)
    assert not copies()
    fsspec.filesystem("memory").rm(f"/{tmp_path.name}", recursive=True)


@pytest.mark.parametrize("kind", KINDS)
def test_only_a_scattered_order_unpacks(tmp_path, kind):
    path, expected = write(tmp_path / f"a.{kind}", mixed(0, 400), 20), mixed(0, 400).to_pylist()
    data = quietly(path, columns=["text", "n"])
    for rank in range(4):
        assert len(unbatched(data, 5, rank=rank, world_size=4)) == 100
    if kind == "parquet":
        assert sorted(row["n"] for row in unbatched(data.shuffle(block=20).repeat(3), 10)) == sorted([*range(400)] * 3)
    assert not copies()
    order = list(stoker.source(range(400)).shuffle())
    for options in ({"workers": 0}, {"workers": 2, "processes": True}):
        found = unbatched(quietly(path, columns=["text", "n"]).shuffle(), 32, **options)
        assert found == [{"text": expected[n]["text"], "n": n} for n in order]
    assert len(copies()) == (kind in ("parquet", "lz4.arrow"))
    for copy in copies():
        os.truncate(copy, copy.stat().st_size // 2)
    assert unbatched(data.shuffle(), 32) == found


def test_images_are_unpacked_only_for_a_global_shuffle(tmp_path):
    path = write(tmp_path / "a.parquet", pa.table({"image": pictures(10) * 20, "label": list(range(10)) * 20}), 10)
    data = quietly(path)
    for each, count in ((data, 0), (data.shuffle(block=10), 0), (data.shuffle(), 1)):
        assert all(np.array_equal(row["image"], photo(6, 7, row["label"])) for row in unbatched(each, 20, workers=0))
        assert len(copies()) == count
    assert quietly(path, mode=None)[1] == {"image": pictures(2)[1], "label": 1}


def test_as_hugging_face_saves_them(tmp_path):
    import datasets

    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    features["patch"] = datasets.Array2D((1, 2), "int16")
    columns = {"text": list("abcdef"), "label": [0, 1] * 3, "patch": [[[n, 1]] for n in range(6)]}
    whole = datasets.Dataset.from_dict(columns, datasets.Features(features))
    splits = datasets.DatasetDict(train=whole.select(range(4)), validation=whole.select([4, 5]))
    splits.save_to_disk(tmp_path / "saved", num_shards={"train": 2, "validation": 1})
    for name, own in splits.items():
        own.to_parquet(tmp_path / f"hub/data/{name}-00000-of-00001.parquet")
        for folder in ("saved", "hub"):
            data = quietly(tmp_path / folder, split=name)
            assert (as_python(data), data.classes) == (list(own), ["no", "yes"])
    assert sorted(row["label"] for row in quietly(tmp_path / "hub").split(0.5)[1]) == [0, 1]


def test_finewebs_layout_and_partitions(tmp_path):
    for n, name in enumerate(["data/CC-MAIN-2013-20", "data/CC-MAIN-2024-10", "sample/10BT"]):
        table(tmp_path / f"web/{name}/000_00000.parquet", n=[n])
    configs = [("default", "data/*/*"), ("sample-10BT", "sample/10BT/*")]
    card = "".join(f"- config_name: {n}\n  data_files:\n  - split: train\n    path: {p}\n" for n, p in configs)
    (tmp_path / "web/README.md").write_text(f"---\nconfigs:\n{card}---\n")
    assert (list(quietly(tmp_path / "web")), list(quietly(tmp_path / "web/sample"))) == (
        [{"n": 0}, {"n": 1}],
        [{"n": 2}],
    )
    for n, language in enumerate(["de", "en"]):
        table(tmp_path / f"hive/language={language}/part-0.parquet", n=[n])
    assert list(quietly(tmp_path / "hive")) == [{"n": 0, "language": "de"}, {"n": 1, "language": "en"}]
    assert quietly(tmp_path / "hive", columns=["language"])[1] == {"language": "en"}


def test_labels_types_and_defaults(tmp_path):
    path = table(tmp_path / "a.parquet", age=[3, None], ids=[[1], [70_000, 2]], kind=["dog", "cat"])
    data = quietly(path, label="kind", dtypes={"age": "float32"}, defaults={"age": -1})
    [batch] = epoch(data.batch(2, pad=0))
    expected = {"age": np.float32([3, -1]), "ids": np.array([[1, 0], [70_000, 2]]), "label": np.array([1, 0])}
    assert (plain(batch), data.classes) == (plain(expected), ["cat", "dog"])
    with pytest.raises(SampleError, match=r"row 1 of .*70000, which uint16 cannot hold"):
        list(quietly(path, dtypes={"ids": "uint16"}))
    for options in ({"columns": ["size"]}, {"label": "size"}, {"dtypes": {"size": "int8"}}):
        with pytest.raises(UsageError, match=r"no .* 'size'"):
            stoker.open(path, **options)


def test_files_whose_columns_differ(tmp_path):
    first = table(tmp_path / "0.parquet", n=pa.array([1], pa.int32()), note=[None])
    second = table(tmp_path / "1.parquet", n=[2**40], note=["a"])
    assert list(quietly(tmp_path)) == [{"n": 1, "note": None}, {"n": 2**40, "note": "a"}]
    with pytest.raises(DataError, match=r"do not fit.*columns="):
        stoker.open([second, table(tmp_path / "2.parquet", n=["x"], note=["a"])])
    with pytest.raises(DataError, match="no columns"):
        stoker.open(write(tmp_path / "none.arrow", pa.table({})))
    narrow = table(tmp_path / "3.parquet", n=[3])
    with pytest.raises(DataError, match=r"3.parquet has no column named 'note'.*columns="):
        stoker.open([first, narrow])
    with pytest.warns(stoker.StokerWarning, match=r"'note'.*columns="):
        stoker.open([narrow, first])
    assert list(quietly([first, narrow], columns=["n"])) == [{"n": 1}, {"n": 3}]


def test_damaged_rows_are_named_and_can_be_skipped(tmp_path, command):
    texts = pa.array([b"\xff" if n == 9 else b"a%d" % n for n in range(12)]).view(pa.string())
    path = write(tmp_path / "a.parquet", pa.table({"n": range(12), "text": texts}), 4)
    start, content = pq.read_metadata(path).row_group(1).column(0).data_page_offset, path.read_bytes()
    path.write_bytes(content[:start] + b"\xff" * 8 + content[start + 8 :])
    with pytest.raises(SampleError, match=r"row 4 of .*a.parquet.*damaged"):
        list(quietly(path))
    for size in (1, 12):
        assert [row["n"] for row in unbatched(quietly(path), size, on_error="skip", pad=False)] == [
            0,
            1,
            2,
            3,
            8,
            10,
            11,
        ]
    found = json.loads(command("inspect", path, "--json"))["splits"]["train"]
    assert (found["samples"], found["fields"]["text"], len(found["unreadable"])) == (12, {"str": 7}, 5)
    assert command("index", path) == "train: 12 samples indexed, in 1 file.\n"


def test_the_identity_follows_the_files_and_the_columns(tmp_path):
    path = table(tmp_path / "a.parquet", a=[1], b=[2])
    source = (data := quietly(path))._recipe.source
    before = fingerprint(source)
    assert list(data.cache(tmp_path / "kept")) == [{"a": 1, "b": 2}]
    assert before == fingerprint(source) == fingerprint(quietly(path)._recipe.source)
    assert list(quietly(path, columns=["b"]).cache(tmp_path / "kept")) == [{"b": 2}]
    table(path, a=[3], b=[4])
    assert list(quietly(path).cache(tmp_path / "kept")) == [{"a": 3, "b": 4}]
    assert fingerprint(quietly(path)._recipe.source) != before
