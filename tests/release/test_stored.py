"""What earlier releases stored still opens whole. The files under `stored/` are never made again."""

import json
import shutil

import numpy as np
import pytest
import torch
from documents import megatron, tokenizer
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


@pytest.mark.parametrize("way", ["concat", "best_fit", "bucket", "mix"])
def test_the_arrangement_of_tokens(v1, way):
    """The lengths give several groups, and each token is its document's number."""
    expected = json.loads((v1 / "tokens" / "states.json").read_text())[way]
    with stoker.Loader(arrangements(v1)[way]) as loader:
        loader.load_state_dict(expected["state"])
        assert next(iter(loader))["input_ids"].tolist() == expected["next"]


def arrangements(folder):
    lengths = 1 + np.arange(40_000) ** 2 % 23
    data = stoker.open(megatron(folder / "a", [np.full(length, n) for n, length in enumerate(lengths)])).shuffle()
    ways = {strategy: data.pack(20, strategy).batch(2) for strategy in ("concat", "best_fit")}
    return ways | {"bucket": data.bucket(40), "mix": stoker.mix([data, data.take(50)], [0.7, 0.3]).pack(20).batch(2)}


def test_a_shard_of_tokens_and_an_index_of_lengths(v1, monkeypatch):
    monkeypatch.setattr("stoker.sources.tokens.files._MOST_UNKEPT_BYTES", 0)
    paths = tokens_and_lengths(v1)
    assert len(paths) == 2
    for path in paths:
        assert path.read_bytes() == (v1 / "tokens" / f"sample{path.suffix}").read_bytes()


def tokens_and_lengths(folder):
    len(stoker.source([{"text": "w0 w1", "id": 1}, {"text": ""}]).map(stoker.text.Tokenize(tokenizer(), eos=2)).pack(4))
    stoker.open(megatron(folder / "b", [np.arange(3), np.arange(5)]))
    return [path for path in stoker.storage.cache.cache_folder().rglob("*") if path.suffix in (".shard", ".lengths")]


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
