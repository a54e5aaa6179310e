"""Parquet and Arrow files: their columns, their labels, and their copies in the cache folder."""

import os
import shutil
from pathlib import Path

import datasets
import fsspec
import numpy as np
import pytest
from shards import labels, pictures, png, quietly, table
from support import encoded, epoch, noise, photo, plain

import stoker
from stoker.errors import StokerWarning
from stoker.storage.remote.client import Remote


def hugging_face(count, **columns):
    """Each column is its feature and its values."""
    features = datasets.Features({"image": datasets.Image()} | {name: kind for name, (kind, _) in columns.items()})
    return datasets.Dataset.from_dict({"image": pictures(count)} | {n: v for n, (_, v) in columns.items()}, features)


def test_columns_by_name_and_number(tmp_path):
    path = table(tmp_path / "a.parquet", scan=[png(0), png(1)], diagnosis=["flu", "cold"], age=[3, 4], box=[[1], []])
    with pytest.warns(StokerWarning, match="without labels.*'diagnosis'.*label="):
        assert stoker.open(path)[0].keys() == {"image"}
    assert quietly(path, label=())[0].keys() == {"image"}
    data = quietly(path, image=0, label="diagnosis", columns=[2, "box"])
    assert plain(data[0]) == plain({"image": photo(6, 7, 0), "label": 1, "age": 3, "box": [1]})
    assert data.classes == ["cold", "flu"]
    for wrong in ({"label": "ill"}, {"image": "age"}, {"columns": [9]}):
        with pytest.raises(stoker.StokerError, match=f"Check {next(iter(wrong))}="):
            stoker.open(path, **wrong)


def test_several_columns_of_labels_or_images(tmp_path):
    fine, coarse = datasets.ClassLabel(names=["oak", "rose"]), datasets.ClassLabel(names=["plant"])
    hugging_face(2, fine=(fine, [1, 0]), coarse=(coarse, [0, 0])).to_parquet(path := tmp_path / "a.parquet")
    with pytest.warns(StokerWarning, match="'fine' is taken, not \\['coarse'\\]"):
        assert labels(stoker.open(path)) == [1, 0]
    assert quietly(path, label="coarse").classes == ["plant"]
    path = table(tmp_path / "b.parquet", left=pictures(1), right=pictures(1, 5), category=["x"])
    with pytest.warns(StokerWarning, match=r"'left' is taken.*image="):
        stoker.open(path)
    expected = {"image": photo(6, 7, 5), "label": 0, "left": png(0)}
    assert plain(epoch(quietly(path, image="right", columns=["left"]))) == plain([expected])
    with pytest.raises(stoker.StokerError, match=r"not labels.*label="):
        stoker.open(table(tmp_path / "c.parquet", image=pictures(1), label=pictures(1)))


@pytest.mark.parametrize(
    ("values", "expected", "classes"),
    [
        ([0.5, 2.0], np.float32([0.5, 2]), None),
        ([1.0, 0.0], np.array([1, 0]), ["0", "1"]),
        ([["b"], ["a", "b"]], np.float32([[0, 1], [1, 1]]), ["a", "b"]),
        ([[0.5, 1], [2, 3]], np.float32([[0.5, 1], [2, 3]]), None),
        ([True, False], np.array([1, 0]), ["0", "1"]),
    ],
)
def test_kinds_of_labels(tmp_path, values, expected, classes):
    data = quietly(table(tmp_path / "a.parquet", image=pictures(2), label=values))
    assert (plain(data.batch(2)[0]["label"]), data.classes) == (plain(expected), classes)


def test_lists_of_class_labels_keep_their_names(tmp_path):
    kind = datasets.Sequence(datasets.ClassLabel(names=["sea", "road", "farm"]))
    hugging_face(2, labels=(kind, [[0, 2], []])).to_parquet(tmp_path / "a.parquet")
    data = quietly(tmp_path)
    assert (data.classes, [each.tolist() for each in labels(data)]) == (["sea", "road", "farm"], [[1, 0, 1], [0, 0, 0]])


def test_all_splits_share_their_classes(tmp_path):
    for split, names in {"train": ["dog", "cat"], "val": ["cat", "ant"]}.items():
        hugging_face(2, label=(datasets.ClassLabel(names=names), [0, 1])).to_parquet(tmp_path / f"a/{split}.parquet")
        table(tmp_path / f"b/{split}.parquet", image=pictures(2), label=names)
    table(tmp_path / "b/test.parquet", image=pictures(2), label=[None, None])
    for folder in (tmp_path / "a", tmp_path / "b"):
        train, val = quietly(folder), quietly(folder, split="val")
        assert train.classes == val.classes
        assert [train.classes[n] for n in labels(train) + labels(val)] == ["dog", "cat", "cat", "ant"]
    assert labels(quietly(tmp_path / "b", split="test")) == [-1, -1]


def test_a_label_in_the_names_of_partitions(tmp_path):
    table(tmp_path / "label=cat/part-0.parquet", image=pictures(2))
    table(tmp_path / "label=dog/part-0.parquet", image=pictures(1))
    assert (labels(quietly(tmp_path)), quietly(tmp_path).classes) == ([0, 0, 1], ["cat", "dog"])


@pytest.mark.parametrize("cell", [str, lambda path: {"bytes": None, "path": path}])
def test_paths_in_place_of_bytes(tmp_path, cell):
    (tmp_path / "far/away").mkdir(parents=True)
    (tmp_path / "far/away/a.png").write_bytes(png(3))
    path = table(tmp_path / "set/data/train-0.parquet", image=[cell("a.png")], label=[0])
    with pytest.raises(stoker.StokerError, match="root="):
        stoker.open(path, format="parquet")
    expected = plain([{"image": photo(6, 7, 3), "label": 0}])
    assert plain(list(quietly(path, format="parquet", root=tmp_path / "far/away"))) == expected
    shutil.copy(tmp_path / "far/away/a.png", tmp_path / "set")
    assert plain(list(quietly(path, format="parquet"))) == expected


def test_what_save_to_disk_writes(tmp_path):
    kind = datasets.ClassLabel(names=["dog", "cat"])
    splits = {"train": hugging_face(4, label=(kind, [0, 1, 1, 0])), "reserve": hugging_face(2, label=(kind, [1, 1]))}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set", num_shards={"train": 2, "reserve": 1})
    theirs = datasets.load_from_disk(tmp_path / "set")
    theirs["train"].map(lambda row: row)  # leaves a cache file beside the shards
    for split, rows in theirs.items():
        data = quietly(tmp_path / "set", split=split)
        assert plain(list(data)) == plain([row | {"image": np.asarray(row["image"])} for row in rows])
        assert data.classes == ["dog", "cat"]


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.99, None])
def test_a_cut_or_purged_copy_is_made_again(tmp_path, kept):
    for n in range(5):
        (tmp_path / f"{n}.png").write_bytes(png(n))
    cells = [{"bytes": None, "path": f"{n}.png"} for n in range(4)] + pictures(1, 4)
    path = table(tmp_path / "a.parquet", image=cells, label=[0] * 5)
    before = quietly(path)
    for is_open in (False, True):
        [copy] = Path(os.environ["STOKER_CACHE"]).glob("parquet/*.v1")
        copy.unlink() if kept is None else os.truncate(copy, int(kept * copy.stat().st_size))
        images = [sample["image"] for sample in (before if is_open else quietly(path))]
        assert plain(images) == plain([photo(6, 7, n) for n in range(5)])


def test_reopening_remote_parquet_reads_none_of_it(tmp_path, monkeypatch):
    memory, sizes, read = fsspec.filesystem("memory"), [], Remote.read
    for split in ("train", "val"):
        images = [{"bytes": encoded(noise(200, 200, 3, seed=n)), "path": None} for n in range(9)]
        path = table(tmp_path / f"{split}.parquet", image=images, label=[split] * 9)
        memory.pipe(f"/{tmp_path.name}/{path.name}", path.read_bytes())

    def counted(*arguments, **options):
        sizes.append(len(data := read(*arguments, **options)))
        return data

    monkeypatch.setattr(Remote, "read", counted)
    first = plain(list(quietly(f"memory://{tmp_path.name}")))
    assert path.stat().st_size < sum(sizes) < 1.5 * path.stat().st_size  # of the val split, only the labels
    sizes.clear()
    assert (plain(list(quietly(f"memory://{tmp_path.name}"))), sizes) == (first, [])
    memory.rm(f"/{tmp_path.name}", recursive=True)


def test_a_split_opened_by_itself_numbers_texts_as_the_others_do(tmp_path):
    train = table(tmp_path / "train-0.parquet", image=pictures(3), label=["cat", "dog", "eel"])
    test = table(tmp_path / "test-0.parquet", image=pictures(2), label=["eel", "dog"])
    assert labels(quietly(train)) == [0, 1, 2]
    assert labels(quietly(test)) == labels(quietly(tmp_path / "test-*")) == [2, 1]
    table(tmp_path / "other/a.parquet", image=pictures(2), label=["ant", "bee"])
    assert labels(quietly(table(tmp_path / "other/b.parquet", image=pictures(2), label=["eel", "dog"]))) == [1, 0]


@pytest.mark.parametrize("texts", [["a photo"] * 3, [f"photo {n}" for n in range(60)]])
def test_texts_that_make_no_classes_get_a_warning(tmp_path, texts):
    path = table(tmp_path / "a.parquet", image=pictures(1) * len(texts), label=texts)
    with pytest.warns(StokerWarning, match=f"for {len(texts)} samples.*label="):
        stoker.open(path)
    assert quietly(path, label="label").classes == sorted(set(texts))


def test_a_saved_dataset_that_has_lost_parts_or_gained_caches(tmp_path):
    part = hugging_face(2, label=(datasets.ClassLabel(names=["a", "b"]), [1, 0]))
    datasets.DatasetDict(train=part, test=part).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda sample: sample)
    assert len(list(tmp_path.glob("train/*.arrow"))) == 2
    assert labels(quietly(tmp_path / "train/*.arrow")) == [1, 0]
    [path] = tmp_path.glob("train/data-*.arrow")
    os.truncate(path, 8 + int.from_bytes(path.read_bytes()[4:8], "little"))  # the schema, and no batch
    with pytest.raises(stoker.StokerError, match=f"{path.name}: it is cut off"):
        stoker.open(tmp_path)
    shutil.rmtree(tmp_path / "train")
    with pytest.warns(StokerWarning, match="declares a train split, but none"):
        stoker.open(tmp_path)
