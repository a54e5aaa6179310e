"""COCO files and paired folders: read as pycocotools and Pillow read them, with blemishes mended and faults told."""

import io
import json
import os
import shutil

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from scenes import annotation, coco_file, edited
from support import class_folders, epoch, noise, photo, plain, real, save

import stoker
from stoker import vision as v
from stoker.sources.annotated.layouts import coco
from stoker.storage.cache import cache_folder

pytestmark = [
    pytest.mark.filterwarnings("error::stoker.StokerWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools"),
]


def assert_as_pycocotools(file, task):
    theirs, data = COCO(file), stoker.open(file, task=task)
    assert len(data) == len(theirs.imgs)
    for sample in data:
        objects = theirs.imgToAnns[sample["image_id"]]
        assert [data.classes[n] for n in sample["labels"]] == [theirs.cats[o["category_id"]]["name"] for o in objects]
        assert sample["iscrowd"].tolist() == [each.get("iscrowd", 0) for each in objects]
        boxes = np.reshape([each["bbox"] for each in objects], (-1, 4))
        np.testing.assert_allclose(sample["boxes"], np.c_[boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], atol=0.02)
        if task == "instances":
            assert sample["masks"].shape == (len(objects), *sample["image"].shape[:2])
            assert all(map(np.array_equal, sample["masks"], map(theirs.annToMask, objects)))
        else:
            assert sample["keypoints"].reshape(-1).tolist() == [x for each in objects for x in each["keypoints"]]


@pytest.mark.parametrize("split", ["train", "val"])
def test_real_coco(split):
    root = real("targets/coco")
    assert_as_pycocotools(root / f"annotations/instances_{split}2017.json", "instances")
    assert_as_pycocotools(root / f"annotations/person_keypoints_{split}2017.json", "keypoints")
    people = stoker.open(root, split=split, task="keypoints")
    for sample, flipped in zip(people, people.map(v.RandomHorizontalFlip(1)), strict=True):
        assert np.array_equal(flipped["keypoints"][:, 1::2, 1:], sample["keypoints"][:, 2::2, 1:])


def test_random_polygons_and_both_kinds_of_runs_are_drawn_as_pycocotools_draws_them(tmp_path):
    rng, objects = np.random.default_rng(0), []
    for number in range(900):
        corners = (rng.uniform(-12, 52, 2 * rng.integers(3, 9)).round(number % 3) for _ in range(1 + number % 4 // 3))
        outline = [each.tolist() for each in corners]
        if number % 10 < 2:  # with holes and several parts
            mask = np.asfortranarray(photo(30, 40, seed=number)[..., 0] > rng.integers(-1, 256), np.uint8)
            edges = np.flatnonzero(np.diff(mask.T.ravel(), prepend=0, append=2))
            counts = rle.encode(mask)["counts"].decode() if number % 2 else np.diff(edges, prepend=0).tolist()
            outline = {"size": [30, 40], "counts": counts}
        own = {"segmentation": outline, "iscrowd": int(number % 10 == 0)}
        objects.append(annotation(2**33 + number, 1 + number % 2, category=(1, 7, 90)[number % 3], **own))
    file = coco_file(tmp_path / "coco.json", objects)
    assert_as_pycocotools(file, "instances")
    assert stoker.open(file).classes == ["cat", "ant", "dog"]


@pytest.fixture(scope="module")
def triangles(tmp_path_factory):
    objects = [
        annotation(n, 1 + n % 2, (n, n, 20, 15), segmentation=[[n, n, n + 20, n + 4, n + 7, n + 15]]) for n in range(9)
    ]
    return coco_file(tmp_path_factory.mktemp("coco") / "coco.json", objects)


GEOMETRY = [v.RandomResizedCrop(50), v.RandomHorizontalFlip(), v.Pad(9, padding_mode="reflect"), v.RandomIoUCrop()]
GEOMETRY += [
    v.RandomCrop(25, 6, True),
    v.RandomRotation(30),
    v.SanitizeBoundingBoxes(6, tighten=True),
    v.ScaleJitter(44),
]


@given(st.lists(st.sampled_from(GEOMETRY), max_size=4))
def test_outlines_that_are_drawn_last_equal_masks_that_are_drawn_first(triangles, operators):
    data = stoker.open(triangles, task="instances").map(*operators).batch(3)
    assert plain(epoch(data, workers=0)) == plain(list(data))


def test_only_the_objects_that_remain_are_drawn(triangles, monkeypatch):
    from stoker.formats import outlines

    shapes, draw = [], outlines.draw_outlines
    monkeypatch.setattr(outlines, "draw_outlines", lambda *given: shapes.append(given[-1].shape) or draw(*given))
    data = stoker.open(triangles, task="instances").take(1).map(v.CenterCrop((10, 12)), v.SanitizeBoundingBoxes(9))
    [sample] = epoch(data)
    assert set(shapes) == {sample["masks"].shape} == {(3, 10, 12)}


def test_objects_as_a_mask_of_classes(tmp_path):
    objects = [annotation(1, 1, (6, 6, 2, 2), 90), annotation(2, 1, (4, 4, 8, 8), 7)]
    data = stoker.open(coco_file(tmp_path / "coco.json", objects), task="segmentation")
    expected = np.zeros((30, 40), np.uint8)
    expected[4:12, 4:12], expected[6:8, 6:8] = 2, 3
    assert (data.classes, plain(data[0]["mask"])) == (["background", "cat", "ant", "dog"], plain(expected))


@pytest.mark.parametrize(
    ("file", "images"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),  # the official one
        ("annotations/instances_{}.json", "images/{}"),  # CVAT
        ("{}/_annotations.coco.json", "{}"),  # Roboflow
        ("{}/labels.json", "{}/data"),  # FiftyOne
        ("{}.json", "images"),
        ("download/annotations/{}.json", "download/{}_images"),
    ],
)
def test_layouts(tmp_path, file, images):
    for split, count in (("train", 3), ("valid", 2)):
        coco_file(tmp_path / file.format(split), [annotation(1, count)], count, tmp_path / images.format(split))
    for data in (stoker.open(tmp_path, split="val"), stoker.open(tmp_path / file.format("valid"))):
        assert [sample["boxes"].tolist() for sample in data] == [[], [[4, 5, 14, 13]]]
    assert len(stoker.open(tmp_path)) == 3
    assert "boxes" not in stoker.open(tmp_path, format="images")[0]


def test_splits_and_joined_datasets_share_their_classes(tmp_path):
    own = [{"id": 1, "name": "dog"}, {"id": 2, "name": "eel"}]
    first = coco_file(tmp_path / "train/_annotations.coco.json", [annotation(1, 1, category=90)], 1)
    second = coco_file(tmp_path / "valid/_annotations.coco.json", [annotation(1, 1)], 1, categories=own)
    for data in (stoker.open(tmp_path), stoker.open(tmp_path, split="val"), stoker.open([first, second])):
        assert data.classes == ["cat", "ant", "dog", "eel"]
        assert {label for sample in epoch(data.map(v.Pad(1))) for label in sample["labels"]} == {2}
    joined = stoker.open([first, second], task="segmentation")
    assert [joined.classes[sample["mask"].max()] for sample in joined] == ["dog", "dog"]


def test_class_folders_stay_classes_unless_a_task_is_given(tmp_path):
    class_folders(tmp_path)
    whole = {"images": [{"id": 1, "file_name": "cat/0.png"}], "annotations": [annotation(1, 1, (1, 1, 5, 5))]}
    (tmp_path / "boxes.json").write_text(json.dumps(whole | {"categories": [{"id": 1, "name": "eye"}]}))
    assert stoker.open(tmp_path).classes == ["cat", "dog"]
    assert stoker.open(tmp_path, task="detection")[0]["boxes"].tolist() == [[1, 1, 6, 6]]


@pytest.mark.parametrize(
    "write",
    [
        lambda whole: json.dumps(whole, indent=2, sort_keys=True).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda whole: json.dumps(whole, ensure_ascii=False).encode("utf-16"),
        lambda whole: json.dumps(whole | {"results": whole["annotations"]}).encode(),
        lambda whole: json.dumps(whole).replace('"image_id": 2', '"image_id": "2"').replace(": 30", ": 30.0").encode(),
        lambda whole: json.dumps(whole).replace('"file_name": "', r'"file_name": "C:\\work\\').encode(),
        lambda whole: json.dumps(whole).replace(', "height": 30, "width": 40', "").encode(),
        lambda whole: json.dumps(json.loads(json.dumps(whole), parse_int=str)).encode(),
        lambda whole: json.dumps(whole).replace("[[", "[").replace("]]", "]").encode(),
        lambda whole: json.dumps(whole).replace('"bbox": [4, 5, 10, 8]', '"area": 80').encode(),
    ],
)
def test_files_as_tools_write_them(tmp_path, write):
    file = coco_file(tmp_path / "coco.json", [annotation(1, 2)], categories=[{"id": 1, "name": "café"}])
    expected = plain(list(stoker.open(file, task="instances")))
    file.write_bytes(write(json.loads(file.read_text())))
    data = stoker.open(file, task="instances")
    assert (plain(list(data)), data.classes) == (expected, ["café"])


def test_blemishes_are_mended_and_counted(tmp_path, caplog):
    square = annotation(0, 1)["segmentation"]
    objects = [
        annotation(1, 1, (30, -2, 10.5, 10), segmentation=[[1, 2, 3, 4], *square], keypoints=[41, 5, 2]),
        annotation(2, 1, (5, 5, 0, 4)),
        annotation(3, 1, segmentation=[[1, 2, 3, 4]]),
        annotation(4, 1, bbox=None, segmentation={"size": [30, 40], "counts": [65, 3, 27, 4, 1101]}),
        annotation(5, 99),
    ]
    file = coco_file(tmp_path / "coco.json", objects)
    for _ in range(2):  # also from the cache
        caplog.clear()
        sample = stoker.open(file, task="instances")[0]
        assert sample["boxes"].tolist() == [[30, 0, 40, 8], [2, 5, 4, 9]]
        assert sample["masks"].sum(axis=(1, 2)).tolist() == [80, 7]
        for counted in (
            "1 x box over the image's edge, clipped",
            "1 x box of no area",
            "2 x polygon",
            "1 x object of no",
        ):
            assert counted in caplog.text
    assert stoker.open(file, task="keypoints")[0]["keypoints"].tolist() == [[[41, 5, 0]], [[0, 0, 0]], [[0, 0, 0]]]


@pytest.mark.parametrize(
    ("task", "fault", "words"),
    [
        ("detection", {"category_id": 3}, "has the class 3, which is not listed"),
        ("detection", {"bbox": [9, 9, -4, 4]}, r"has a box from \(9, 9\) to \(5, 13\)"),
        ("detection", {"bbox": [50, 9, 4, 4]}, "has a box .* in an image 40 wide"),
        ("detection", {"bbox": [1, 2, 3]}, "has no box of four numbers"),
        ("detection", {"bbox": [1, 2, float("nan"), 4]}, "has no box of four numbers"),
        ("instances", {"segmentation": []}, "has no outline"),
        ("instances", {"segmentation": [[1, 1, 5, 1, 5, 5, 3]]}, "has a polygon of 7 numbers"),
        ("instances", {"segmentation": [[1, 1, 5, 1, 5, 1e30]]}, "has a corner"),
        ("instances", {"segmentation": [[1, 1, 5, 1, 5, None]]}, "has a segmentation that is no polygon"),
        ("instances", {"segmentation": {"size": [40, 30], "counts": [5, 1195]}}, "has a mask of 40 x 30"),
        ("instances", {"segmentation": {"size": [30, 40], "counts": [5, 9999]}}, "has run lengths that add up to"),
        ("instances", {"segmentation": {"size": [30, 40], "counts": "1~o"}}, "is unreadable"),
        ("keypoints", {"keypoints": [1, 1, 2, 3]}, "has 4 numbers as keypoints"),
    ],
)
def test_a_fault_names_its_file_and_object_or_is_skipped(tmp_path, task, fault, words):
    objects = [annotation(1, 1, keypoints=[5, 6, 2]), annotation(77, 2) | fault, annotation(3, 3)]
    data = stoker.open(file := coco_file(tmp_path / "coco.json", objects), task=task)
    for steps in ([], [v.Normalize(0, 1)], [v.RandomResizedCrop(8)], [v.Views(v.Pad(1))]):
        with pytest.raises(stoker.StokerError, match=rf"2\.jpg: object 77 of .*coco\.json {words}"):
            epoch(data.map(*steps).batch(3), workers=0)
        assert epoch(data.map(*steps).batch(3), on_error="skip", workers=0)[0]["image_id"].tolist() == [1, 3]
    if task != "detection":
        assert len(list(stoker.open(file))) == 3


@pytest.mark.parametrize(
    ("edit", "arguments", "words"),
    [
        (lambda whole: whole["categories"].append({"id": 1, "name": "eel"}), {}, "share the id 1"),
        (lambda whole: whole["images"][0].pop("file_name"), {}, "lacks its"),
        (lambda whole: whole["images"][1].update(id=1), {}, "both have the id 1"),
        (lambda whole: whole["annotations"][0].update(segments_info=[]), {}, "panoptic"),
        (lambda whole: whole["annotations"][0].update(bbox=[0.1, 0.2, 0.5, 0.5]), {}, "shares of the sides"),
        (lambda whole: whole.update(annotations=[annotation(1, 1, (20, 20, 30, 28))] * 10), {}, "far corners"),
        (lambda whole: [each.update(file_name="gone.jpg") for each in whole["images"]], {}, "root="),
        (dict, {"task": "keypoints"}, "has no keypoints"),
        (dict, {"task": "boxes"}, "'detection'"),
        (dict, {"task": "detection", "label": "name"}, "Leave out label"),
        (dict, {"draft": 16}, "draft="),
    ],
)
def test_what_cannot_be_read_is_told(tmp_path, edit, arguments, words):
    file = edited(coco_file(tmp_path / "coco.json", [annotation(1, 1)]), edit)
    with pytest.raises((stoker.StokerError, stoker.StokerWarning), match=words):
        list(stoker.open(file, **arguments))


def test_packing_hides_no_fault_and_leaves_no_target_behind(tmp_path, command):
    file = coco_file(tmp_path / "data/coco.json", [annotation(1, 1), annotation(77, 2, category=3)])
    assert "object 77" in command("pack", file, "packed", status=1)
    assert "not their targets" in command("pack", file, "packed", "--short-side", 16, status=1)


def test_a_task_needs_annotations(tmp_path):
    for path in (class_folders(tmp_path), tmp_path / "cat/0.png", tmp_path / "*/*.png"):
        with pytest.raises(stoker.StokerError, match="has no annotations for task='detection'"):
            stoker.open(path, task="detection")


def test_an_exif_rotation_that_the_annotations_contradict(tmp_path):
    file, exif = coco_file(tmp_path / "coco.json", [annotation(1, 1)], count=1), Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "1.jpg", photo(30, 40), exif=exif)
    for data in (stoker.open(file), stoker.open(file).map(v.Resize((8, 8)))):
        with pytest.raises(stoker.StokerError, match=r"1\.jpg: the image is 40 x 30, but .* 30 x 40.*exif=False"):
            epoch(data)
    assert stoker.open(file, exif=False)[0]["image"].shape == (30, 40, 3)
    save(tmp_path / "1.jpg", photo(40, 30), exif=exif)  # annotated upright
    assert epoch(stoker.open(file).map(v.Pad(1)))[0]["image"].shape == (32, 42, 3)


def test_annotations_are_parsed_once_and_are_never_stale(tmp_path, monkeypatch):
    parses, parse = [], coco.parse
    monkeypatch.setattr(coco, "parse", lambda *given: parses.append(1) or parse(*given))
    file = coco_file(tmp_path / "coco.json", [annotation(1, 1)])

    def left_edge():
        return stoker.open(file)[0]["boxes"][0, 0], len(parses)

    assert (left_edge(), left_edge(), len(stoker.open(file, task="instances")), len(parses)) == ((4, 1), (4, 1), 3, 1)
    before = file.stat()
    file.write_text(file.read_text().replace(": [4, 5", ": [6, 5"))  # of the same size, and dated back
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert left_edge() == (6, 2)
    [kept] = (cache_folder() / "annotations").iterdir()
    damaged = kept.read_bytes().replace(np.float32(6).tobytes(), np.float32(7).tobytes())
    kept.unlink()
    kept.write_bytes(damaged)
    assert (left_edge(), left_edge()) == ((6, 3), (6, 3))
    monkeypatch.setenv("STOKER_CACHE", str(file))  # no folder can be made there
    assert stoker.open(file, task="instances")[0]["masks"].sum() == 80


def test_samples_are_the_same_from_a_url_a_cache_and_other_processes(tmp_path, either_start):
    coco_file(
        tmp_path / "a/train/_annotations.coco.json", [annotation(1, 1), annotation(2, 3), annotation(3, 2, category=5)]
    )
    pairs(tmp_path / "b", "images/{}.jpg", "masks/{}.png")
    fsspec.filesystem("memory").put(str(tmp_path), url := f"memory://{tmp_path.name}", recursive=True)

    def batches(data, **options):
        return plain(epoch(data.shuffle().map(v.RandomResizedCrop(9)).batch(3), on_error="skip", **options))

    for name, task in (("a", "instances"), ("b", "segmentation")):
        data = stoker.open(tmp_path / name, task=task)
        expected = batches(data)
        assert batches(stoker.open(f"{url}/{name}", task=task)) == batches(data.cache()) == expected
        assert batches(data, workers=1, processes=True) == expected


def pairs(root, image, mask, names=("a1", "a10", "b")):
    """Each mask is all of its image's number."""
    for number, name in enumerate(names):
        save(root / image.format(name), np.full((10, 12, 3), 50 * number, np.uint8))
        save(root / mask.format(name), np.full((10, 12), number, np.uint8))
    return root


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/SPLIT/{}.jpg", "masks/SPLIT/{}.png"),
        ("images/SPLIT/city/{}.jpg", "annotations/SPLIT/city/{}_mask.png"),
        ("SPLIT/img/{}.png", "SPLIT/labels/{}.png"),
        ("SPLIT/{}.jpg", "SPLIT_masks/{}_mask.tif"),
        ("SPLIT_images/image_{}.jpg", "SPLIT_masks/mask_{}.png"),
        ("SPLIT/{}.png", "SPLITannot/{}.png"),
        ("SPLIT/{}.rf.3f.jpg", "SPLIT/{}.rf.3f_mask.png"),
        ("set/img_dir/SPLIT/{}.jpg", "set/ann_dir/SPLIT/{}.jpg.png"),
    ],
)
def test_paired_folders(tmp_path, image, mask):
    pairs(tmp_path, image.replace("SPLIT", "train"), mask.replace("SPLIT", "train"))
    pairs(tmp_path, image.replace("SPLIT", "val"), mask.replace("SPLIT", "val"), names=["c", "d"])
    for split, count in (("train", 3), ("val", 2)):
        found = [
            (round(each["image"].mean() / 50), each["mask"].tolist()) for each in stoker.open(tmp_path, split=split)
        ]
        assert sorted(found) == [(n, [[n] * 12] * 10) for n in range(count)]


def with_palette(values):
    image = Image.fromarray(values)
    image.putpalette(noise(768).tobytes())
    return image


VALUES = np.uint8([0, 9, 12, 255])[noise(10, 12) % 4]


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (with_palette(VALUES), VALUES),
        (Image.fromarray(VALUES * np.uint16(200)), VALUES * np.uint16(200)),
        (Image.fromarray(VALUES).convert("RGBA"), VALUES),
        (Image.fromarray(VALUES > 9), (VALUES > 9).astype(np.uint8)),
    ],
)
def test_masks_keep_their_values(tmp_path, image, expected):
    image.save(pairs(tmp_path, "images/{}.jpg", "masks/{}.png", ["a"]) / "masks/a.png")
    assert plain(stoker.open(tmp_path)[0]["mask"]) == plain(expected)
    [batch] = epoch(stoker.open(tmp_path).map(v.RandomVerticalFlip(1)).batch(1))
    assert plain(batch["mask"][0]) == plain(expected[::-1])


def test_a_real_palette_mask(tmp_path):
    for source, folder in (("JPEGImages", "images"), ("SegmentationClass", "masks")):
        shutil.copytree(real("targets/voc") / source, tmp_path / folder)
    assert np.unique(stoker.open(tmp_path)[0]["mask"]).tolist() == [0, 9, 12, 255]


def test_a_black_and_white_jpeg_is_rounded_with_a_warning(tmp_path):
    mask = np.zeros((40, 40), np.uint8)
    mask[7:22, 11:30] = 255
    save(tmp_path / "images/a.jpg", photo(40, 40))
    save(tmp_path / "masks/a.jpg", mask)
    with pytest.warns(stoker.StokerWarning, match="rounded to 0 or 255"):
        assert plain(stoker.open(tmp_path)[0]["mask"]) == plain(mask)


def as_jpeg(values):
    Image.fromarray(values).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.unlink(), "has no mask for a10"),
        (lambda path: save(path.with_suffix(".bmp")), "has the masks"),
        (lambda path: save(path, noise(5, 6)), r"is 10 x 12, but its mask .*a10\.png is 5 x 6"),
        (lambda path: save(path, noise(10, 12, 3)), r"a10\.png: it has colours"),
        (lambda path: path.write_bytes(as_jpeg(noise(10, 12) % 4)), "it is a JPEG"),
        (lambda path: path.write_bytes(path.read_bytes()[:45]), r"its mask .*a10\.png"),
    ],
)
def test_a_bad_mask_names_its_files_or_is_skipped(tmp_path, caplog, spoil, words):
    spoil(pairs(tmp_path, "images/{}.jpg", "masks/{}.png") / "masks/a10.png")
    save(tmp_path / "masks/stray.png")
    data = stoker.open(tmp_path)
    assert "1 x mask without an image" in caplog.text
    for steps in ([], [v.Normalize(0, 1)], [v.RandomResizedCrop(8)]):
        with pytest.raises(stoker.StokerError, match=rf"a10\.jpg: .*{words}"):
            epoch(data.map(*steps).batch(3), workers=0)
        assert epoch(data.map(*steps).batch(3), on_error="skip", workers=0)[0]["mask"][:, 0, 0].tolist() == [0, 2]
