"""Pascal VOC, as the official download and the usual tools lay it out."""

import numpy as np
import pytest
from PIL import Image
from scenes import objects_in, voc_object, voc_xml, with_files, write
from support import class_folders, epoch, photo, real, save

import stoker
from stoker import vision as v

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
CAT = "cat", 4, 5, 14, 13
OFFICIAL = "<source><database>The VOC2007 Database</database></source>"


def voc(root, texts):
    return with_files(root, texts, "JPEGImages/{}.jpg", "Annotations/{}.xml")


def test_the_real_official_sample():
    root = real("targets/voc")
    objects = [[("dog", 122, 114, 379, 275), ("chair", 74, 0, 428, 375)]]
    assert objects_in(data := stoker.open(root)) == objects
    assert (len(data.classes), data[0]["difficult"].tolist()) == (20, [0, 0])
    classes, numbers = (
        np.asarray(Image.open(next((root / f"Segmentation{n}").iterdir()))) for n in ("Class", "Object")
    )
    data = stoker.open(root, task="segmentation")
    assert np.array_equal(data[0]["mask"], classes)
    assert [data.classes[n] for n in (0, 9, 12)] == ["background", "chair", "dog"]
    assert objects_in(data := stoker.open(root, task="instances")) == objects
    assert np.array_equal(data[0]["masks"], [numbers == 1, numbers == 2])
    with pytest.raises(stoker.StokerError, match="has no keypoints"):
        stoker.open(root, task="keypoints")


def test_the_real_labelme_sample():
    root = real("targets/voc-labelme")
    assert objects_in(stoker.open(root))[0][:2] == [("bus", 84, 20.385, 435, 373.385), ("bus", 1, 99, 107, 282)]
    sample, classes = stoker.open(root, task="instances")[0], stoker.open(root, task="segmentation")[0]["mask"]
    assert [np.unique(classes[mask > 0]).tolist() for mask in sample["masks"]] == [[6], [6], [7]]
    for box, mask in zip(sample["boxes"], sample["masks"], strict=True):
        assert np.allclose(box, Image.fromarray(mask).getbbox(), atol=8)


@pytest.mark.parametrize(
    ("image", "file"),
    [
        ("SPLIT/{}.jpg", "SPLIT/{}.xml"),
        ("images/SPLIT/{}.png", "images/SPLIT/{}.xml"),
        ("images/SPLIT/{}.jpg", "annotations/SPLIT/{}.xml"),
        ("images/SPLIT/{}.jpg", "annotations/{}.jpg.xml"),
        ("set/SPLIT/images/{}.JPG", "set/SPLIT/xmls/{}.XML"),
    ],
)
def test_splits_in_folders_share_their_classes(tmp_path, caplog, image, file):
    for split, name in (("train", "dog"), ("valid", "cat")):
        texts = {f"{split}0": voc_xml(voc_object(name)), f"{split}1": voc_xml()}
        with_files(tmp_path, texts, image.replace("SPLIT", split), file.replace("SPLIT", split))
    train, val = stoker.open(tmp_path), stoker.open(tmp_path, split="val")
    assert (objects_in(train), objects_in(val)) == ([[("dog", *CAT[1:])], []], [[CAT], []])
    assert (train.classes, val.classes, caplog.text) == (["cat", "dog"], ["cat", "dog"], "")


def test_image_sets_in_a_devkit(tmp_path, command):
    root = voc(tmp_path / "VOCdevkit/VOC2012", {name: voc_xml(voc_object(name)) for name in "abcd"} | {"e": None})
    lists = {"train": "ca", "val": "b", "trainval": "abc", "test": "e", "train_val": ["b -1"], "dog_train": ["a  1"]}
    for name, lines in lists.items():
        write(root / f"ImageSets/Main/{name}.txt", list(lines))
    write(root / "ImageSets/Segmentation/train.txt", "d")
    write(tmp_path / "VOCdevkit/VOCcode/VOCinit.m", "%")
    save(root / "SegmentationClass/d.png", np.full((30, 40), 7, np.uint8))
    for split in ("train", "val", "trainval"):
        assert "".join(each[0][0] for each in objects_in(stoker.open(tmp_path, split=split))) == lists[split]
    assert [list(each) for each in stoker.open(tmp_path, split="test")] == [["image"]]
    assert [each["mask"].max() for each in stoker.open(tmp_path, task="segmentation")] == [7]
    assert "also holds" not in command("inspect", tmp_path)
    voc(tmp_path / "VOCdevkit/VOC2007", {"z": voc_xml(voc_object("z"))})
    with pytest.raises(stoker.StokerError, match=r"VOC2007.*VOC2012.*Open one"):
        stoker.open(tmp_path)
    assert [each[0][0] for each in objects_in(stoker.open(tmp_path / "VOCdevkit/VOC20*"))] == ["z", "c", "a"]


@pytest.mark.parametrize(
    ("boxes", "more", "expected"),
    [
        ([(1, 1, 40, 30), (7, 7, 7, 7)], "", [(0, 0, 40, 30), (6, 6, 7, 7)]),
        ([(0, 0, 40, 30), (7, 7, 9, 9)], "", [(0, 0, 40, 30), (7, 7, 9, 9)]),
        ([(1.0, 2.5, 9.0, 9.0)], "", [(1, 2.5, 9, 9)]),
        ([(1, 2.5, 9, 9)], OFFICIAL, [(0, 1.5, 9, 9)]),
        ([(1, 3, 41, 31)], "<source><database>roboflow.ai</database></source>", [(0, 2, 40, 30)]),
    ],
)
def test_each_tools_corners(tmp_path, caplog, boxes, more, expected):
    voc(tmp_path, {"a": voc_xml(*(voc_object(box=box) for box in boxes), more=more)})
    assert (objects_in(stoker.open(tmp_path)), caplog.text) == ([[("cat", *box) for box in expected]], "")


def test_parts_are_no_objects_and_difficult_follows_its_object(tmp_path):
    part = voc_object("hand", (6, 7, 8, 9)).replace("object>", "part>")
    objects = voc_object(more=part + "<difficult/>"), voc_object("dog", (31, 1, 40, 9), "<difficult>1</difficult>")
    data = stoker.open(voc(tmp_path, {"a": voc_xml(*objects, size=(0, 0))}))
    assert (objects_in(data), data[0]["difficult"].tolist()) == ([[CAT, ("dog", 30, 0, 40, 9)]], [0, 1])
    assert data.map(v.CenterCrop(20), v.SanitizeBoundingBoxes())[0]["difficult"].tolist() == [0]


@pytest.mark.parametrize(
    ("encoding", "head"), [("utf-8-sig", "\n"), ("utf-16", ""), ("gbk", '<?xml version="1.0" encoding="GBK"?>')]
)
def test_encodings(tmp_path, encoding, head):
    (voc(tmp_path, {"a": ""}) / "Annotations/a.xml").write_text(head + voc_xml(voc_object(" 猫\r\n")), encoding)
    assert objects_in(stoker.open(tmp_path)) == [[("猫", *CAT[1:])]]


def test_blemishes_are_mended_and_counted(tmp_path, caplog):
    voc(tmp_path, {"a": voc_xml(voc_object(box=(5, 6, 44, 13))), "b": None})
    write(tmp_path / "Annotations/stray.xml", voc_xml())
    assert objects_in(stoker.open(tmp_path)) == [[("cat", 4, 5, 40, 13)]]
    for words in ("box over the image's edge", "annotation file without an image", "image without its annotation"):
        assert f"1 x {words}" in caplog.text


TURNED = "<attributes><attribute><name>rotation</name><value>30.0</value></attribute></attributes>"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (voc_xml(voc_object())[:-9], r"b\.xml: it is not XML"),
        ("", r"b\.xml: it is not XML"),
        ('<!DOCTYPE a [<!ENTITY x "cat">]>' + voc_xml(voc_object("&x;")), r"b\.xml: it declares entities"),
        ("<annotations><image/></annotations>", "its root is <annotations>"),
        (voc_xml(f"<objects>{voc_object()}</objects>"), "does not lie directly"),
        (voc_xml(voc_object(), voc_object("eel")), r"object 2 \(eel\) of .*b\.xml has the class 'eel'"),
        (voc_xml(voc_object(box=(5, "", 9, 9))), r"object 1 \(cat\) of .*b\.xml has no box of four numbers"),
        (voc_xml(voc_object(box=(15, 5, 9, 9))), r"has a box from \(14, 4\) to \(9, 9\)"),
        (voc_xml(voc_object(more=TURNED)), "has a rotation"),
        (voc_xml(voc_object(more="<difficult>maybe</difficult>")), "'maybe' as difficult"),
        (voc_xml(voc_object(), size=(60, 80)), "is 30 x 40, but its annotations are for 60 x 80"),
        (None, r"train\.txt lists b, which has no annotation file"),
    ],
)
def test_a_fault_names_its_file_and_object_or_is_skipped(tmp_path, text, words):
    voc(tmp_path, {"a": voc_xml(voc_object()), "b": text})
    write(tmp_path / "classes.txt", ["dog", "cat"])
    write(tmp_path / "ImageSets/Main/train.txt", ["a", "b"])
    data = stoker.open(tmp_path)
    with pytest.raises(stoker.StokerError, match=rf"b\.jpg: .*{words}"):
        data[1]
    assert [np.array(each["labels"]).tolist() for each in epoch(data.batch(2), on_error="skip", workers=0)] == [[[1]]]


def test_an_edit_is_seen(tmp_path):
    assert objects_in(stoker.open(voc(tmp_path, {"a": voc_xml(voc_object("dog"))})))[0][0][0] == "dog"
    assert objects_in(stoker.open(voc(tmp_path, {"a": voc_xml(voc_object())}))) == [[CAT]]


def test_masks_of_objects_find_their_boxes_in_any_order(tmp_path):
    text = voc_xml(voc_object(), voc_object("dog", (21, 1, 40, 9)))
    numbers = np.zeros((30, 40), np.uint8)
    numbers[5:13, 4:14], numbers[:9, 20:], numbers[-1] = 2, 1, 255
    voc(tmp_path, dict.fromkeys("abc", text))
    for name, mask in zip("abc", (numbers, numbers[::-1], numbers % 2), strict=True):
        save(tmp_path / f"SegmentationObject/{name}.png", mask * (mask < 3))
    data = stoker.open(tmp_path, task="instances")
    assert np.array_equal(data[0]["masks"], [numbers == 2, numbers == 1])
    for index, words in ((1, r"b\.png do not lie in the boxes of .*b\.xml"), (2, r"c\.png")):
        with pytest.raises(stoker.StokerError, match=words):
            data[index]


def test_cvats_masks_in_colours(tmp_path):
    classes, numbers = np.zeros((2, 30, 40), np.uint8)
    classes[5:13, 4:14], classes[20:, :9], classes[20:, 30:] = 2, 1, 1
    numbers[5:13, 4:14], numbers[20:, :9], numbers[20:, 30:] = 1, 2, 3
    colours = np.uint8([[0, 128, 0], [250, 50, 83], [9, 9, 9]])
    lines = ["# label:color_rgb:parts:actions", "background:0,128,0::", "a dog:250,50,83::", "cat:9,9,9:head,hand:"]
    write(tmp_path / "labelmap.txt", lines)
    write(tmp_path / "ImageSets/Segmentation/default.txt", ["my a"])
    save(tmp_path / "SegmentationClass/my a.png", colours[classes])
    save(
        tmp_path / "SegmentationObject/my a.png",
        np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0], [128, 128, 0]])[numbers],
    )
    with pytest.raises(stoker.StokerError, match=r"has masks and no JPEGImages.*root="):
        stoker.open(tmp_path)
    save(tmp_path / "JPEGImages/my a.jpg", photo(30, 40))
    data = stoker.open(tmp_path)
    assert (data.classes, data[0]["mask"].tolist()) == (["background", "a dog", "cat"], classes.tolist())
    data = stoker.open(tmp_path, task="instances")
    assert objects_in(data) == [[CAT, ("a dog", 0, 20, 9, 30), ("a dog", 30, 20, 40, 30)]]
    assert np.array_equal(data[0]["masks"], [numbers == n for n in (1, 2, 3)])


def test_labels_for_whole_images_come_first(tmp_path):
    class_folders(tmp_path / "folders", each=1, size=(30, 40))
    for name in ("cat", "dog"):
        write(tmp_path / f"folders/{name}/0.xml", voc_xml(voc_object()))
    with pytest.warns(stoker.StokerWarning, match="xml"):
        assert [each["label"] for each in stoker.open(tmp_path / "folders")] == [0, 1]
    root = with_files(tmp_path / "table", dict.fromkeys("abcd", voc_xml(voc_object())), file="annotations/{}.xml")
    write(root / "labels.csv", ["image,label", "a.jpg,x", "b.jpg,y", "c.jpg,x", "d.jpg,y"])
    assert [each["label"] for each in stoker.open(root)] == [0, 1, 0, 1]
    for name, count in (("folders", 2), ("table", 4)):
        assert objects_in(stoker.open(tmp_path / name, task="detection")) == [[CAT]] * count
