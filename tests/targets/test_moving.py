"""Targets move with their image: as torchvision and Pillow move them, and alike with and without fusion."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scenes import scene
from support import epoch, noise, plain, save
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

import stoker
from stoker import vision as v

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
PAIRS, FLIP = v.Fields(flip_order=[0, 2, 1]), v.RandomHorizontalFlip(1)
NEAREST, EXACT = {"interpolation": "nearest"}, F.InterpolationMode.NEAREST_EXACT
sizes, angles = st.tuples(st.integers(8, 60), st.integers(8, 60)), st.sampled_from([-101.7, -8.9, 17.3, 44.1])
upright = st.one_of(
    st.builds(lambda size: v.Resize(size, **NEAREST), sizes | st.integers(8, 40)),
    st.builds(v.CenterCrop, sizes),
    st.builds(v.Pad, st.lists(st.integers(0, 6), min_size=4, max_size=4)),
    st.builds(v.RandomCrop, sizes, st.integers(0, 4), st.just(True)),
    st.builds(lambda size: v.RandomResizedCrop(size, (0.3, 1), **NEAREST), sizes),
    st.builds(v.RandomHorizontalFlip),
    st.builds(v.RandomVerticalFlip),
    st.builds(lambda size: v.ScaleJitter(size, (0.7, 2), **NEAREST), sizes),
    st.builds(lambda: v.RandomShortestSize([15, 24, 41], 60, **NEAREST)),
    st.builds(lambda: v.RandomZoomOut(side_range=(1, 2), p=0.8)),
    st.builds(lambda size, center: v.LetterBox(size, 0, center=center, **NEAREST), sizes, st.booleans()),
)
turns = st.one_of(
    st.builds(lambda angle: v.RandomRotation((angle, angle)), angles),
    st.builds(lambda angle: v.RandomAffine((angle, angle), scale=(1.23, 1.23), shear=(7, 7)), angles),
)
others = st.one_of(
    st.builds(v.RandomIoUCrop),
    st.builds(v.SanitizeBoundingBoxes, st.sampled_from([1, 5])),
    st.builds(lambda: v.RandomRotation(60, expand=True)),
    st.builds(lambda: v.RandomApply([v.RandomAffine(20, (0.1, 0.1)), v.RandomHorizontalFlip()])),
)


def drawn_by(operators, samples):
    """For each sample and operator: where it puts the points (0, 0) and (100, 100), and the size of its result."""
    probes = np.float32([[[0, 0, 1]], [[100, 100, 1]]])

    def note(sample):
        drawn = sample["keypoints"][:, 0, :2].astype(float).tolist(), sample["image"].shape[:2]
        return sample | {"keypoints": probes, "drawn": [*sample["drawn"], drawn]}

    data = stoker.source([{"image": each["image"], "keypoints": probes, "drawn": []} for each in samples])
    for operator in operators:
        data = data.map(operator, note)
    return [sample["drawn"] for sample in data]


def as_torchvision(operator, drawn, value, fill):
    """Move a Pillow image or torchvision's boxes by torchvision's functions, with the parameters that were drawn."""
    (origin, far), size, given = drawn[0], list(drawn[1]), operator._arguments
    (x, y), (across, down), (height, width) = origin, np.subtract(far, origin) / 100, F.get_size(value)
    if isinstance(operator, v.RandomRotation):
        return F.rotate(value, given["degrees"][0], fill=fill)
    if isinstance(operator, v.RandomAffine):
        return F.affine(value, given["degrees"][0], [0, 0], given["scale"][0], [given["shear"][0], 0], fill=fill)
    if min(across, down) < 0:
        return F.horizontal_flip(value) if across < 0 else F.vertical_flip(value)
    if isinstance(operator, v.RandomResizedCrop):
        box = -y / down, -x / across, size[0] / down, size[1] / across
        return F.resized_crop(value, *map(round, box), size, EXACT)
    value = F.pad(F.resize(value, [round(height * down), round(width * across)], EXACT), [200], fill=fill)
    return F.crop(value, 200 - round(y), 200 - round(x), *size)


@given(st.lists(upright | turns, min_size=1, max_size=4))
def test_boxes_are_torchvisions_and_masks_are_pillows_under_the_same_draws(operators):
    samples = [scene(31 + 4 * n, 45 - 3 * n, 4, seed=n) for n in range(3)]
    ours = epoch(stoker.source(samples).map(PAIRS, *operators), workers=0)
    for sample, result, draws in zip(samples, ours, drawn_by(operators, samples), strict=True):
        boxes = tv_tensors.BoundingBoxes(sample["boxes"], format="XYXY", canvas_size=sample["mask"].shape)
        pictures = [Image.fromarray(each) for each in (sample["mask"], sample["image"], *sample["masks"])]
        has_gone = np.zeros(len(boxes), bool)
        for operator, drawn in zip(operators, draws, strict=True):
            if isinstance(operator, v.RandomAffine):  # torchvision would make a box of the line that is left of it
                has_gone |= ((boxes[:, 2:] - boxes[:, :2]).min(1).values < 1e-3).numpy()
            boxes = as_torchvision(operator, drawn, boxes, 0)
            pictures = [as_torchvision(operator, drawn, each, 0 if n else 255) for n, each in enumerate(pictures)]
        assert np.array_equal(result["image"], pictures[1])  # so the draws were read rightly
        assert np.array_equal(result["mask"], pictures[0])
        assert np.array_equal(result["masks"], np.stack(pictures[2:]))
        np.testing.assert_allclose(result["boxes"][~has_gone], boxes.numpy()[~has_gone], atol=0.01)
        assert (result["boxes"][has_gone, 2:] - result["boxes"][has_gone, :2] < 0.01).all()


def marked(seed):
    """Three squares, each in a channel of its own, with their targets."""
    rng, image, boxes = np.random.default_rng(seed), np.zeros((48, 60, 3), np.uint8), []
    for channel, left in enumerate((2, 22, 42)):
        x, y = left + rng.integers(4), rng.integers(2, 32)
        image[y : y + 14, x : x + 14, channel] = 255
        boxes.append([x, y, x + 14, y + 14])
    boxes, masks = np.float32(boxes), np.moveaxis(image // 255, -1, 0)
    centres = np.column_stack([boxes[:, :2] + 7, [2] * 3])[:, None]
    fields = {"mask": image @ np.uint8([255, 254, 253]), "masks": masks, "boxes": boxes, "keypoints": centres}
    return {"image": image, "twin": image, "labels": np.arange(3), **fields}


def assert_under_its_targets(sample):
    image, mask = sample["image"], sample["mask"]
    assert np.array_equal(sample["twin"], image)
    assert np.array_equal(np.where(mask == 255, 0, mask), image @ np.uint8([255, 254, 253]))
    fields = (sample[name] for name in ("labels", "boxes", "masks", "keypoints"))
    for label, (left, top, right, bottom), plane, [(x, y, is_visible)] in zip(*fields, strict=True):
        rows, columns = np.nonzero(plane)
        assert (image[rows, columns, label] == 255).all()
        # A pixel of a coarse grid counts as a whole, and a later step may enlarge it.
        slack = 1 + 0.3 * max(image.shape[:2])
        assert (left - slack <= columns).all() & (columns < right + slack).all()
        assert (top - slack <= rows).all() & (rows < bottom + slack).all()
        if is_visible and len(rows):
            assert np.hypot(columns + 0.5 - x, rows + 0.5 - y).min() < slack
            assert left - 0.01 <= x <= right + 0.01
            assert top - 0.01 <= y <= bottom + 0.01


@given(st.lists(upright | turns | others, min_size=1, max_size=5))
def test_a_marker_stays_under_its_targets_through_any_chain(operators):
    data = stoker.source([marked(n) for n in range(4)]).map(v.Fields(twin="image"), *operators)
    fused = epoch(data, workers=0)
    assert plain(fused) == plain(list(data))
    for sample in fused:
        assert_under_its_targets(sample)
        if len(sample["labels"]) == 3:
            assert np.array_equal(sample["masks"], np.moveaxis(sample["image"] // 255, -1, 0))


@pytest.mark.parametrize(
    "operators",
    [
        [v.RandomResizedCrop(90), v.RandomHorizontalFlip()],
        [v.ScaleJitter(100, (1, 2)), v.RandomCrop(110, pad_if_needed=True), v.RandomVerticalFlip()],
        [v.RandomZoomOut(), v.RandomIoUCrop(), v.RandomHorizontalFlip()],
        [v.RandomShortestSize([60, 80]), v.Pad(3)],
        [v.LetterBox((90, 150), 0)],
        [v.Mosaic(90, fill=0, scale_range=(0.7, 1))],
    ],
    ids=lambda operators: type(operators[0]).__name__,
)
def test_a_painted_square_fills_its_box_and_has_its_keypoint(operators):
    data = stoker.source([marked(n) for n in range(30)]).map(v.Fields(twin="image"), *operators)
    seen = 0
    for sample in epoch(data.map(v.SanitizeBoundingBoxes(4)), workers=0):
        fields = (sample[name] for name in ("labels", "boxes", "masks", "keypoints"))
        for label, box, plane, [(x, y, is_visible)] in zip(*fields, strict=True):
            (rows, columns), painted = np.nonzero(plane), sample["image"][..., label]
            np.testing.assert_allclose([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], box, atol=0.51)
            assert painted[rows, columns].min() > 50
            assert (sample["mask"][rows, columns] == label + 1).all()
            assert not is_visible or plane[min(int(y), len(plane) - 1), min(int(x), plane.shape[1] - 1)]
            seen += 1
    assert seen > 30


def test_policies_move_targets_and_colours_do_not():
    sample = {name: value for name, value in marked(0).items() if name != "boxes"}
    data, moved = stoker.source([sample] * 60).map(v.Fields(twin="image"), v.RandAugment(1, 20)), 0
    for result in epoch(data, workers=0):
        if not np.array_equal(result["mask"], sample["mask"]):
            moved += 1
            assert np.array_equal(result["twin"], result["image"])
            assert np.array_equal(result["masks"], np.moveaxis(result["image"] // 255, -1, 0))
        else:
            assert np.array_equal(result["twin"], sample["image"])
    assert 10 < moved < 35


RECIPES = {
    "ssd": [v.RandomPhotometricDistort(), v.RandomZoomOut(9), v.RandomIoUCrop(), FLIP, v.Resize((32, 32))],
    "jitter": [v.ScaleJitter(48), v.RandomCrop(48, pad_if_needed=True, fill=7), v.RandomHorizontalFlip()],
    "multi-scale": [v.RandomShortestSize([24, 40], 50), v.RandomHorizontalFlip()],
    "yolo": [v.Mosaic(48, p=0.7), v.RandomAffine(5, (0.1, 0.1), interpolation="bilinear"), v.ColorJitter(0.2)],
    "mirrored": [v.Pad(5, padding_mode="reflect"), v.RandomRotation(30, expand=True), v.LetterBox(40)],
    "floats": [v.Normalize(0.5, 0.5), v.RandomZoomOut(-1), v.RandomResizedCrop(20)],
    "views": [v.Views([v.RandomResizedCrop(20), v.RandomHorizontalFlip()], v.RandomIoUCrop()), v.Resize((9, 9))],
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_fused_files_equal_plain_iteration(recipe, tmp_path, forks):
    samples = [scene(40 + n, 64 - 2 * n, n % 4, seed=n) for n in range(10)]
    for n, sample in enumerate(samples):
        sample["depth"] = noise(*sample["mask"].shape, seed=n) * np.uint16(200)
        sample["image"] = str(save(tmp_path / f"{n}.{'png' if n == 3 else 'jpg'}", sample["image"]))
    steps = pickle.loads(pickle.dumps([*RECIPES[recipe], v.SanitizeBoundingBoxes(), v.Normalize(0.4, 0.2)]))
    data = stoker.source(samples).shuffle().map(v.Decode(), PAIRS, v.Fields(depth="image"), *steps).batch(4)
    expected = plain(list(data))
    assert plain(epoch(data, workers=2)) == expected != plain(epoch(data, seed=1))
    assert plain(epoch(data, workers=2, processes=True)) == expected


def one(sample, *steps):
    [result] = epoch(stoker.source([sample]).map(*steps), workers=0)
    return result


def test_masks_are_sampled_at_pixel_centres_and_never_mixed():
    mask = np.tile(np.arange(12) * 20, (12, 1))
    for given_mask in (mask, mask.astype(np.uint16), torch.tensor(mask), Image.fromarray(mask.astype(np.uint8))):
        result = one({"image": noise(12, 12, 3), "mask": given_mask}, v.Resize(3, "bicubic"))["mask"]
        assert (result.tolist(), result.dtype) == ([[40, 120, 200]] * 3, np.asarray(given_mask).dtype)


def test_a_mask_may_be_a_file_or_have_channels(tmp_path):
    mask, image = noise(6, 8), noise(6, 8, 3)
    for value in (save(tmp_path / "mask.png", mask), (tmp_path / "mask.png").read_bytes()):
        assert np.array_equal(one({"image": image, "mask": value}, FLIP)["mask"], mask[:, ::-1])
    assert np.array_equal(one({"image": image, "mask": image}, FLIP)["mask"], image[:, ::-1])
    assert np.array_equal(one({"image": image, "mask": mask[None]}, FLIP)["mask"], mask[None, :, ::-1])


@pytest.mark.parametrize(
    "make",
    [
        lambda **given: v.Pad(3, **given),
        lambda **given: v.CenterCrop(14, **given),
        lambda **given: v.RandomCrop(14, pad_if_needed=True, **given),
        lambda **given: v.RandomRotation((45, 45), **given),
        lambda **given: v.RandomAffine(0, scale=(0.5, 0.5), **given),
        lambda **given: v.RandomZoomOut(side_range=(2, 2), p=1, **given),
        lambda **given: v.LetterBox((8, 20), **given),
        lambda **given: v.Mosaic(30, scale_range=(0.2, 0.2), **given),
    ],
)
def test_padding_is_no_class(make):
    sample = {"image": noise(8, 8, 3), "mask": np.full((8, 8), 3), "masks": np.ones((1, 8, 8), bool)}
    said = v.Fields(mask_fill=-100)
    for steps, fill in ([make()], 255), ([said, make()], -100), ([said, make(mask_fill=0)], 0):
        result = one(sample, *steps)
        assert set(np.unique(result["mask"])) == {3, fill}
        assert np.array_equal(result["masks"].any(axis=0), result["mask"] == 3)


def test_torchvisions_arguments_for_targets():
    from torchvision import tv_tensors

    sample, fill = scene(8, 8, 2), {tv_tensors.Image: (1, 2, 3), "others": 99}
    for make in (partial(v.Pad, 3), partial(v.RandomCrop, 14, 3), partial(v.RandomRotation, (45, 45))):
        result = one(sample, make(fill=fill), v.SanitizeBoundingBoxes(labels_getter=lambda each: each["labels"]))
        assert (result["image"][0, 0].tolist(), result["mask"][0, 0]) == ([1, 2, 3], 99)
    result = one(sample, v.RandomZoomOut({tv_tensors.Mask: 77}, (2, 2), 1))
    assert (result["mask"] == 77).sum() == 3 * 64


def test_a_mask_that_is_not_marked_as_one_is_never_left_behind_in_silence():
    sample = {"image": noise(8, 8, 3), "parts": Image.fromarray(noise(8, 8) % 6 * 40)}
    with pytest.warns(stoker.StokerWarning, match="parts"):
        one(sample, v.Resize(13))
    assert set(np.unique(one(sample, v.Fields(parts="mask"), v.Resize(13))["parts"])) == set(range(0, 240, 40))


def test_a_fill_that_cannot_be_meant_is_told():
    sample = {"image": noise(8, 8, 3), "mask": np.eye(8, dtype=np.uint8) * 255}
    with pytest.warns(stoker.StokerWarning, match=r"only the values 0 and 255.*mask_fill=0"):
        one(sample, v.Pad(1))
    one(sample, v.RandomCrop(6, pad_if_needed=True))
    with pytest.raises(stoker.StokerError, match="uint8 cannot be padded with -1"):
        one(sample, v.Pad(1, mask_fill=-1))


def test_flips_swap_left_and_right():
    sample = {"image": noise(50, 100, 3), "keypoints": [[[50, 5, 2], [10, 20, 2], [70, 30, 1]]]}
    assert one(sample, PAIRS, FLIP)["keypoints"].tolist() == [[[50, 5, 2], [30, 30, 1], [90, 20, 2]]]
    turned = one(sample, PAIRS, FLIP, v.RandomVerticalFlip(1))["keypoints"]  # two mirrors are a half turn
    assert turned.tolist() == [[[50, 45, 2], [90, 30, 2], [30, 20, 1]]]
    with pytest.warns(stoker.StokerWarning, match="keep their places.*flip_order"):
        assert one(sample, FLIP)["keypoints"][0, :, 0].tolist() == [50, 90, 30]
    person = sample | {"keypoints": np.arange(51.0).reshape(1, 17, 3) // 3}
    with pytest.warns(stoker.StokerWarning, match="taken for COCO's 17"):
        assert one(person, FLIP)["keypoints"][0, :5, 1].tolist() == [0, 2, 1, 4, 3]


def test_a_point_that_has_left_stays_invisible_and_in_its_place():
    sample = {"image": noise(20, 20, 3), "keypoints": [[[1, 10, 2], [10, 10, 2], [15, 5, 1]]]}
    assert one(sample, v.CenterCrop(10), v.Pad(5))["keypoints"].tolist() == [[[1, 10, 0], [10, 10, 2], [15, 5, 1]]]


def test_a_dropped_object_takes_all_its_fields_along():
    sample = scene(20, 20, 3) | {"boxes": [[0, 0, 3, 3], [6, 6, 12, 18], [17, 2, 20, 9]], "iscrowd": [0, 1, 0]}
    sample |= {"names": ["a", "b", "c"], "tracks": torch.arange(3) + 10, "colour": np.arange(3), "image_id": 5}
    said = v.Fields(names="labels", colour="fixed")
    with pytest.warns(stoker.StokerWarning, match=r'Fields\(tracks="labels"\)'):
        result = one(sample, said, v.CenterCrop(10), v.SanitizeBoundingBoxes())
    assert result["boxes"].tolist() == [[1, 1, 7, 10]]
    assert [list(result[name]) for name in ("labels", "iscrowd", "names", "tracks")] == [[1], [1], ["b"], [11]]
    assert np.array_equal(result["masks"], sample["masks"][1:2, 5:15, 5:15])
    np.testing.assert_allclose(result["keypoints"][..., :2], sample["keypoints"][1:2, :, :2] - 5, atol=1e-5)
    assert (result["mask"].shape, len(result["colour"]), result["image_id"]) == ((10, 10), 3, 5)
    crowdless = one(sample, said, v.Fields(tracks="labels"), v.SanitizeBoundingBoxes(drop_crowds=True))
    assert crowdless["names"] == ["a", "c"]
    with pytest.raises(stoker.StokerError, match=r"differ in their number of objects.*'labels': 2"):
        one(sample | {"labels": [1, 2]}, v.SanitizeBoundingBoxes())


def test_an_object_that_has_left_does_not_come_back_by_a_turn():
    sample = {"image": noise(40, 40, 3), "boxes": [[0, 12, 5, 28]], "labels": [1]}
    assert one(sample, v.CenterCrop(20), v.RandomRotation((30, 30)), v.SanitizeBoundingBoxes())["labels"] == []


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_image_without_objects_is_an_ordinary_sample(recipe):
    for empty in ({name: [] for name in ("boxes", "masks", "keypoints", "labels")}, scene(20, 30, 0)):
        result = one(empty | {"image": noise(20, 30, 3)}, PAIRS, *RECIPES[recipe], v.SanitizeBoundingBoxes())
        boxes, masks = (result[name][0] if recipe == "views" else result[name] for name in ("boxes", "masks"))
        assert (boxes.shape, boxes.dtype, masks.ndim, len(masks)) == ((0, 4), np.float32, 3, 0)


def test_boxes_are_tightened_to_their_masks():
    masks = np.zeros((2, 20, 20), np.uint8)
    masks[0, 2:18, 2] = masks[0, 2, 2:18] = masks[1, 7, 8] = 1  # a corner whose box covers the crop, and one pixel
    sample = {"image": noise(20, 20, 3), "masks": masks, "boxes": [[2, 2, 18, 18], [0, 0, 20, 20]], "labels": [4, 5]}
    result = one(sample, v.CenterCrop(10), v.SanitizeBoundingBoxes(tighten=True))
    assert (result["boxes"].tolist(), result["labels"], len(result["masks"])) == ([[3, 2, 4, 3]], [5], 1)


def test_a_further_image_is_interpolated_and_keeps_its_values():
    image, depth = noise(20, 30, 3), np.random.default_rng(0).uniform(0, 900, (20, 30)).astype(np.float32)
    sample = {"image": image, "depth": depth, "right": image, "seg": noise(20, 30), "original": image}
    said = v.Fields(depth="image", right="image", seg="mask", original="fixed")
    result = one(sample, said, v.ColorJitter(0.9), v.Resize((9, 14)), FLIP, v.Normalize(0.5, 0.1))
    for name, method in (("depth", Image.BILINEAR), ("right", Image.BILINEAR), ("seg", Image.NEAREST)):
        expected = np.asarray(Image.fromarray(sample[name]).resize((14, 9), method))[:, ::-1]
        np.testing.assert_allclose(result[name], expected.astype(float), atol=1 if name == "right" else 0.01)
        assert result[name].dtype == sample[name].dtype
    assert np.array_equal(result["original"], image)


def test_fields_holds_from_where_it_stands():
    sample = {"image": noise(8, 8, 3), "mask": noise(8, 8)}
    result = one(sample, FLIP, v.Fields(mask="fixed"), v.RandomVerticalFlip(1))
    assert np.array_equal(result["mask"], sample["mask"][:, ::-1])


def test_targets_move_after_batch_and_with_a_clip():
    samples = [marked(n) for n in range(6)]
    steps = v.RandomResizedCrop(30, **NEAREST), v.RandomHorizontalFlip()
    [batch] = epoch(stoker.source(samples).map(v.Fields(twin="image")).batch(6).map(*steps, v.SanitizeBoundingBoxes()))
    [alone] = epoch(stoker.source([{"image": each["image"]} for each in samples]).batch(6).map(*steps))
    assert np.array_equal(batch["image"], alone["image"])
    for n in range(6):
        assert_under_its_targets({name: values[n] for name, values in batch.items()})
    clip = {"image": np.stack([samples[0]["image"]] * 2), "mask": np.stack([samples[0]["mask"]] * 2)}
    result = one(clip, v.Fields(image="clip"), v.RandomZoomOut(p=1, mask_fill=0), *steps)
    assert np.array_equal(result["mask"], result["image"] @ np.uint8([255, 254, 253]))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"mask": np.zeros((5, 8))}, "'mask' is 5 x 8, but the image is 8 x 8"),
        ({"mask": np.ones(16, int)}, r'shape \(16,\).*Fields\(mask="fixed"\)'),
        ({"boxes": [[5, 5, 2, 2]]}, "widths and heights"),
        ({"boxes": [[np.nan, 0, 2, 2]]}, "row 0 of its 'boxes'"),
        ({"boxes": np.zeros((2, 5))}, "N x 4"),
        ({"boxes": tv_tensors.BoundingBoxes([1, 1, 2, 2], format="XYWH", canvas_size=(8, 8))}, "XYWH"),
        ({"keypoints": np.zeros((17, 3))}, "N x K x 3"),
        ({"target": {"boxes": [[1, 1, 2, 2]]}}, "not nested"),
    ],
)
def test_what_is_no_such_target_is_refused(fields, words):
    with pytest.raises(stoker.StokerError, match=words):
        one({"image": noise(8, 8, 3)} | fields, FLIP)


def test_labels_and_masks_that_are_no_targets_stay_as_they_are():
    images, tags, attention = noise(6, 8, 8, 3), noise(6, 5), noise(6, 7)
    for data in (
        stoker.source({"image": images, "labels": tags, "mask": attention}),
        stoker.source([{"image": a, "labels": b, "mask": c} for a, b, c in zip(images, tags, attention, strict=True)]),
    ):
        for steps in ([v.Normalize(0, 1)], [v.Fields(mask="fixed"), v.RandomCrop(6)]):
            [batch] = epoch(data.map(*steps).batch(6))
            assert plain([batch["labels"], batch["mask"]]) == plain([tags, attention])
