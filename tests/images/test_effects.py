"""Blur, grey, solarizing, rotation, padding and `RandomApply` agree with torchvision on Pillow images."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from support import epoch, images, noise, photo, plain, save
from torchvision.transforms import v2

import stoker
from stoker import vision
from stoker.errors import SampleError, UsageError
from stoker.torch.fetching import Unknown
from stoker.torch.translation.transforms import translate
from stoker.vision.passes import ImageSpec, ImageStack
from stoker.vision.window import Chain


def ours(pixels, *steps):
    [batch] = epoch(images(pixels).map(*steps).batch(len(pixels)))
    return batch["image"].astype(int)


def theirs(pixels, *steps):
    torch.manual_seed(0)
    transform = v2.Compose(steps)
    given = (Image.fromarray(each[..., 0] if each.shape[2] == 1 else each) for each in pixels)
    return np.array([np.atleast_3d(transform(each)) for each in given], int)


def copies(image, count):
    return np.stack([image] * count)


def views(t):
    return [
        t.RandomResizedCrop(24),
        t.RandomHorizontalFlip(),
        t.RandomApply([t.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
        t.RandomGrayscale(0.2),
        t.RandomApply([t.GaussianBlur(7)]),
        t.RandomSolarize(128, p=0.2),
    ]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "steps",
    [
        lambda t: [t.Grayscale()],
        lambda t: [t.Grayscale(3)],
        lambda t: [t.RandomGrayscale(1)],
        lambda t: [t.RandomGrayscale(0), t.RandomSolarize(9, 0), t.RandomApply([t.GaussianBlur(3)], 0)],
        *(lambda t, level=level: [t.RandomSolarize(level, 1)] for level in (0, 128, 99.2, 255, 256)),
        lambda t: [t.RandomApply([t.RandomSolarize(99, 1), t.RandomVerticalFlip(1), t.ColorJitter((2, 2))], 1)],
        lambda t: [t.RandomRotation((31, 31), fill=7)],
        lambda t: [t.RandomRotation((-100, -100), center=(9, 14))],
        *(lambda t, angle=angle: [t.RandomRotation((angle, angle))] for angle in (0, 90, 180)),
        lambda t: [t.Pad(0)],
        lambda t: [t.Pad((1, 2, 3, 4), 200), t.RandomHorizontalFlip(1), t.Pad((2, 1))],
        lambda t: [t.CenterCrop(8), t.Pad(2, 50), t.CenterCrop((12, 14))],
        *(lambda t, mode=mode: [t.Pad((3, 30), padding_mode=mode)] for mode in ("edge", "reflect", "symmetric")),
    ],
)
def test_pixels_are_torchvisions(steps, channels):
    pixels = noise(3, 23, 30, channels)
    assert np.array_equal(ours(pixels, *steps(vision)), theirs(pixels, *steps(v2)))


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize(
    ("size", "sigma"), [(1, 1), (3, 0.1), (5, 0.45), (23, 2), (23, 0.7), ((3, 9), 1.5), ((61, 23), 50)]
)
def test_the_blur_is_within_one_level(size, sigma, channels):
    pixels = noise(3, 12, 31, channels)
    difference = abs(ours(pixels, vision.GaussianBlur(size, sigma)) - theirs(pixels, v2.GaussianBlur(size, sigma)))
    assert difference.max() <= 1
    assert difference.mean() < 0.002


@pytest.mark.parametrize(
    "steps",
    [
        lambda t: [t.GaussianBlur(9)],
        lambda t: [t.RandomRotation((-10, 50))],
        lambda t: [t.RandomGrayscale(0.3), t.RandomSolarize(100, 0.7)],
        views,
    ],
)
def test_distributions_are_torchvisions(steps):
    def features(batch):
        return batch.mean((1, 2, 3)), batch.std(3).mean((1, 2)), abs(np.diff(batch, axis=1)).mean((1, 2, 3))

    pixels = copies(photo(24, 24), 600)
    drawn, expected = ours(pixels, *steps(vision)), theirs(pixels, *steps(v2))
    for a, b in zip([*features(drawn), drawn[:, 3, 5, 0]], [*features(expected), expected[:, 3, 5, 0]], strict=True):
        assert stats.ks_2samp(a, b, method="asymp").pvalue > 1e-4


def test_draws_within_and_around_random_apply_are_independent():
    image = np.uint8([[[200, 90, 10], [0, 0, 0]], [[0, 0, 0], [0, 0, 0]]])
    inner = vision.RandomApply([vision.RandomVerticalFlip(0.5), vision.RandomGrayscale(0.5)], 0.6)
    outer = vision.RandomApply([vision.RandomSolarize(150, 0.5)], 0.8)
    drawn = ours(copies(image, 8000), vision.RandomHorizontalFlip(0.5), inner, vision.RandomApply([outer], 1))
    _, row, column = np.nonzero(drawn.any(3))
    red, _, blue = drawn.max((1, 2)).T
    counts = np.bincount(4 * row + 2 * (red == blue) + column)
    assert stats.chisquare(counts, 8000 * np.repeat([0.55, 0.15, 0.15, 0.15], 2) / 2).pvalue > 1e-4
    assert stats.binomtest(int((red == 55).sum()), int((red != blue).sum()), 0.4).pvalue > 1e-4


def test_fused_equals_plain(tmp_path):
    for number in range(9):
        save(tmp_path / f"{number}.jpg", photo(40 + number, 60, seed=number))
    erasing = vision.RandomApply([vision.RandomErasing(value="random"), vision.RandomVerticalFlip()])
    chain = [vision.Pad(3), *views(vision), vision.RandomRotation(20), vision.Normalize(0.5, 0.2), erasing]
    for source in (stoker.open(tmp_path), images(noise(9, 30, 30, 3)), images(noise(9, 30, 30, 1))):
        for steps in (chain, chain[:-3]):
            data = source.shuffle().map(*pickle.loads(pickle.dumps(steps))).batch(4)
            assert plain(epoch(data, workers=2)) == plain(list(data)) != plain(epoch(data, seed=1))


def test_frames_of_a_clip_share_their_draws_and_images_of_a_batch_do_not():
    stacks, steps = copies(copies(photo(24, 24), 6), 8), views(vision)[2:]
    clips = ours(stacks, vision.Fields(image="clip"), *steps)
    assert np.array_equal(clips, np.repeat(ours(stacks[:, 0].copy(), *steps)[:, None], 6, axis=1))
    for batch in ours(stacks, vision.Fields(image="batch"), *steps):
        assert len(np.unique(batch, axis=0)) > 3


def test_random_apply_reports_the_moves_of_the_images_that_it_chose():
    vision.RandomApply([vision.RandomHorizontalFlip(1)])._add_to(chain := Chain(), 0)
    keys, spec = np.arange(40, dtype=np.uint64), ImageSpec(1, 2, 1, False)
    [step], out = chain.passes, ImageStack.empty(spec, 40)
    step.run(ImageStack(np.uint8([[[[0], [1]]]]), np.zeros(40, np.int64)), keys, out)
    signs = np.array([np.prod([each.matrix[0] for each in step.moves(key, spec[:2])]) for key in keys[:, None]])
    assert set(signs) == {-1, 1}
    assert np.array_equal(signs < 0, out.array[:, 0, 0, 0])


def test_only_a_random_apply_that_moves_pixels_refuses_an_undeclared_target():
    data = stoker.source({"image": noise(2, 8, 8, 3), "segmentation": noise(2, 8, 8)})
    assert data.map(vision.RandomApply([vision.GaussianBlur(3)]))[0]["image"].shape == (8, 8, 3)
    with pytest.raises(UsageError, match="RandomApply would move the image"):
        data.map(vision.RandomApply([vision.RandomRotation(5)]))[0]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: vision.GaussianBlur(4), "odd"),
        (lambda: vision.GaussianBlur((3, 3, 3)), "kernel_size"),
        (lambda: vision.GaussianBlur(2.5), "kernel_size"),
        (lambda: vision.GaussianBlur(3, 0), "sigma must be above 0"),
        (lambda: vision.GaussianBlur(3, (2, 1)), "least, most"),
        (lambda: vision.Grayscale(2), "1 or 3"),
        (lambda: vision.RandomGrayscale(20), "p must"),
        (lambda: vision.RandomSolarize(0.5), "Multiply it by 255"),
        (lambda: vision.RandomSolarize(300), "threshold"),
        (lambda: vision.RandomApply([vision.RandomRotation(5, expand=True)]), "may change them"),
        (lambda: vision.RandomRotation((5, -5)), "least, most"),
        (lambda: vision.RandomRotation(5, "bicubic"), "RandomRotation interpolates"),
        (lambda: vision.Pad(-1), "padding"),
        (lambda: vision.RandomApply([]), "one or more"),
        (lambda: vision.RandomApply(vision.Grayscale()), "a list"),
        (lambda: vision.RandomApply([vision.Grayscale()], 2), "p must"),
        (lambda: vision.RandomApply([vision.Resize(8)]), "Resize may change"),
        (lambda: vision.RandomApply([vision.Normalize(0, 1)]), "Normalize may change"),
        (lambda: vision.RandomApply([v2.GaussianBlur(3)]), "not torchvision.*vision.Apply"),
    ],
)
def test_bad_arguments(make, words):
    with pytest.raises(UsageError, match=words):
        make()


@pytest.mark.parametrize(
    ("steps", "channels", "error", "words"),
    [
        ([vision.GaussianBlur((3, 17))], 3, SampleError, "at least 9 x 2"),
        ([vision.Normalize(0, 1), vision.GaussianBlur(3)], 3, UsageError, "GaussianBlur takes uint8"),
        ([vision.Normalize(0, 1), vision.RandomSolarize(9, 0)], 3, UsageError, "RandomSolarize takes uint8"),
        ([vision.RandomGrayscale(0)], 4, UsageError, "1 or 3 channels"),
        ([vision.RandomApply([vision.Grayscale()], 0)], 3, UsageError, "use RandomGrayscale"),
    ],
)
def test_unsuitable_images_are_refused_whatever_is_drawn(steps, channels, error, words):
    with pytest.raises(error, match=words):
        ours(noise(2, 8, 8, channels), *steps)


@pytest.mark.parametrize("step", [*views(v2)[2:], v2.GaussianBlur(3), v2.Grayscale(), v2.Pad(2)])
def test_the_drop_in_leaves_the_draws_of_these_to_torch(step):
    """Stored loader states depend on which chains are translated."""
    with pytest.raises(Unknown, match="no fused form"):
        translate(v2.Compose([step, v2.ToImage()]))
