"""Fields that geometry would leave behind, and images of four or five dimensions."""

import warnings

import albumentations
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import epoch, noise, plain, save
from torchvision.transforms import v2

import stoker
from stoker import vision

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
H, W = 10, 12
FLIP, IMAGE = vision.RandomHorizontalFlip(), noise(H, W, 3)


def warned(run):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        run()
    return [str(each.message) for each in seen if each.category is stoker.StokerWarning]


SIZED = {
    "H x W": np.zeros((H, W)),
    "H x W x C": np.zeros((H, W, 2)),
    "N x H x W": np.zeros((7, H, W)),
    "a tensor": torch.zeros(1, H, W),
    "a Pillow image": Image.new("L", (W, H)),
    "a list": [np.zeros(3), np.zeros((H, W))],
    "lists of numbers": [[0] * W] * H,
}


@pytest.mark.parametrize("kind", SIZED)
def test_a_field_of_the_images_size_gets_one_warning(kind, tmp_path):
    value, path = SIZED[kind], save(tmp_path / "a.jpg", IMAGE)
    for data in (
        stoker.source([{"image": IMAGE, "seg": value}] * 20),
        stoker.source([{"image": IMAGE, "targets": [{"id": 1}, {"seg": value}]}] * 20),
        stoker.source({"image": np.stack([IMAGE] * 20), "seg": [value] * 20}),
        stoker.source({"image": [path] * 20, "seg": [value] * 20}).map(vision.Decode()),
    ):
        moved = data.map(FLIP, dict, vision.RandomAffine(5))
        [message] = warned(lambda moved=moved: (epoch(moved, workers=2), list(moved)))
        assert "RandomHorizontalFlip moves the image but not its 'seg'" in message
        assert 'vision.Fields(seg="fixed")' in message
        epoch(data.map(vision.Fields(seg="fixed"), FLIP))
        epoch(data.map(vision.ColorJitter(0.1), vision.Normalize(0, 1)))


def test_each_field_and_each_data_set_gets_its_own_warning():
    data = stoker.source({"image": noise(4, H, W, 3), "seg": noise(4, H, W), "depth": noise(4, H, W, 1)})
    for moved in (data.map(FLIP), data.map(FLIP), data.batch(2).map(FLIP)):
        assert len(warned(lambda moved=moved: epoch(moved))) == 2
    [message] = warned(lambda: epoch(data.map(vision.Fields(seg="fixed"), FLIP, vision.Fields(depth="fixed"), FLIP)))
    assert "'depth'" in message


def test_a_field_of_the_size_that_a_later_operator_meets():
    data = stoker.source([{"image": IMAGE, "seg": noise(6, 6)}])
    epoch(data.map(vision.Resize((6, 6))))
    for run in (list, epoch):
        assert len(warned(lambda run=run: run(data.map(vision.Resize((6, 6)), FLIP)))) == 1


def test_other_shapes_get_no_warning():
    data = stoker.source({"image": noise(8, 8, 8, 3), "label": np.arange(8), "vector": noise(8, 8), "n": ["a"] * 8})
    epoch(data.map(FLIP).batch(8).map(FLIP, vision.CutMix(num_classes=8)))


def test_worker_processes_give_one_warning_in_the_training_process():
    data = stoker.source({"image": noise(40, H, W, 3), "seg": noise(40, H, W)}).map(FLIP).batch(4)
    [message] = warned(lambda: [epoch(data, workers=2, processes=True) for _ in range(2)])
    assert "not its 'seg'" in message


def test_fixed_lasts_through_later_steps_and_changes_no_draw():
    images, steps = noise(12, H, W, 3), (vision.RandomCrop(8), FLIP, vision.Normalize(0, 1))
    fields = {"image": images, "label": np.arange(12), "mask": noise(12, H, W), "depth": noise(12, 8, 8)}

    def pipeline(data, *declared):
        data = data.map(*declared[:1]).map(dict).cache().map(steps[0], *declared[1:], *steps[1:])
        return data.batch(4).map(FLIP, vision.MixUp(num_classes=12))

    data = pipeline(stoker.source(fields), vision.Fields(mask="fixed"), vision.Fields(depth="fixed"))
    with stoker.Loader(data) as loader:
        ours = list(loader)
        assert "RandomCrop + RandomHorizontalFlip + Normalize" in loader.explain()
    expected = epoch(pipeline(stoker.source({"image": images, "label": np.arange(12)})))
    assert plain([batch["image"] for batch in ours]) == plain([batch["image"] for batch in expected])
    assert np.array_equal(np.concatenate([batch["mask"] for batch in ours]), fields["mask"])


def test_mixing_warns_of_what_it_leaves_unmixed():
    data = stoker.source({"image": noise(4, H, W, 3), "label": np.arange(4), "depth": noise(4, H, W)}).batch(4)
    [message] = warned(lambda: epoch(data.map(vision.CutMix(num_classes=4))))
    assert "CutMix mixes the images but not their 'depth'" in message


def test_apply_warns_of_what_it_does_not_move():
    data = stoker.source([{"image": IMAGE, "depth": noise(H, W)}] * 3)
    for transform in (v2.RandomHorizontalFlip(), albumentations.RandomGridShuffle(), ImageOps.mirror):
        [message] = warned(lambda transform=transform: epoch(data.map(vision.Apply(transform))))
        assert "'depth'" in message
        epoch(data.map(vision.Fields(depth="fixed"), vision.Apply(transform)))
    epoch(data.map(vision.Apply(v2.Compose([v2.ColorJitter(0.1), v2.Grayscale()]))))
    both = albumentations.Compose([albumentations.HorizontalFlip(p=1)], additional_targets={"depth": "mask"})
    assert np.array_equal(data.map(vision.Apply(both))[0]["depth"], noise(H, W)[:, ::-1])


def test_apply_leaves_a_fixed_mask_alone():
    data = stoker.source([{"image": IMAGE, "mask": noise(H, W)}]).map(vision.Fields(mask="fixed"))
    [sample] = data.map(vision.Apply(v2.RandomHorizontalFlip(1)))
    assert plain(sample) == plain({"image": IMAGE[:, ::-1], "mask": noise(H, W)})


@pytest.mark.parametrize("kinds", [{"seg": "classes"}, {"depth": "clip"}, {"image": "fixed"}, {"seg": None}])
def test_other_kinds_are_refused(kinds):
    with pytest.raises(stoker.StokerError, match="Fields takes"):
        vision.Fields(**kinds)


STILL = np.stack([IMAGE] * 6)  # six equal frames
RANDOM = vision.RandomResizedCrop(8), FLIP, vision.ColorJitter(0.4), vision.RandomErasing()


def distinct(images):
    return len({each.tobytes() for each in images})


def test_a_clips_frames_get_the_draw_of_one_image():
    clips = stoker.source({"image": np.stack([STILL] * 5)})
    expected = [np.stack([s["image"]] * 6) for s in stoker.source([{"image": IMAGE}] * 5).map(*RANDOM)]
    with pytest.warns(stoker.StokerWarning, match=r'Fields\(image="clip"\).*Fields\(image="batch"\)') as seen:
        assert plain([sample["image"] for sample in epoch(clips.map(*RANDOM))]) == plain(expected)
    assert len(seen) == 1
    assert plain([sample["image"] for sample in clips.map(vision.Fields(image="clip"), *RANDOM)]) == plain(expected)
    epoch(clips.map(vision.Resize(4), vision.Normalize(0, 1)))


def test_a_source_of_batches_draws_as_batch_does():
    [ours] = epoch(stoker.source([{"image": STILL}]).map(vision.Fields(image="batch"), *RANDOM))
    [expected] = stoker.source({"image": STILL}).batch(6).map(*RANDOM)
    assert plain(ours) == plain(expected)
    assert distinct(ours["image"]) == 6


def test_each_clip_of_a_batch_has_one_draw():
    clips = stoker.source({"image": np.stack([STILL] * 4), "label": np.arange(4)})
    data = clips.batch(4).map(*RANDOM, vision.CutMix(num_classes=4), vision.Normalize(0, 1))
    [batch] = epoch(data)
    assert batch["image"].shape == (4, 6, 3, 8, 8)
    assert (distinct(batch["image"]), [distinct(clip) for clip in batch["image"]]) == (4, [1] * 4)
    assert plain(batch) == plain(data[0])


def test_grey_frames_and_batches_without_a_channel_axis():
    grey, flip = noise(6, H, W), vision.RandomHorizontalFlip(1)
    as_clip = stoker.source([{"image": grey}]).map(vision.Fields(image="clip"))
    for data in (as_clip, stoker.source({"image": grey}).batch(6)):
        assert np.array_equal(data.map(flip)[0]["image"], grey[:, :, ::-1, None])


@pytest.mark.parametrize("shape", [(6, 10, 12), (40, 30, 20)])
def test_grey_frames_do_not_pass_for_one_image(shape):
    frames, flip = noise(2, *shape), vision.RandomHorizontalFlip(1)
    data = stoker.source({"image": frames})
    for unsaid in (data, data.batch(2)):
        [message] = warned(lambda unsaid=unsaid: epoch(unsaid.map(flip)))
        assert 'Fields(image="image")' in message
        assert 'Fields(image="clip")' in message
    for kind, expected in (("image", frames[:, :, ::-1]), ("clip", frames[..., ::-1, None])):
        said = data.map(vision.Fields(image=kind))
        for batches in (said.map(flip).batch(2), said.batch(2).map(flip)):
            assert np.array_equal(epoch(batches)[0]["image"], expected)


def test_an_image_with_a_few_bands_is_no_clip():
    bands = noise(2, 20, 20, 13)
    assert np.array_equal(stoker.source({"image": bands}).map(vision.CenterCrop(18))[0]["image"], bands[0, 1:-1, 1:-1])
