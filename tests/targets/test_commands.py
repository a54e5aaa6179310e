"""The commands and the examples, on data with targets."""

import base64
import io
import json
import re
import runpy
import sys

import numpy as np
import pytest
import torch
from bs4 import BeautifulSoup
from PIL import Image
from public_layouts import LAYOUTS
from scenes import annotation, coco_file, voc_object, voc_xml, with_files, write
from support import ROOT, class_folders, noise, photo, plain, real, save

import stoker


def figures(page):
    """Each figure's text and pictures."""

    def pixels(tag):
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(tag["src"].partition(",")[2]))).convert("RGB"))

    found = BeautifulSoup(page.read_text(), "html.parser").select(".sheet figure")
    return [(each.text, list(map(pixels, each.select("img")))) for each in found]


def painted(picture):
    """The box around all that is drawn on a black image, in tenths of the picture's pixels."""
    return [round(x / 10) for x in Image.fromarray(picture.max(axis=2) > 70).getbbox()]


def test_inspect_lists_what_is_wrong(tmp_path, command):
    texts = {
        "over": voc_xml(voc_object(box=(5, 6, 44, 13)), voc_object(box=(5.0, 6, 5, 13))),
        "outside": voc_xml(voc_object(box=(50, 6, 60, 13))),
        "unknown": voc_xml(voc_object("&lt;b&gt;eel")),
        "turned": voc_xml(voc_object()),
        "sound": voc_xml(voc_object(), voc_object("dog")),
    }
    root = with_files(tmp_path / "voc", texts, "JPEGImages/{}.jpg", "Annotations/{}.xml")
    write(root / "Annotations/stray.xml", voc_xml())
    write(root / "classes.txt", "cat\ndog")
    (exif := Image.Exif())[0x0112] = 6
    save(root / "JPEGImages/turned.jpg", photo(30, 40), exif=exif)
    split = json.loads(command("inspect", root, "--json"))["splits"]["train"]
    kinds = {"box over the image's edge": False, "box of no area": False, "annotation file without an image": False}
    kinds |= {"box outside the image": True, "unknown class": True}
    assert {each["kind"]: each["is_fault"] for each in split["targets"]["problems"]} == kinds
    assert (split["readable"], split["targets"]["objects"], split["class_counts"]) == (2, 3, {"cat": 2, "dog": 1})
    text = command("inspect", root, "--html")
    page = BeautifulSoup((tmp_path / "inspect.html").read_text(), "html.parser").text
    for words in (*kinds, "stray.xml", "<b>eel", "contradicts its EXIF rotation", "count from 1"):
        assert words in text
        assert words in page
    assert "over.jpg" in figures(tmp_path / "inspect.html")[0][0]


def test_inspect_counts_masks_and_names_the_bad_ones(tmp_path, command):
    for n, mask in enumerate([np.eye(4, dtype=np.uint8), noise(5, 6) % 2, np.full((4, 4), 7, np.uint8), None]):
        save(tmp_path / f"set/{n}.jpg", noise(4, 4, 3, seed=n))
        if mask is not None:
            save(tmp_path / f"set/{n}_mask.png", mask)
    write(tmp_path / "set/_classes.csv", "Pixel Value, Class\n0, background\n1, cat")
    text = command("inspect", "set", "--task", "segmentation")
    for words in (
        "background (75.0%), cat (25.0%)",
        "1_mask.png is 5 x 6",
        "7, which is an unknown class",
        "no mask for 3",
    ):
        assert words in text
    assert "no annotations for task" in command("inspect", "digits", "--task", "detection", status=1)


@pytest.mark.parametrize("task", ["detection", "instances", "keypoints", "segmentation"])
def test_the_page_draws_targets_before_and_after_a_pipeline(tmp_path, command, task):
    people = [{"id": 1, "name": "person", "keypoints": ["left_eye", "right_eye"]}]
    objects = [annotation(1, 1, keypoints=[30, 20, 2, 0, 0, 0])]
    coco_file(tmp_path / "set/coco.json", objects, count=1, categories=people)
    save(tmp_path / "set/1.jpg", np.zeros((30, 40, 3), np.uint8))
    write(tmp_path / "my.py", "from stoker import vision as v\nsteps = [v.RandomHorizontalFlip(1), v.Normalize(0, 1)]")
    command("inspect", "set", "--task", task, "--pipeline", "my.py:steps")
    [(text, (before, *after))] = figures(tmp_path / "inspect.html")
    right, bottom = (30, 20) if task == "keypoints" else (14, 13)
    assert [painted(before), *map(painted, after)] == [[4, 5, right, bottom], *[[40 - right, 5, 36, bottom]] * 3]
    assert (before[117, 90].max() > 70) == (task in ("instances", "segmentation"))
    assert ("person" in text, command.printed.err) == (True, "")


def test_a_pipeline_may_be_a_function_or_a_dataset(tmp_path, command):
    class_folders(tmp_path / "pets", each=1)
    lines = ["import stoker", "from stoker import vision as v", "number = 1", "one = v.CenterCrop(4)"]
    lines += ["def data(): return stoker.open('pets').shuffle().map(one).batch(2).map(v.MixUp(num_classes=2))"]
    lines += ["def given(data): return data.map(v.Views(one, one)).batch(8)"]
    write(tmp_path / "my.py", lines)
    for name in ("one", "data", "given"):
        command("inspect", "pets", "--html", "--pipeline", f"my.py:{name}")
        assert [[len(each) for each in row] for _, row in figures(tmp_path / "inspect.html")] == [[12, 4, 4, 4]] * 2
    for name, words in (("my.py:number", "no list of steps"), ("my.py:x", "has no x"), ("my.py", "MODULE:NAME")):
        assert words in command("inspect", "pets", "--pipeline", name, status=1)


def test_train_and_evaluate_say_that_they_only_classify(tmp_path, command):
    coco_file(tmp_path / "set/coco.json", [annotation(1, 1)])
    assert "stoker train only classifies" in command("train", "set", status=1)
    assert "stoker evaluate only classifies" in command("evaluate", ROOT / "tests/stored/v1/run", "set", status=1)


@pytest.mark.parametrize("format", ["webdataset", "tfrecord"])
@pytest.mark.parametrize("task", ["detection", "instances", "segmentation"])
def test_pack_keeps_the_targets(tmp_path, command, format, task):
    coco_file(tmp_path / "set/coco.json", [annotation(1, 1), annotation(2, 3, category=7), annotation(3, 3)])
    command("pack", "set", "packed", "--task", task, "--format", format, "--no-shuffle")
    data, packed = stoker.open("set", task=task), stoker.open("packed")
    assert packed.classes == data.classes
    for own, theirs in zip(data, packed, strict=True):
        assert plain({name: np.asarray(theirs[name]) for name in own}) == plain({n: np.asarray(own[n]) for n in own})
    if task != "segmentation":
        assert [len(each) for each in packed.batch(3)[0]["boxes"]] == [1, 0, 2]
        assert "only classifies" in command("train", "packed", status=1)


def test_bench_measures_a_task(tmp_path, command):
    coco_file(tmp_path / "set/coco.json", [annotation(1, 1)])
    quick = "--seconds", 0.01, "--workers", 0, "--batch-size", 2, "--size", 8
    assert "move targets" in command("bench", "set", "--task", "instances", *quick)
    assert "has no keypoints" in command("bench", "set", "--task", "keypoints", status=1)


@pytest.mark.slow
@pytest.mark.parametrize("data", ["made", "coco"])
@pytest.mark.parametrize("name", ["segmentation", "detection"])
def test_the_examples_learn(tmp_path, monkeypatch, capsys, name, data):
    for split in ("train", "val"):
        coco_file(tmp_path / split / "coco.json", [annotation(n, n, (4, 5, 30, 20)) for n in (1, 2)])
    arguments = tmp_path if data == "made" else real("targets/coco"), "--quick", "--out", tmp_path / "model.pt"
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / f"examples/{name}_job.py"), run_name="__main__")
    losses = list(map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out)))
    assert (len(losses), losses[-1] < losses[0]) == (3, True)
    assert torch.load(tmp_path / "model.pt")


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
@pytest.mark.parametrize(
    ("name", "tasks"),
    [
        ("Pascal VOC 2012", {None: "boxes", "segmentation": "mask"}),
        ("YOLO coco8", {None: "boxes"}),
        ("COCO 2017", {None: "boxes", "instances": "masks", "keypoints": "keypoints"}),
        ("Carvana", {None: "mask"}),
    ],
)
def test_public_datasets_give_their_targets(tmp_path, name, tasks):
    truth = LAYOUTS[name](tmp_path)
    assert len(stoker.open(tmp_path)) == len(truth.splits["train"])
    for task, field in tasks.items():
        assert field in stoker.open(tmp_path, task=task)._recipe.source.columns
