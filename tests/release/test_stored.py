"""What earlier releases stored still opens whole. The files under `stored/` are never made again."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT, epoch, plain

import stoker
import stoker.torch
from stoker import vision
from stoker.train import load_model

EXPECTED = json.loads((ROOT / "tests" / "stored" / "v1" / "expected.json").read_text())


@pytest.fixture
def v1(tmp_path, command):
    return shutil.copytree(ROOT / "tests" / "stored" / "v1", tmp_path, dirs_exist_ok=True)


def test_loader_state(v1):
    data = stoker.source(range(20)).shuffle().batch(4)
    with stoker.Loader(data) as loader:
        loader.load_state_dict(json.loads((v1 / "loader.json").read_text()))
        assert [batch.tolist() for _ in range(2) for batch in loader] == EXPECTED["loader"]


def test_the_draws_of_a_seed(v1):
    steps = vision.RandomResizedCrop(3), vision.RandomHorizontalFlip(), vision.RandomCrop(2, 1), vision.RandomAffine(30)
    [batch] = epoch(stoker.open("photos").shuffle().map(*steps).batch(8), seed=5)
    assert batch["image"].ravel().tolist() == EXPECTED["draws"]


def test_dataloader_state(v1):
    loader = stoker.torch.DataLoader(range(20), 4, shuffle=True, num_workers=0)
    loader.load_state_dict(json.loads((v1 / "dataloader.json").read_text()))
    assert [batch.tolist() for batch in loader] == EXPECTED["dataloader"]


@pytest.mark.parametrize("format", ["webdataset", "tfrecord", "recordio"])
def test_packed_data_and_its_indexes(v1, format):
    packed = stoker.open(format)
    assert packed.classes == ["cat", "dog"]
    assert plain([{name: each[name] for name in ("image", "label")} for each in packed]) == plain(
        list(stoker.open("photos"))
    )
    assert not (stoker.storage.cache.cache_folder() / "indexes").exists()


def test_a_run_folder(v1, command):
    before = json.loads((v1 / "run" / "report.json").read_text())
    command("report", "run")
    after = json.loads((v1 / "run" / "report.json").read_text())
    assert (after["steps"], after["wall_s"]) == (before["steps"], before["wall_s"])
    assert after["phases"] == pytest.approx(before["phases"])
    trained = load_model("run")
    [batch] = epoch(stoker.open("photos").map(*trained.preprocessing).batch(8), output="torch")
    torch.testing.assert_close(trained.model(batch["image"]), torch.tensor(EXPECTED["scores"]))
    command("train", "photos", "--resume", "--out", "run", "--epochs", 3)
    epochs = json.loads((v1 / "run" / "metrics.json").read_text())["epochs"]
    assert (epochs[:2], len(epochs)) == (EXPECTED["epochs"], 3)


def test_the_record_of_a_hang(v1, command):
    assert "The script is waiting for a lock at script.py:17." in command("report", "hung")


def test_a_cached_sample(v1):
    from stoker.storage import sample_bytes
    from stoker.storage.record_store import RecordStore

    _, [sample] = sample_bytes.decode(RecordStore(v1 / "cache.v1.samples", 2, 0).get(1), trusted=False)
    assert plain(sample) == plain({"array": np.arange(3, dtype=np.int16), "text": "b", "pair": (1, 2.5)})


def test_a_seek_index(v1, command):
    command("index", "large")
    [path] = (stoker.storage.cache.cache_folder() / "seek").iterdir()
    assert path.read_bytes() == (v1 / "seek.v1.notes").read_bytes()
    [cut] = epoch(stoker.open("large").map(vision.CenterCrop(20)))
    assert np.array_equal(cut["image"], np.asarray(Image.open("large/0.jpg"))[70:90, 70:90])


def test_cached_annotations(v1):
    from stoker.sources.annotated.caching import load

    kept = load(v1 / "annotations.v1.arrays", "digest")
    assert (kept.names(), kept.classes, kept.of_images["image_id"].tolist()) == (["a.jpg"], ["cat"], [5])
    assert (kept.of_objects["boxes"].tolist(), kept.numbers.tolist()) == ([[0, 0, 3, 2]], [1, 2, 3])
    assert [(each.image, each.outcome) for each in kept.problems] == [(0, "clipped")]
