"""Each operator's pixels, against torchvision on Pillow images, PyTorch and SciPy."""

import pickle

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as tv
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from support import epoch, images, noise, photo, real
from torchvision import transforms
from torchvision.transforms import v2

import stoker
from stoker import vision

sides = st.integers(1, 70)


def apply(image, *steps):
    return images(image[None]).map(*steps)[0]["image"]


def pil(image):
    return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)


def difference(ours, theirs):
    theirs = np.atleast_3d(np.asarray(theirs))
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(float) - theirs)


def across_then_down(image, size, method):
    """Pillow's resize with the order of its two passes fixed, as it was until version 13."""
    return image.resize((size[1], image.height), method).resize(size[::-1], method)


@given(sides, sides, st.tuples(sides, sides), st.sampled_from([1, 3]), st.sampled_from([0, 2, 3]))
def test_resize_has_pillows_arithmetic(height, width, size, channels, method):
    image = noise(height, width, channels)
    ours = apply(image, vision.Resize(size, method))
    assert difference(ours, across_then_down(pil(image), size, method)).max() == 0
    assert method == 3 or difference(ours, pil(image).resize(size[::-1], method)).max() <= 1


def test_real_photos_are_within_one_grey_level_of_pillow():
    paths = sorted(real("imagenet").glob("*/*"))
    ours = epoch(stoker.open(real("imagenet"), exif=False).map(vision.Resize(256), vision.CenterCrop(224)))
    theirs = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])
    for path, sample in zip(paths, ours, strict=True):
        error = difference(sample["image"], theirs(Image.open(path).convert("RGB")))
        assert error.max() <= 1
        assert error.mean() < 0.4


@given(sides, sides, st.integers(4, 40), st.sampled_from([None, 41, 60]))
def test_resize_by_the_shorter_side(height, width, size, max_size):
    short, long = sorted([height, width])
    if not max_size or max_size * short >= 2 * long:
        image = noise(height, width, 3)
        theirs = transforms.Resize(size, max_size=max_size)(pil(image))
        assert difference(apply(image, vision.Resize(size, max_size=max_size)), theirs).max() <= 1


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(9, 13), (50, 41)])
def test_resizing_floats_matches_pytorch(size, method, antialias):
    image = photo(31, 37)
    ours = apply(image, vision.Normalize(0.5, 0.5), vision.Resize(size, method, antialias=antialias))
    floats = tv.normalize(tv.to_tensor(image), 0.5, 0.5)
    theirs = tv.resize(floats, size, tv.InterpolationMode(method), antialias=antialias)
    assert difference(ours, theirs).max() < 1e-4


def test_channels_are_resized_independently():
    image = noise(20, 30, 5)
    planes = [apply(image[..., [channel]], vision.Resize((11, 17))) for channel in range(5)]
    assert np.array_equal(apply(image, vision.Resize((11, 17))), np.concatenate(planes, axis=2))


@given(sides, sides, st.tuples(sides, sides))
def test_center_crop(height, width, size):
    image = noise(height, width, 3)
    assert difference(apply(image, vision.CenterCrop(size)), tv.center_crop(pil(image), size)).max() == 0


@given(
    st.sampled_from(["constant", "edge", "reflect", "symmetric"]), st.lists(st.integers(0, 12), min_size=4, max_size=4)
)
def test_padding(mode, padding):
    image = noise(5, 7, 3)
    theirs = tv.pad(pil(image), padding, (1, 2, 3), mode)
    ours = apply(image, vision.RandomCrop(theirs.size[::-1], padding, fill=(1, 2, 3), padding_mode=mode))
    assert difference(ours, theirs).max() == 0


def test_flips():
    image = noise(5, 7, 3)
    assert np.array_equal(apply(image, vision.RandomHorizontalFlip(1), vision.RandomVerticalFlip(0)), image[:, ::-1])
    assert np.array_equal(apply(image, vision.RandomHorizontalFlip(0), vision.RandomVerticalFlip(1)), image[::-1])


@pytest.mark.parametrize("method", ["nearest", "bilinear"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"degrees": (31, 31)},
        {"degrees": (-100, -100), "scale": (1.3, 1.3), "shear": (10, 10, -17, -17), "fill": (9, 8, 7)},
        {"degrees": 0, "scale": (0.71, 0.71)},
        {"degrees": (45, 45), "center": (3, 20)},
    ],
)
def test_affine_matches_torchvision(arguments, method):
    image, mode = photo(40, 53), tv.InterpolationMode(method)
    theirs = transforms.RandomAffine(**arguments, interpolation=mode)(pil(image))
    error = difference(apply(image, vision.RandomAffine(**arguments, interpolation=mode)), theirs)
    assert error.max() <= (method == "bilinear")  # Pillow truncates where we round


@pytest.mark.parametrize(("ours", "scipys"), [("nearest", "nearest"), ("reflect", "reflect"), ("wrap", "grid-wrap")])
def test_affine_fill_modes_match_scipy(ours, scipys):
    image = photo(12, 16)
    warped = apply(
        image, vision.Normalize(0, 1), vision.RandomAffine(0, scale=(0.3, 0.3), subpixel=True, fill_mode=ours)
    )
    centre = np.array([5.5, 7.5])
    for plane, expected in zip(warped, image.transpose(2, 0, 1) / 255, strict=True):
        expected = ndimage.affine_transform(expected, [1 / 0.3] * 2, centre - centre / 0.3, order=1, mode=scipys)
        assert np.abs(plane - expected).max() < 1e-5


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "amount"),
    [(name, factor) for name in ("brightness", "contrast", "saturation") for factor in (0, 0.37, 1.8)]
    + [("hue", turn) for turn in (-0.5, -0.11, 0.02, 0.4)],
)
def test_color_jitter_matches_pillow(name, amount, channels):
    image = noise(120, 100, channels)
    theirs = getattr(tv, f"adjust_{name}")(pil(image), amount)
    assert difference(apply(image, vision.ColorJitter(**{name: (amount, amount)})), theirs).max() == 0


def test_normalize():
    image, mean, std = noise(9, 11, 3), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    ours = apply(image, vision.Normalize(mean, std))
    assert ours.dtype == np.float32
    assert difference(ours, tv.normalize(tv.to_tensor(image), mean, std)).max() < 1e-6
    twice = apply(image, vision.Normalize(mean, std), vision.Normalize(1, 2))
    assert difference(twice, (ours - 1) / 2).max() < 1e-6


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_normalize_with_a_mean_image(axes):
    image, mean = noise(9, 11, 3), noise(9, 11, 3, seed=1) / 255
    expected = ((image - 255 * mean) / 128).transpose(2, 0, 1)
    assert difference(apply(image, vision.Normalize(mean.transpose(axes), 128 / 255)), expected).max() < 1e-5


def test_rgb():
    grey, colour = noise(4, 5, 1), noise(4, 5, 3)
    assert np.array_equal(apply(grey, vision.RGB()), grey.repeat(3, axis=2))
    assert np.array_equal(apply(colour, vision.RGB()), colour)


def test_whitening_matches_the_textbook_formula():
    data = np.array([photo(5, 7, seed=n) for n in range(1500)])
    centred = (data / 255 - (data / 255).mean(axis=(0, 1, 2))).reshape(len(data), -1)
    axes, variances, _ = np.linalg.svd(centred.T @ centred / len(data))
    expected = (centred @ (axes / np.sqrt(variances + 1e-6)) @ axes.T).reshape(data.shape).transpose(0, 3, 1, 2)
    for source in (data, images(data), images(data).batch(100)):
        whitening = pickle.loads(pickle.dumps(vision.ZCAWhitening().fit(source)))
        [batch] = epoch(images(data).map(whitening).batch(len(data)))
        assert np.abs(batch["image"] - expected).max() < 1e-3


def test_operators_take_pillow_images_tensors_and_batches():
    image = noise(6, 8, 3)
    for given_image, expected in [
        (pil(image), image[:, ::-1]),
        (image[..., 0], image[:, ::-1, :1]),
        (tv.to_tensor(image), tv.hflip(tv.to_tensor(image)).numpy()),
    ]:
        [sample] = stoker.source([{"image": given_image}]).map(vision.RandomHorizontalFlip(1))
        assert np.array_equal(sample["image"], expected)
    [batch] = images(np.repeat(image[None], 50, axis=0)).batch(50).map(vision.RandomHorizontalFlip())
    assert {each.tobytes() for each in batch["image"]} == {image.tobytes(), image[:, ::-1].tobytes()}


@pytest.mark.parametrize("field", ["segmentation", "bboxes"])
def test_geometric_operators_refuse_what_they_would_not_move(field):
    data = stoker.source([{"image": noise(8, 8, 3), field: np.zeros((8, 8))}])
    for step in (vision.RandomHorizontalFlip(), vision.Resize(4), vision.RandomAffine(5), vision.CenterCrop(4)):
        with pytest.raises(stoker.StokerError, match=f"not its '{field}'"):
            epoch(data.map(step), on_error="skip")
    assert field in data.map(vision.ColorJitter(0.1), vision.Normalize(0, 1))[0]


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda: apply(noise(4, 4, 3), v2.Resize(2)), "operators of stoker.vision"),
        (lambda: apply(noise(4, 4, 3), transforms.Compose([vision.Resize(2)])), "Wrap it in vision.Apply"),
        (lambda: apply(noise(4, 4, 3), vision.Normalize((124, 116, 104), 58)), "by 255"),
        (lambda: apply(noise(4, 4, 3), vision.Normalize(noise(4, 4, 3), 128)), "by 255"),
        (lambda: apply(noise(4, 4, 3), lambda s: s | {"target": {"boxes": []}}, vision.Resize(2)), "'boxes'"),
        (lambda: apply(noise(4, 4, 3), lambda s: s | {"label": noise(4, 4)}, vision.Resize(2)), "'label'"),
        (lambda: vision.Resize(0), "at least 1"),
        (lambda: vision.Resize((4, 4), max_size=9), "one number"),
        (lambda: vision.Resize(4, "lanczos"), "bicubic"),
        (lambda: vision.RandomCrop(4, padding_mode="wrap"), "symmetric"),
        (lambda: vision.RandomResizedCrop(4, scale=(1, 0.5)), "least, most"),
        (lambda: vision.RandomHorizontalFlip(2), "from 0 to 1"),
        (lambda: vision.ColorJitter(hue=0.6), "0.5"),
        (lambda: vision.Normalize(0, (1, 0, 1)), "zero"),
        (lambda: images(noise(1, 4, 4, 3)).map(vision.ZCAWhitening()), "fit"),
        (lambda: vision.ZCAWhitening().fit(noise(2, 100, 100, 3)), "resize them"),
        (lambda: apply(noise(4, 4, 3), vision.ZCAWhitening().fit(noise(9, 2, 2, 3))), "same steps"),
        (lambda: apply(noise(4, 4, 3), vision.RandomCrop(5)), "4 x 4, too small.*pad_if_needed"),
        (lambda: apply(noise(4, 4, 1), vision.Normalize((0, 0, 0), 1)), "1 channel"),
        (lambda: apply(noise(4, 4, 3), vision.Normalize(np.zeros((5, 5, 3)), 1)), "mean image"),
        (lambda: apply(noise(4, 4, 3), vision.Normalize(0, 1), vision.ColorJitter(1)), "before Normalize"),
        (lambda: apply(np.zeros((8, 8, 3), np.float32), vision.Resize(4)), "float C x H x W"),
        (lambda: stoker.source([{"image": torch.zeros(3, 8, 8).byte()}]).map(vision.Resize(4))[0], "transpose"),
        (lambda: stoker.source([(noise(4, 4, 3), 0)]).map(vision.Resize(4))[0], "is a tuple"),
    ],
)
def test_mistakes_name_their_remedy(mistake, remedy):
    with pytest.raises(stoker.StokerError, match=remedy):
        mistake()
