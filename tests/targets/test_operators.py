"""The operators of detection's recipes draw as torchvision's do; mosaics, views and batches hold what they should."""

from collections import deque

import numpy as np
import pytest
import torch
from PIL import Image
from scenes import annotation, coco_file, scene
from scipy import stats
from support import epoch, noise, photo, plain, save
from torchvision import tv_tensors
from torchvision.transforms import v2

import stoker
from stoker import vision as v
from stoker.formats.images import encoded

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
BOXES = np.float32([[5, 4, 25, 20], [30, 10, 58, 38], [12, 25, 20, 33]])


def assert_alike(ours, theirs):
    for a, b in zip(np.transpose(ours), np.transpose(theirs), strict=True):
        assert stats.ks_2samp(a.round(2), b.round(2), method="asymp").pvalue > 1e-4


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ScaleJitter", [(70, 30), (0.3, 2)]),
        ("RandomShortestSize", [[20, 30, 50], 70]),
        ("RandomZoomOut", [0, (1, 3), 0.7]),
        ("RandomIoUCrop", []),
        ("RandomIoUCrop", [0.4, 0.9, 0.8, 1.5, [0.3, 0.5], 5]),
    ],
)
def test_sizes_and_boxes_are_distributed_as_torchvisions(name, arguments):
    def features(size, boxes):
        return [*size, len(boxes), *np.asarray(boxes, float).mean(axis=0)]

    image, count = noise(40, 60, 3), 400
    data = stoker.source([{"image": image, "boxes": BOXES}] * count).map(getattr(v, name)(*arguments))
    transform = v2.Compose([getattr(v2, name)(*arguments), v2.SanitizeBoundingBoxes(labels_getter=None)])
    given = Image.fromarray(image), tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(40, 60))
    theirs = (transform(*given) for _ in range(count))
    assert_alike(
        [features(each["image"].shape[:2], each["boxes"]) for each in epoch(data, workers=0)],
        [features(picture.size[::-1], boxes) for picture, boxes in theirs],
    )


def test_photometric_distortion_is_torchvisions():
    image = photo(12, 12) // np.uint8([1, 2, 3])
    fixed = [(1.2, 1.2), (0.6, 0.6), (1.4, 1.4), (0.04, 0.04)]
    [batch] = epoch(stoker.source({"image": [image] * 1500}).map(v.RandomPhotometricDistort(*fixed, 0.6)).batch(1500))
    transform = v2.RandomPhotometricDistort(*fixed, 0.6)
    theirs = np.stack([transform(Image.fromarray(image)) for _ in range(1500)])
    possible = {np.sort(each, axis=2).tobytes() for each in theirs}  # in any order of the channels
    assert {np.sort(each, axis=2).tobytes() for each in batch["image"]} == possible
    assert_alike(batch["image"].mean(axis=(1, 2)), theirs.mean(axis=(1, 2)))


@pytest.mark.parametrize("angle", [0, 17.3, 90, -133.1, 180])
def test_an_expanding_rotation_is_pillows(angle):
    image = noise(21, 34, 3)
    [ours] = stoker.source([{"image": image}]).map(v.RandomRotation((angle, angle), expand=True))
    assert np.array_equal(ours["image"], Image.fromarray(image).rotate(angle, expand=True))


def test_a_letterbox_keeps_the_aspect_ratio():
    data = stoker.source([{"image": np.zeros((20, 40, 3), np.uint8), "boxes": [[0, 0, 40, 20]]}])
    for operator, box in [
        (v.LetterBox(61), [0, 15, 61, 45]),
        (v.LetterBox((30, 80), center=False), [0, 0, 60, 30]),
        (v.LetterBox(64, scaleup=False), [12, 22, 52, 42]),
    ]:
        [sample] = data.map(operator)
        expected = np.full_like(sample["image"], 114)
        expected[box[1] : box[3], box[0] : box[2]] = 0
        assert (sample["boxes"].tolist(), sample["image"].tolist()) == ([box], expected.tolist())


def tiles(count):
    """Image n is all of the level n, and is its one object."""
    return stoker.source(
        [
            {"image": np.full((20, 24, 3), n, np.uint8), "boxes": [[0, 0, 24, 20]], "labels": [n], "number": n}
            for n in range(count)
        ]
    )


@pytest.mark.parametrize("after_batch", [False, True])
def test_a_mosaic_has_four_images_under_their_boxes(after_batch):
    data = tiles(40).batch(40).map(v.Mosaic(32)) if after_batch else tiles(40).map(v.Mosaic(32)).batch(40)
    [batch] = epoch(data)
    assert plain(batch) == plain(data[0])
    for number, image, boxes, labels in zip(*map(batch.get, ("number", "image", "boxes", "labels")), strict=True):
        expected = np.full((32, 32, 3), 114)
        for (left, top, right, bottom), label in zip(boxes.round().astype(int), labels, strict=True):
            expected[top:bottom, left:right] = label
        assert (image.tolist(), len(labels), labels[0]) == (expected.tolist(), 4, number)
    assert len({label for labels in batch["labels"] for label in labels[1:]}) > 30


def test_a_mosaic_never_sees_held_out_samples():
    train, held_out = tiles(20).split(0.5)
    seen = {label for sample in epoch(train.map(v.Mosaic(32))) for label in sample["labels"]}
    assert seen.isdisjoint(sample["number"] for sample in held_out)
    with pytest.raises(stoker.StokerError, match="Call split before it"):
        tiles(20).map(v.Mosaic(32)).split(0.5)
    with pytest.raises(stoker.StokerError, match="Put it before filter"):
        tiles(20).filter(bool).map(v.Mosaic(32))


def test_a_mosaic_names_or_replaces_a_bad_partner(tmp_path, fresh):
    file = coco_file(tmp_path / "coco.json", [annotation(n, n) for n in range(1, 7)], count=6)
    (tmp_path / "6.jpg").write_bytes(b"no image")
    data = stoker.open(file, task="instances").map(v.Mosaic(32))
    with pytest.raises(stoker.StokerError, match=r"Mosaic joins it with .*6\.jpg"):
        epoch(data.take(5))
    kept = epoch(data.batch(6), on_error="skip")
    assert kept[0]["image_id"].tolist() == [1, 2, 3, 4, 5]
    assert plain(epoch(data.batch(6), on_error="skip", workers=1, processes=True)) == plain(kept)


def test_views_are_drawn_apart_from_one_decode(tmp_path, monkeypatch):
    decoded, decode = [], encoded.decode
    monkeypatch.setattr(encoded, "decode", lambda *given: decoded.append(1) or decode(*given))
    for n in range(8):
        save(tmp_path / f"{n}.jpg", photo(40, 50, seed=n))
    chain, files = [v.RandomResizedCrop(16), v.ColorJitter(0.4)], stoker.open(tmp_path)
    data = files.map(v.Views(chain, chain, v.CenterCrop(8), []), v.Normalize(0, 1)).batch(8)
    [batch] = epoch(data, workers=0)
    assert len(decoded) == 8
    assert plain(batch) == plain(data[0])
    first, second, small, whole = batch["image"]
    assert (type(batch["image"]), first.shape, second.shape) == (tuple, (8, 3, 16, 16), (8, 3, 16, 16))
    assert not any(map(np.array_equal, first, second))
    assert np.array_equal(whole, files.map(v.Normalize(0, 1)).batch(8)[0]["image"])
    assert np.array_equal(small, whole[..., 16:24, 21:29])


def test_each_view_has_targets_of_its_own():
    sample = scene(20, 30, 2) | {"boxes": [[0, 0, 4, 4], [12, 8, 18, 12]], "number": 3}
    views = v.Views(v.RandomHorizontalFlip(1), [v.CenterCrop(10), v.SanitizeBoundingBoxes()])
    [batch] = epoch(stoker.source([sample] * 2).map(v.Fields(flip_order=range(3)), views).batch(2))
    assert [each[1].tolist() for each in batch["boxes"]] == [[[26, 0, 30, 4], [12, 8, 18, 12]], [[2, 3, 8, 7]]]
    assert [each[1].tolist() for each in batch["labels"]] == [[0, 1], [1]]
    assert plain([each[1] for each in batch["mask"]]) == plain([sample["mask"][:, ::-1], sample["mask"][5:15, 10:20]])
    assert batch["number"].tolist() == [3, 3]


def test_objects_are_listed_whether_or_not_a_batch_has_equal_counts():
    samples = [scene(12, 12, count) | {"ids": np.arange(count), "size": np.array([12, 12])} for count in (3, 3, 0, 1)]
    for batch in epoch(stoker.source(samples).batch(2)):
        listed = [name for name, value in batch.items() if isinstance(value, list)]
        assert (listed, batch["mask"].shape) == (["masks", "boxes", "keypoints", "labels", "ids"], (2, 12, 12))
    [batch] = epoch(stoker.source(samples).map(v.CenterCrop(12)).batch(4, pad=-1))
    assert batch["labels"].tolist() == [[0, 1, 2], [0, 1, 2], [-1, -1, -1], [0, -1, -1]]
    assert (batch["boxes"].shape, batch["keypoints"].shape, batch["masks"].shape) == (
        (4, 3, 4),
        (4, 3, 3, 3),
        (4, 3, 12, 12),
    )
    assert (batch["masks"][2].max(), batch["boxes"][2].max()) == (0, -1)


def test_objects_are_listed_even_if_every_image_has_as_many():
    samples = [{"image": noise(12, 12, 3), "boxes": BOXES, "labels": np.arange(3)}] * 4
    for data in (
        stoker.source(samples),
        stoker.source(samples).map(v.CenterCrop(12), dict),
        stoker.source(deque(samples)),
    ):
        for batch in (data.batch(4)[0], *epoch(data.batch(4), workers=0)):
            assert plain([batch["boxes"], batch["labels"]]) == plain([[np.asarray(BOXES)] * 4, [np.arange(3)] * 4])
        assert data.batch(4, pad=0)[0]["boxes"].shape == (4, 3, 4)


def test_what_is_dense_or_need_be_no_objects_is_stacked():
    arrays = {"image": noise(4, 4, 4, 3), "boxes": np.stack([BOXES] * 4)}
    planes, words = {"image": noise(4, 4, 3), "masks": noise(3, 4, 4)}, {"boxes": BOXES, "labels": np.arange(3)}
    for given, name in ((arrays, "boxes"), ([planes] * 4, "masks"), ([words] * 4, "boxes")):
        data = stoker.source(given).batch(4)
        assert data[0][name].shape[:2] == epoch(data, workers=0)[0][name].shape[:2] == (4, 3)


@pytest.mark.parametrize("task", ["detection", "instances", "keypoints"])
def test_batches_train_torchvisions_detection_models(task, tmp_path):
    from torchvision.models import detection
    from torchvision.models.detection.rpn import AnchorGenerator
    from torchvision.ops import MultiScaleRoIAlign

    objects = [
        annotation(1, 1, keypoints=[8, 8, 2, 0, 0, 0]),
        annotation(2, 1, (0, 0, 3, 3)),
        annotation(3, 3, category=90),
    ]
    steps = v.CenterCrop((26, 30)), v.RandomShortestSize([20, 30]), v.SanitizeBoundingBoxes(), v.Normalize(0, 1)
    data = stoker.open(coco_file(tmp_path / "coco.json", objects), task=task)
    backbone, pool = torch.nn.Conv2d(3, 4, 4, 4), MultiScaleRoIAlign(["0"], 2, 1)
    backbone.out_channels = 4
    options = {"min_size": 32, "max_size": 48, "rpn_anchor_generator": AnchorGenerator(((8,),), ((1.0,),))}
    options |= {"box_roi_pool": pool, "box_batch_size_per_image": 4}
    kind, more = {
        "detection": (detection.FasterRCNN, {}),
        "instances": (detection.MaskRCNN, {"mask_roi_pool": pool}),
        "keypoints": (detection.KeypointRCNN, {"keypoint_roi_pool": pool, "num_keypoints": 2}),
    }[task]
    model = kind(backbone, len(data.classes) + 1, **options, **more)
    [batch] = epoch(data.map(*steps).batch(3), output="torch")
    fields = [name for name in ("boxes", "masks", "keypoints") if name in batch]
    targets = [
        {name: batch[name][n] for name in fields} | {"labels": each + 1} for n, each in enumerate(batch["labels"])
    ]
    assert [len(each["boxes"]) for each in targets] == [1, 0, 1]
    assert torch.isfinite(sum(model(list(batch["image"]), targets).values()))


def test_batches_train_segformer(tmp_path):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    for n in range(2):
        save(tmp_path / f"images/{n}.jpg", photo(28, 40, seed=n))
        save(tmp_path / f"masks/{n}.png", noise(28, 40) % 3)
    sizes = {"depths": [1] * 4, "hidden_sizes": [4] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 4}
    model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=3, **sizes))
    data = stoker.open(tmp_path).map(v.RandomCrop(64, pad_if_needed=True), v.Normalize(0.5, 0.25)).batch(2)
    [batch] = epoch(data, output="torch")
    assert torch.isfinite(model(pixel_values=batch["image"], labels=batch["mask"].long()).loss)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: v.Views(), "a chain of operators"),
        (lambda: v.Views([v2.Resize(3)]), "operators of stoker.vision"),
        (lambda: v.Fields(flip_order=[1, 2, 0]), "in pairs"),
        (lambda: v.RandomZoomOut(side_range=(0.5, 2)), "from 1"),
        (lambda: v.RandomShortestSize([]), "empty"),
        (lambda: v.Pad(1, {"mask": 3}), "The keys of fill"),
        (lambda: stoker.source([{"image": noise(8, 8, 3)}]).map(v.RandomIoUCrop())[0], 'needs "boxes"'),
        (lambda: tiles(2).map(v.SanitizeBoundingBoxes(tighten=True))[0], 'needs "masks"'),
        (
            lambda: tiles(2).map(v.Pad(1), lambda s: s | {"label": 0}).batch(2).map(v.CutMix(num_classes=2))[0],
            "'boxes'",
        ),
    ],
)
def test_mistakes_are_told(mistake, words):
    with pytest.raises(stoker.StokerError, match=words):
        mistake()
