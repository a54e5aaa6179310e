"""YOLO's labels, as Ultralytics, Roboflow, CVAT and LabelImg lay them out."""

import shutil

import fsspec
import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools import mask as rle
from scenes import objects_in, voc_xml, with_files, write
from support import class_folders, epoch, photo, plain, real, save

import stoker
from stoker import vision as v

pytestmark = [
    pytest.mark.filterwarnings("error::stoker.StokerWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools"),
]
ROW, DOG = "1 0.25 0.5 0.25 0.2\n", ("dog", 5, 12, 15, 18)
NAMES = "names: [cat, dog]\n"


def rows_of(file):
    return [list(map(float, line.split())) for line in file.read_text().splitlines()] if file.exists() else []


@pytest.mark.parametrize("split", ["train", "val"])
def test_real_boxes_and_polygons(tmp_path, split):
    root = real("targets/yolo")
    (tmp_path / "images").symlink_to(root / "images")
    (tmp_path / "labels").symlink_to(root / "labels-seg")
    names = yaml.safe_load(shutil.copy(root / "labels-seg/config.yaml", tmp_path / "data.yaml").read_text())["names"]
    boxes, shapes = stoker.open(root / "data.yaml", split=split), stoker.open(tmp_path, split=split, task="instances")
    assert objects_in(stoker.open(root, split=split)) == objects_in(boxes)
    files = sorted((root / f"images/{split}2017").iterdir())
    for file, boxed, shaped in zip(files, boxes, shapes, strict=True):
        width, height = Image.open(file).size
        rows = np.reshape(rows_of(root / f"labels/{split}2017/{file.stem}.txt"), (-1, 5))
        corners = np.c_[rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2] * ([width, height] * 2)
        assert boxed["labels"].tolist() == rows[:, 0].tolist()
        np.testing.assert_allclose(boxed["boxes"], corners, atol=0.01)
        rows = rows_of(root / f"labels-seg/{split}2017/{file.stem}.txt")
        assert [shapes.classes[n] for n in shaped["labels"]] == [names[row[0]] for row in rows]
        for row, mask in zip(rows, shaped["masks"], strict=True):
            polygon = (np.reshape(row[1:], (-1, 2)) * (width, height)).ravel().tolist()
            assert np.array_equal(mask, rle.decode(rle.frPyObjects([polygon], height, width))[..., 0])


ULTRALYTICS, ROBOFLOW = ("images/SPLIT/{}.jpg", "labels/SPLIT/{}.txt"), ("SPLIT/images/{}.jpg", "SPLIT/labels/{}.txt")
SPLITS = "train: images/train\nval: images/valid\n"


def listed(line):
    return {f"{split}.txt": [line.format(split, name) for name in "abc"] for split in ("train", "valid")}


@pytest.mark.parametrize(
    ("folders", "files"),
    [
        (ULTRALYTICS, {"data.yaml": f"path: ../datasets/pets\n{SPLITS}test:\nnames:\n  1: dog\n  0: cat\ndownload: x"}),
        (ULTRALYTICS, {"pets.yml": "path: set\ntrain: [images/train]\nval: ./images/valid/\nnc: 2\n" + NAMES}),
        (ULTRALYTICS, {"data.yaml": "train: /content/x/images/train\nval: D:\\x\\images\\valid\n" + NAMES}),
        (ULTRALYTICS, {"data.yaml": "train: train.txt\nval: valid.txt\n" + NAMES} | listed("./images/{}/{}.jpg")),
        (
            ULTRALYTICS,
            {"data.yaml": "Train: train.txt\nValidation: valid.txt\n" + NAMES} | listed("data/images/{}/{}.jpg"),
        ),
        (ULTRALYTICS, {"classes.txt": "cat\r\ndog\r\n\r\n"}),
        (ROBOFLOW, {"data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n" + NAMES}),
        (ROBOFLOW, {"data.yaml": "train: train\nval: valid\n" + NAMES}),
        (ROBOFLOW, {"data.yaml": NAMES}),
        (("SPLIT/{}.jpg", "SPLIT/{}.txt"), {"train/classes.txt": "cat\ndog", "valid/classes.txt": "cat\ndog"}),
        (
            ("obj_SPLIT_data/{}.jpg", "obj_SPLIT_data/{}.txt"),
            {"obj.data": "classes = 2\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\n"}
            | {"obj.names": "cat\ndog\n"}
            | listed("data/obj_{}_data/{}.jpg"),
        ),
    ],
)
def test_layouts(tmp_path, caplog, folders, files):
    root = tmp_path / "set"
    for split, count in (("train", 1), ("valid", 0)):
        texts = {"a": ROW * count, "b": ROW, "c": None}
        with_files(root, texts, *(each.replace("SPLIT", split) for each in folders))
    written = [write(root / name, text) for name, text in files.items()]
    for path in (tmp_path, *[written[0]] * (written[0].suffix != ".txt")):
        assert objects_in(stoker.open(path)) == [[DOG], [DOG], []]
        assert objects_in(stoker.open(path, split="val")) == [[], [DOG], []]
    assert "1 x image without a label file" in caplog.text
    assert "without an image" not in caplog.text


def test_roboflows_paths_stay_inside_the_dataset(tmp_path):
    for root, row in ((tmp_path, ""), (tmp_path / "set", ROW)):
        with_files(root / "train", {"a": row})
    file = write(tmp_path / "set/data.yaml", f"train: ../train/images\nval: ../valid/images\n{NAMES}roboflow:\n  a: b")
    assert objects_in(stoker.open(file)) == objects_in(stoker.open(tmp_path / "set/train")) == [[DOG]]
    with pytest.raises(stoker.StokerError, match=r"val split at \.\./valid/images, which is not there"):
        stoker.open(file, split="val")


def test_classes_without_names_are_numbers_and_names_stay_text(tmp_path):
    with_files(tmp_path, {"train/a": ROW, "val/a": "3" + ROW[1:]})
    assert stoker.open(tmp_path).classes == ["0", "1", "2", "3"]
    write(tmp_path / "data.yaml", "train: images/train\nnames: {0: no, 1: 010, 3: null}")
    assert stoker.open(tmp_path).classes == ["no", "010", "2", "null"]


@pytest.mark.parametrize(("length", "points"), [(3, "0.5 0.5 2 0.25 0.1 1 0 0 0"), (2, "0.5 0.5 0.25 0.1 0 0")])
def test_keypoints_and_their_sides(tmp_path, length, points):
    with_files(tmp_path, {"a": f"{ROW.strip()} {points}\n{ROW}", "b": ""})
    file = write(tmp_path / "data.yaml", f"train: images\n{NAMES}kpt_shape: [3, {length}]\nflip_idx: [0, 2, 1]")
    data, hidden = stoker.open(file, task="keypoints"), 4 - length
    assert data[0]["keypoints"].tolist() == [[[20, 15, 2], [10, 3, hidden], [0, 0, 0]], [[0, 0, 0]] * 3]
    assert data.map(v.RandomHorizontalFlip(1))[0]["keypoints"][0, 2].tolist() == [30, 3, hidden]
    assert (data[1]["keypoints"].shape, objects_in(stoker.open(file))) == ((0, 3, 3), [[DOG, DOG], []])


def test_polygons_for_each_task(tmp_path):
    square = "1 0.125 0.4 0.375 0.4 0.375 0.6 0.125 0.6\n"
    write(with_files(tmp_path, {"a": square, "b": square + "0 0.5 0.5 1 1"}) / "classes.txt", "cat\ndog")
    assert objects_in(stoker.open(tmp_path)) == [[DOG], [DOG, ("cat", 0, 0, 40, 30)]]
    assert Image.fromarray(stoker.open(tmp_path, task="instances")[0]["masks"][0]).getbbox() == DOG[1:]
    data = stoker.open(tmp_path, task="segmentation")
    assert data.classes[data[0]["mask"][15, 10]] == "dog"
    with pytest.raises(stoker.StokerError, match=r"line 2 of .*b\.txt has no outline"):
        data[1]


def test_the_thin_lines_that_join_parts_and_holes_are_not_drawn(tmp_path):
    outer, hole, apart = (
        [2, 2, 20, 2, 20, 20, 2, 20, 2, 2],
        [8, 8, 8, 14, 14, 14, 14, 8, 8, 8],
        [30, 5, 36, 5, 36, 9, 30, 9],
    )
    corners = np.reshape([*outer, *hole, 2, 2, 20, 2, *apart, 30, 5, 20, 2], (-1, 2)) / (40, 30)
    expected = np.zeros((1, 30, 40), np.uint8)
    expected[0, 2:20, 2:20], expected[0, 8:14, 8:14], expected[0, 5:9, 30:36] = 1, 0, 1
    with_files(tmp_path, {"a": " ".join(map(str, [0, *corners.ravel()]))})
    assert plain(stoker.open(tmp_path, task="instances")[0]["masks"]) == plain(expected)


def test_labels_are_for_the_upright_photo(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    save(with_files(tmp_path, {"a": ROW}) / "images/a.jpg", photo(40, 30), exif=exif)
    assert stoker.open(tmp_path)[0]["boxes"].tolist() == [list(DOG[1:])]
    save(tmp_path / "images/a.jpg", photo(60, 80))
    assert stoker.open(tmp_path)[0]["boxes"].tolist() == [[10, 24, 30, 36]]


def test_blemishes_are_mended_and_counted(tmp_path, caplog):
    rows = f"\ufeff{ROW}\r\n1.0\t0,25  0,5 2.5e-1 .2 \r\n0 0.95 0.5 0.2 1\n0 0.5 0.5 0 0.1\n"
    write(with_files(tmp_path, {"a": rows}) / "labels/classes.txt", "cat\ndog")
    write(tmp_path / "labels/stray.txt", ROW)
    assert objects_in(stoker.open(tmp_path)) == [[DOG, ("cat", 34, 0, 40, 30)]]
    for words in ("repeated object", "box over the image's edge", "box of no area", "label file without an image"):
        assert f"1 x {words}" in caplog.text


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("2 0.5 0.5 0.1 0.1", "has the class 2, which is not listed"),
        ("dog 0.5 0.5 0.1 0.1", "where numbers"),
        ("1,0.5,0.5,0.1,0.1", "where numbers"),
        ("-1 0.5 0.5 0.1 0.1", "a class from 0"),
        ("1 nan 0.5 0.1 0.1", "finite numbers"),
        ("1 0.5 0.5 0.1", "has 4 numbers"),
        ("1 0.5 0.5 0.1 0.1 0.9", "has 6 numbers.*kpt_shape"),
        ("1 20 15 10 6", "has the coordinate 20"),
        ("1 1.3 0.5 0.1 0.1", r"has a box from \(50, "),
    ],
)
def test_a_fault_names_its_file_and_line_or_is_skipped(tmp_path, row, words):
    write(with_files(tmp_path, {"a": ROW, "b": ROW + row}) / "data.yaml", "train: images\n" + NAMES)
    data = stoker.open(tmp_path)
    with pytest.raises(stoker.StokerError, match=rf"b\.jpg: .*line 2 of .*b\.txt .*{words}"):
        data[1]
    assert len(epoch(data.batch(2), on_error="skip", workers=0)[0]["boxes"]) == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("names: [cat, dog", "it is not YAML"),
        ("names:\n  0: cat\n  0: dog", "line 4 gives '0' a second value"),
        ("names: cat dog", "which is no list"),
        ("names: {cat: 0, dog: 1}", "a name for each number"),
        (NAMES + "nc: 3", "2 names, but another number"),
        (NAMES + "kpt_shape: 17", "kpt_shape should be"),
        (NAMES + "kpt_shape: [3, 3]\nflip_idx: [1, 2, 0]", "flip_idx should swap"),
    ],
)
def test_bad_settings_are_told(tmp_path, text, words):
    file = write(with_files(tmp_path, {"a": ROW}) / "data.yaml", "train: images\n" + text)
    for path in (file, tmp_path):
        with pytest.raises(stoker.StokerError, match=rf"data\.yaml: .*{words}"):
            stoker.open(path)


def test_a_blank_line_among_the_classes_is_told(tmp_path):
    write(with_files(tmp_path, {"a": ROW}) / "classes.txt", "cat\n\ndog")
    with pytest.raises(stoker.StokerError, match=r"classes\.txt: line 2 is blank"):
        stoker.open(tmp_path)


def test_a_list_is_followed_without_walking_the_folders_around_its_images(tmp_path, caplog):
    with_files(tmp_path, {"a": ROW, "other/b": None}, "{}.jpg", "{}.txt")
    write(tmp_path / "other/notes.txt", "no label")
    write(tmp_path / "train.txt", "a.jpg")
    write(tmp_path / "data.yaml", "train: train.txt\rnames: [cat, dog]")
    assert (objects_in(stoker.open(tmp_path)), caplog.text) == ([[DOG]], "")


def test_splits_that_lists_give_are_never_joined_in_silence(tmp_path):
    write(with_files(tmp_path, {"a": ROW, "b": ROW}) / "val.txt", "images/b.jpg")
    with pytest.warns(stoker.StokerWarning, match=r"val\.txt is not used"):
        assert len(stoker.open(tmp_path)) == 2
    for name in "ab":
        write(tmp_path / f"Annotations/{name}.xml", voc_xml())
    write(tmp_path / "ImageSets/Main/train.txt", "a")
    write(tmp_path / "ImageSets/Main/val.txt", "b")
    assert len(stoker.open(tmp_path)) == 1


def test_one_label_file_for_two_images(tmp_path):
    save(with_files(tmp_path, {"a": ROW}) / "images/a.png")
    with pytest.raises(stoker.StokerError, match=r"a\.txt has the name of 2 images"):
        stoker.open(tmp_path)[0]


def test_class_folders_and_captions_are_no_labels(tmp_path):
    class_folders(tmp_path / "a/train", each=1)
    write(tmp_path / "a/data.yaml", "train: train\n" + NAMES)
    assert [each["label"] for each in stoker.open(tmp_path / "a")] == [0, 1]
    with_files(tmp_path / "b", {"a": "2 dogs", "b": "1 cat"}, "{}.jpg", "{}.txt")
    with pytest.warns(stoker.StokerWarning, match="annotations that are not used"):
        assert list(stoker.open(tmp_path / "b")[0]) == ["image"]


def test_samples_are_the_same_from_a_url_a_cache_and_other_processes(tmp_path, forks):
    with_files(tmp_path / "train", {"a": ROW, "b": "", "c": None})
    write(tmp_path / "data.yaml", "train: ../train/images\nval: val.txt\n" + NAMES)
    write(tmp_path / "val.txt", "train/images/a.jpg")
    fsspec.filesystem("memory").put(str(tmp_path), url := f"memory://{tmp_path.name}", recursive=True)

    def batches(data, **options):
        return plain(epoch(data.map(v.RandomResizedCrop(9)).batch(3), **options))

    expected = batches(data := stoker.open(tmp_path))
    assert batches(stoker.open(url)) == batches(data.cache()) == batches(data, workers=1, processes=True) == expected
    assert objects_in(stoker.open(f"{url}/data.yaml", split="val")) == [[DOG]]
