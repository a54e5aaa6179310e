"""Everything in a folder of images is accounted for, and each doubt is a warning that an argument ends."""

import json
import re

import numpy as np
import pytest
from PIL import Image
from support import grey_image, levels_and_classes, noise, save

import stoker

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
DISHES = "apple_pie", "baklava", "churros"


def files(root, names):
    """Each image's grey level is ten times its place among the names."""
    for number, name in enumerate(names):
        grey_image(root / name, 10 * number)
    return root


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def warned(words, path, **options):
    with pytest.warns(stoker.StokerWarning) as seen:
        data = stoker.open(path, **options)
    assert any(re.search(words, str(each.message)) for each in seen), [str(each.message) for each in seen]
    return data


@pytest.fixture
def food(tmp_path):
    files(tmp_path / "images", [f"{dish}/{dish[0]}{n}77.jpg" for dish in DISHES for n in range(3)])
    write(tmp_path / "meta/train.txt", (f"{dish}/{dish[0]}{n}77" for dish in DISHES for n in (0, 1)))
    write(tmp_path / "meta/test.txt", (f"{dish}/{dish[0]}277" for dish in DISHES[1:]))
    write(tmp_path / "meta/classes.txt", DISHES)
    (tmp_path / "images/apple_pie/a277.jpg").unlink()
    return tmp_path


def test_lists_beside_class_folders_give_the_splits(food):
    by_class = {dish: [f"{dish}/{dish[0]}277"] for dish in DISHES[1:]}
    (food / "meta/test.json").write_text(json.dumps(by_class))
    train = [(30 * number + 10 * n, dish) for number, dish in enumerate(DISHES) for n in (0, 1)]
    assert levels_and_classes(stoker.open(food)) == levels_and_classes(stoker.open(food / "meta/train.txt")) == train
    for test in (stoker.open(food, split="test"), stoker.open(food / "meta/test.txt")):
        assert (test.classes, levels_and_classes(test)) == (list(DISHES), [(50, "baklava"), (80, "churros")])
    assert (len(stoker.open(food, format="folder")), stoker.open(food, format="folder").classes) == (8, list(DISHES))


def test_images_that_no_list_names_are_not_dropped_in_silence(food):
    grey_image(food / "images/baklava/new.jpg", 200)
    assert len(warned("no table names 1 of its images, such as .*new.jpg", food)) == 6
    assert len(stoker.open(food, format="manifest")) == 6


def test_splits_by_id_are_named_and_open_by_their_number(tmp_path):
    names = [f"{bird}/{bird}_{n}.jpg" for bird in ("001.Auk", "002.Tern") for n in range(3)]
    files(tmp_path / "images", names)
    write(tmp_path / "images.txt", (f"{n} {name}" for n, name in enumerate(names, 1)))
    write(tmp_path / "train_test_split.txt", (f"{n} {int(n % 3 > 0)}" for n in range(1, 7)))
    assert warned("train_test_split.txt", tmp_path).classes == ["001.Auk", "002.Tern"]
    assert len(warned("split='0'", tmp_path / "images.txt")) == 6
    assert levels_and_classes(stoker.open(tmp_path / "images.txt", split="0")) == [(20, "001.Auk"), (50, "002.Tern")]


def test_splits_below_a_folder_of_images_are_not_merged(tmp_path):
    files(tmp_path / "images", ["train/a.jpg", "train/b.jpg", "train/c.jpg", "val/d.jpg", "val/e.jpg"])
    for name in ("train/a", "train/b", "train/c", "val/d", "val/e"):
        write(tmp_path / f"labels/{name}.txt", ["Car 0.5 0 1.2 4 4 8 8"])
    assert levels_and_classes(warned(r"labels/train/\*.txt", tmp_path)) == [(0, None), (10, None), (20, None)]
    assert levels_and_classes(stoker.open(tmp_path, split="val", format="folder")) == [(30, None), (40, None)]


def test_splits_below_classes(tmp_path):
    files(tmp_path, [f"{name}/{split}/{name}.png" for name in ("cat", "dog") for split in ("train", "Test")])
    assert levels_and_classes(stoker.open(tmp_path)) == [(0, "cat"), (20, "dog")]
    assert levels_and_classes(stoker.open(tmp_path, split="test")) == [(10, "cat"), (30, "dog")]
    assert len(stoker.open(tmp_path, format="images")) == 4


@pytest.mark.parametrize(
    ("names", "words", "settling"),
    [
        (["cat/1.png", "cat/2.png", "cat/test/3.png", "dog/4.png"], "several splits.*cat/test/3.png", "folder"),
        (["train_1.png", "train_2.png", "val_1.png"], "several splits.*val_1.png", "images"),
        (["photos/1.png", "photos/2.png"], "single class 'photos'", "folder"),
        ([f"case{n}/scan{n}.png" for n in range(8)], "8 class folders for 8 images", "folder"),
        ([f"{d}/{c}/{d}{c}.png" for d in ("art", "photo") for c in ("cat", "dog")], "branch further", "folder"),
        ([f"{f}/{n}.png" for f in ("rainy", "dry") for n in ("ab17", "c903", "77fe")], "pair by name", "folder"),
        ([f"{f}/{n}.png" for f in ("input", "target") for n in range(3)], "pair by name", "folder"),
        ([f"{f}/{n}{e}.png" for f, e in (("x", ""), ("y", "_out")) for n in (1, 2, 10)], "pair by name", "folder"),
        ([f"{c}/{c}{n}{e}.png" for c in "ab" for n in (1, 2) for e in ("", "_mask")], "masks among its", "folder"),
        (["yes/a.png", "no/b.png", "all/yes/c.png", "all/no/d.png"], "may be a copy", "folder"),
        (["images_001/a.png", "images_002/b.png"], "named as the parts", "folder"),
        ([f"{name}.{n}.png" for name in ("cat", "dog") for n in range(3)], r"begin with \['cat', 'dog'\]", "images"),
        (["train/cat/a.png", "train/dog/b.png", "more/cat/c.png"], "more is no train, val or test", "folder"),
    ],
)
def test_a_doubtful_reading_stays_with_a_warning_that_an_argument_ends(tmp_path, names, words, settling):
    data = warned(f'{words}.*format="{settling}"', files(tmp_path, names))
    assert levels_and_classes(stoker.open(tmp_path, format=settling)) == levels_and_classes(data)


@pytest.mark.parametrize(
    "names",
    [
        [f"{name}/{n}.jpg" for name in ("cat", "dog") for n in range(12)],
        [f"{name}/img_{n:03}.jpg" for name in ("with_hat", "bare", "unsure") for n in range(1, 5)],
        [f"{name}/{name}_{n}.jpg" for name in ("bus", "train", "tram") for n in range(3)],
        [f"{name}/images/{name}{n}.jpg" for name in ("n01", "n02") for n in range(3)],
        [f"{name}/{n}.jpg" for name in ("with_mask", "without_mask") for n in range(3)],
        [f"{name}_images/{name[0]}{n}.jpg" for name in ("cat", "dog") for n in range(3)],
        [f"{name}/{n}.jpg" for name in ("photos", "drawings") for n in range(3)],
        [f"{kind}_{n}.jpg" for kind in ("IMG", "DSC") for n in range(4)],
    ],
)
def test_ordinary_folders_raise_no_alarm(tmp_path, names):
    write(tmp_path / "README.txt", ["See cat/0.jpg and dog/1.jpg."])
    write(tmp_path / "requirements.txt", ["numpy", "pillow"])
    (tmp_path / "stats.json").write_text('{"mean": [0.5, 0.5, 0.5]}')
    assert len(stoker.open(files(tmp_path, names))) == len(names)


@pytest.mark.parametrize(("folder", "ending"), [("masks", ".png"), ("annotations", "_mask.png"), ("gt", ".png")])
def test_images_beside_their_masks_are_not_two_classes(tmp_path, folder, ending):
    files(tmp_path, [f"images/{n}.jpg" for n in range(4)] + [f"{folder}/{n}{ending}" for n in range(4)])
    data = stoker.open(tmp_path)
    assert (len(data), data.classes, list(data._recipe.source.columns)) == (4, None, ["image", "mask"])
    assert stoker.open(tmp_path, format="folder").classes == sorted([folder, "images"])


def test_numbered_pairs_show_by_their_content(tmp_path):
    for n in range(4):
        save(tmp_path / f"day/{n}.png", noise(8 + n, 9, 3))
        save(tmp_path / f"night/{n}.png", noise(8 + n, 9, 3, seed=1))
    warned("pair by name", tmp_path)


@pytest.mark.parametrize(
    ("other", "split"), [("dev", "val"), ("eval", "test"), ("holdout", "holdout"), ("test1", "test")]
)
@pytest.mark.parametrize("classes", [("cat/", "dog/"), ("a", "b")])
def test_a_folder_of_any_other_split_is_not_training_data(tmp_path, other, split, classes):
    files(tmp_path, [f"{folder}/{name}{folder[:2]}.png" for folder in ("train", other) for name in classes])
    names = [name[:-1] or None for name in classes]
    assert levels_and_classes(stoker.open(tmp_path)) == list(zip((0, 10), names, strict=True))
    assert levels_and_classes(stoker.open(tmp_path, split=split)) == list(zip((20, 30), names, strict=True))


def test_a_pattern_that_joins_splits_says_so(tmp_path):
    files(tmp_path, [f"{split}/{name}/{split[0]}{name}.png" for split in ("train", "val") for name in ("cat", "dog")])
    assert len(warned("val is joined with the training data", tmp_path / "*")) == 4
    assert len(warned("several splits", tmp_path / "*/*/*.png")) == 4
    assert len(stoker.open([tmp_path / "train", tmp_path / "val"])) == 4


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_metadata_files_give_the_labels_of_all_splits(tmp_path, kind):
    import datasets
    import pandas as pd

    for split, labels in {"train": ["dog", "eel", "dog"], "test": ["cat", "eel"]}.items():
        names = [f"batch{n % 2}/{n}.png" for n in range(len(labels))]
        files(tmp_path / "set" / split, names)
        table, path = pd.DataFrame({"file_name": names, "label": labels}), tmp_path / f"set/{split}/metadata.{kind}"
        if kind == "jsonl":
            table.to_json(path, orient="records", lines=True)
        else:
            getattr(table, f"to_{kind}")(path, index=False)
    theirs = datasets.load_dataset("imagefolder", data_dir=str(tmp_path / "set"), cache_dir=str(tmp_path / "hf"))
    for split in ("train", "test"):
        wanted = [(row["image"].getpixel((0, 0)), row["label"]) for row in theirs[split]]
        for data in (
            stoker.open(tmp_path / "set", split=split),
            stoker.open(tmp_path / "set" / split),
            stoker.open(tmp_path / "set" / split / f"metadata.{kind}"),
        ):
            assert (data.classes, levels_and_classes(data)) == (["cat", "dog", "eel"], wanted)


def test_captions_in_a_metadata_file_are_a_field(tmp_path):
    files(tmp_path, [f"{n}.png" for n in range(6)])
    write(tmp_path / "metadata.jsonl", (json.dumps({"file_name": f"{n}.png", "about": f"No. {n}"}) for n in range(6)))
    assert [list(sample.items())[1:] for sample in stoker.open(tmp_path)] == [[("about", f"No. {n}")] for n in range(6)]


def test_a_table_labels_the_flat_folder_of_one_split(tmp_path):
    files(tmp_path, ["train/n01/images/a.png", "train/n02/images/b.png", "val/images/v0.png", "val/images/v1.png"])
    write(tmp_path / "val/val_annotations.txt", ["v0.png\tn02\t0\t1\t20\t30", "v1.png\tn02\t0\t2\t20\t31"])
    for data in (stoker.open(tmp_path, split="val"), stoker.open(tmp_path / "val")):
        assert (data.classes, levels_and_classes(data)) == (["n01", "n02"], [(20, "n02"), (30, "n02")])


def test_a_competitions_folder(tmp_path):
    files(tmp_path, ["train/0.jpg", "train/1.jpg", "train/2.jpg", "test/0.jpg", "test/1.jpg"])
    write(tmp_path / "labels.csv", ["id,breed", "2,pug", "0,boxer", "1,pug"])
    write(tmp_path / "sample_submission.csv", ["id,breed", "0,pug", "1,pug"])
    wanted = [(20, "pug"), (0, "boxer"), (10, "pug")]
    assert (
        levels_and_classes(stoker.open(tmp_path)) == levels_and_classes(stoker.open(tmp_path / "labels.csv")) == wanted
    )
    assert levels_and_classes(stoker.open(tmp_path, split="test")) == [(30, None), (40, None)]


def test_a_table_that_contradicts_the_folders_is_named(tmp_path):
    names = [f"{folder}/{folder[-1]}{n}.png" for folder in ("monday", "friday_") for n in range(3)]
    files(tmp_path, names)
    write(tmp_path / "labels.csv", ["file,label", *(f"{name},{'ab'[n % 2]}" for n, name in enumerate(names))])
    assert warned("labels.csv .the labels in its column 'label'", tmp_path).classes == ["friday_", "monday"]
    assert levels_and_classes(stoker.open(tmp_path, label="label")) == [(10 * n, "ab"[n % 2]) for n in range(6)]


@pytest.mark.parametrize("name", ["imagelabels.mat", "annotations/instances.json", "boxes.xml"])
def test_annotations_of_other_kinds_are_named(tmp_path, name):
    files(tmp_path, ["a.png", "b.png", "c.png"])
    images = [{"id": n, "file_name": f"{each}.png"} for n, each in enumerate("abc")]
    content = {"images": images, "annotations": [{"image_id": 0, "bbox": [0, 0, 1, 1]}]}
    write(tmp_path / name, ['<image name="a.png"/><image name="b.png"/>' if "xml" in name else json.dumps(content)])
    assert len(warned(f"not used: {name}", tmp_path)) == 3


def test_labels_from_the_files_names(tmp_path):
    files(tmp_path, ["train/cat.0.jpg", "train/dog.0.jpg", "val/dog.1.jpg", "test/7.jpg"])
    pattern = re.compile(r"(cat|dog)\.")
    val = stoker.open(tmp_path, split="val", label=pattern)
    assert (val.classes, levels_and_classes(val)) == (["cat", "dog"], [(20, "dog")])
    assert levels_and_classes(stoker.open(tmp_path, split="test", label=pattern)) == [(30, None)]
    assert levels_and_classes(stoker.open(tmp_path / "train/*.jpg", label=pattern)) == [(0, "cat"), (10, "dog")]
    grey_image(tmp_path / "train/eel.0.jpg", 0)
    with pytest.raises(stoker.StokerError, match=r"eel\.0\.jpg, by label="):
        stoker.open(tmp_path, label=pattern)


def test_deep_images_that_would_be_black_are_named_on_opening(tmp_path):
    for name in ("a/p.png", "b/q.png"):
        save(tmp_path / name, np.linspace(0, 4095, 4096).reshape(64, 64).astype(np.uint16))
    warned("bits=12", tmp_path)
    assert len(np.unique(stoker.open(tmp_path, bits=12)[0]["image"])) == 256
    assert np.array_equal(stoker.open(tmp_path, mode="I;16")[0]["image"][..., 0], Image.open(tmp_path / "a/p.png"))


def test_inspect_says_what_was_used_and_what_was_not(command, food):
    write(food / "meta/owners.csv", ["name,phone", "x,1"])
    grey_image(food / "images/baklava/new.jpg", 200)
    result = json.loads(command("inspect", food, "--json"))
    used = {each["what"].rpartition("/")[2]: each["used"] for each in result["usage"]}
    assert used == {"train.txt": True, "test.txt": True, "classes.txt": False, "owners.csv": False, "new.jpg": False}
    assert len(result["warnings"]) == 1
    text = command("inspect", food)
    assert re.search(r"Used\n.*meta/test.txt: the images of the test split", text)
    assert "meta/owners.csv: it names none of the images" in text.partition("Not used")[2]
    assert "1 doubt about" in text
    assert "doubt about" not in command("inspect", food, "--format", "manifest")


@pytest.mark.parametrize("layout", ["table", "lists", "metadata"])
def test_training_runs_to_the_end(train, command, tmp_path, layout):
    root, rows = tmp_path / "data", [(f"{n:02}f3", "ab"[n % 2], "test" if n > 19 else "train") for n in range(24)]
    for name, label, split in rows:
        folder = {"table": "train", "lists": f"images/{label}", "metadata": split}[layout]
        grey_image(root / folder / f"{name}.jpg", 40 + 150 * (label == "b") + int(name[:2]))
    for split in ("train", "test"):
        own = [row for row in rows if row[2] == split]
        if layout == "lists":
            write(root / f"meta/{split}.txt", (f"{label}/{name}" for name, label, _ in own))
        elif layout == "metadata":
            write(root / split / "metadata.csv", ["file_name,label", *(f"{n}.jpg,{label}" for n, label, _ in own)])
    data, flags = root, []
    if layout == "table":
        write(data := root / "labels.csv", ["id,age,breed", *(f"{name},3,{label}" for name, label, _ in rows)])
        flags = ["--label", "breed", "--root", root / "train"]
    train(data, "--model", "linear", "--epochs", 6, "--lr", 0.05, *flags)
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert (metrics["train_samples"], metrics["val_samples"]) == ((22, 2) if layout == "table" else (20, 4))
    assert json.loads(command("evaluate", "run", data, "--json", *flags))["accuracy"] == 1


PETS = [f"{name}/{name[0]}{n}.png" for name in ("cat", "dog") for n in range(4)]


@pytest.mark.parametrize(
    ("name", "header", "cell", "count"),
    [
        ("metadata.csv", "file_name,photographer", lambda n: "xy"[n % 2], 8),
        ("val.txt", "image,label", lambda n: "cat", 3),
        ("train.csv", "image,label", lambda n: "cat", 3),
        ("days.csv", "image,set", lambda n: f"day{n % 2}", 8),
    ],
)
def test_a_stray_table_does_not_take_over_class_folders(tmp_path, name, header, cell, count):
    wanted = levels_and_classes(stoker.open(files(tmp_path, PETS)))
    write(tmp_path / name, [header, *(f"{path},{cell(n)}" for n, path in enumerate(PETS[:count]))])
    assert levels_and_classes(warned(f"not used: {name}", tmp_path)) == wanted


def test_tables_that_add_nothing_change_nothing(tmp_path):
    wanted = levels_and_classes(stoker.open(files(tmp_path, PETS)))
    write(tmp_path / "train.csv", ["image,label", *(f"{path},{path[:3]}" for path in reversed(PETS))])
    write(tmp_path / "test_predictions.csv", ["image,label", *(f"{path},dog" for path in PETS[:2])])
    assert levels_and_classes(stoker.open(tmp_path)) == wanted


def test_an_unfinished_table_does_not_keep_the_images_from_opening(tmp_path):
    files(tmp_path, ["p.png", "q.png", "r.png"])
    write(tmp_path / "todo.csv", ["image,label", "p.png,a", "q.png,b", "r.png,"])
    assert len(warned("line 4 has no single label", tmp_path)) == 3


def test_the_remedies_for_deeper_classes_keep_the_listed_splits(tmp_path):
    names = [f"{domain}/{name}/{domain}{name}{n}.png" for n in (0, 1) for domain in "xy" for name in ("cat", "dog")]
    write(files(tmp_path, names) / "train.txt", names[:4])
    write(tmp_path / "test.txt", names[4:])
    assert (
        len(warned('branch further.*format="manifest"', tmp_path)) == len(stoker.open(tmp_path, format="manifest")) == 4
    )
    inner = stoker.open(tmp_path, label=re.compile(r"([^/]+)/[^/]+$"), split="test")
    assert levels_and_classes(inner) == [(40, "cat"), (50, "dog"), (60, "cat"), (70, "dog")]


def test_metadata_for_one_split_and_folders_for_another(tmp_path):
    files(tmp_path, ["train/p.png", "train/q.png", "test/dog/r.png"])
    write(tmp_path / "train/metadata.csv", ["file_name,label", "p.png,dog", "q.png,cat"])
    test = stoker.open(tmp_path, split="test", format="manifest")
    assert (test.classes, levels_and_classes(test)) == (["cat", "dog"], [(20, "dog")])


def test_a_missing_training_split_is_not_replaced_in_silence(tmp_path):
    files(tmp_path, [f"{split}/{name}/{split}{name}.png" for split in ("val", "test") for name in ("cat", "dog")])
    assert levels_and_classes(warned("no training split", tmp_path)) == levels_and_classes(
        stoker.open(tmp_path, split="val")
    )
