"""Images of more than 8 bits. OpenCV writes the files, since Pillow cannot write 16-bit colour."""

import json
import warnings

import cv2
import numpy as np
import pytest
from PIL import Image
from support import epoch, noise, plain, save

import stoker
from stoker import vision

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


def ramp(top, channels=1, low=0, dtype=np.uint16):
    values = np.linspace(low, top, 24 * 32 * channels)
    return np.random.default_rng(0).permutation(values).reshape(24, 32, channels).astype(dtype)


def written(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), values[..., ::-1])
    return path


def decoded(path, *steps, **arguments):
    data = stoker.source([path]).map(vision.Decode(**arguments), *steps)
    [sample] = epoch(data)
    assert plain(sample) == plain(data[0])
    return sample["image"]


@pytest.mark.parametrize("suffix", ["png", "tif", "pnm"])
@pytest.mark.parametrize(("channels", "mode"), [(1, "I;16"), (3, "RGB;16")])
def test_bits_are_kept_or_scaled(suffix, channels, mode, tmp_path):
    values = ramp(4095, channels)
    path = written(tmp_path / f"a.{suffix}", values)
    assert plain(decoded(path, mode=mode)) == plain(values)
    assert (decoded(path, bits=12) == values >> 4).all()
    assert np.array_equal(decoded(path, mode=mode, bits=12), np.rint(values / 4095 * 65535))
    flipped = decoded(path, vision.RandomHorizontalFlip(1), vision.Normalize(0, 1), mode=mode, bits=12)
    assert np.abs(flipped - values[:, ::-1].transpose(2, 0, 1) / 4095).max() < 1e-5
    with pytest.raises(stoker.StokerError, match=r"to 4095, and 10 bits hold 0 to 1,023"):
        decoded(path, bits=10)
    with pytest.warns(stoker.StokerWarning, match=rf'a\.{suffix} .*nearly black.*bits=12.*mode="{mode}"'):
        assert decoded(path).max() <= 16


def test_resizing_keeps_more_than_8_bits(tmp_path):
    values = ramp(1000)
    expected = Image.fromarray(values[..., 0].astype(np.float32)).resize((10, 9), Image.Resampling.BILINEAR)
    ours = decoded(written(tmp_path / "a.png", values), vision.Resize((9, 10)), mode="I;16")
    assert np.abs(ours[0] * 65535 - expected).max() < 0.01
    with pytest.raises(stoker.StokerError, match="by 65,535"):
        decoded(tmp_path / "a.png", vision.Normalize(500, 200), mode="I;16")


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_8_bit_files_span_a_deep_mode_and_ignore_bits(suffix, tmp_path):
    pixels = np.array(Image.open(path := save(tmp_path / f"a.{suffix}", noise(16, 16, 3))))
    assert plain(decoded(path, mode="RGB;16", bits=12)) == plain(pixels.astype(np.uint16) * 257)
    assert plain(decoded(path, bits=12)) == plain(pixels)


def test_sound_images_get_no_warning(tmp_path):
    for values in (ramp(65535), ramp(65535, 3), ramp(0), ramp(9) * 257, ramp(9, 3) * 257):
        assert (decoded(written(tmp_path / "a.png", values)) == values >> 8).all()
    floats = ramp(1, dtype=np.float32)
    assert (decoded(written(tmp_path / "a.tif", floats)) == (floats * 255 + 0.5).astype(np.uint8)).all()


@pytest.mark.parametrize(
    ("images", "words", "bits"),
    [
        ([ramp(31000, low=29000)], "only 9 grey level", 16),
        ([ramp(4095, dtype=np.float32)], "clipped", 12),
        ([ramp(4095, dtype=np.int32)], "nearly black", 12),
        ([ramp(200, dtype=np.int32), ramp(60000, dtype=np.int32)], "does not match another", 16),
        ([ramp(255, dtype=np.float32), ramp(0.9, dtype=np.float32)], "does not match another", 8),
    ],
)
def test_a_range_that_is_guessed_badly_gets_one_warning(images, words, bits, tmp_path):
    files = stoker.source([written(tmp_path / f"{n}.tif", each) for n, each in enumerate(images)] * 20)
    data = files.map(vision.Decode(), vision.Resize(8)).batch(4)
    with pytest.warns(stoker.StokerWarning, match=words) as seen:
        epoch(data, workers=2), list(data)
    assert len(seen) == 1
    for values, sample in zip(images, files.map(vision.Decode("L", bits=bits)), strict=False):
        assert np.abs(sample["image"] - values * (255 / (2**bits - 1))).max() < 1


def test_a_warning_that_is_an_error_is_never_skipped(tmp_path):
    data = stoker.source([written(tmp_path / "a.png", ramp(255))]).map(vision.Decode())
    for _ in range(2):
        with pytest.raises(stoker.StokerWarning, match="nearly black"):
            epoch(data, on_error="skip")


def test_pillow_images_and_arrays_are_not_crushed_in_silence():
    values = ramp(1023)[..., 0]
    with pytest.warns(stoker.StokerWarning, match="nearly black"):
        stoker.source([{"image": Image.fromarray(values)}]).map(vision.Resize(4))[0]
    for given in (values, Image.fromarray(values)):
        assert np.array_equal(stoker.source([given]).map(vision.Decode("L", bits=10))[0]["image"][..., 0], values >> 2)


def test_opening_warns_once_and_an_argument_ends_it(tmp_path):
    for name in ("a/0", "a/1", "b/0", "b/1"):
        written(tmp_path / f"{name}.png", values := ramp(4095))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        data = stoker.open(tmp_path)
        assert len(seen) == 1
        epoch(data.map(vision.Resize(4)))
    assert ["nearly black" in str(each.message) for each in seen] == [True]
    assert (stoker.open(tmp_path, bits=12)[0]["image"] == values >> 4).all()
    assert plain(stoker.open(tmp_path, mode="I;16")[0]["image"]) == plain(values)


def test_inspecting_deep_images(tmp_path):
    from stoker.formats.images.decoding import Decoding
    from stoker.sources.options import Options
    from stoker.tools.inspecting.inspection import inspect
    from stoker.tools.inspecting.sheet.contact_sheet import contact_sheet

    for name in ("a/0", "a/1", "b/0", "b/1"):
        written(tmp_path / f"{name}.png", values := ramp(4095))
    report = json.loads(json.dumps(inspect([str(tmp_path)], Options(decoding=Decoding("I;16")))[1]))
    images = report["splits"]["train"]["images"]
    assert (images["sizes"], images["channels"]) == ({"24 x 32": 4}, 1)
    assert images["mean"] == [pytest.approx(values.mean() / 65535, rel=1e-3)]
    assert len(contact_sheet(stoker.open(tmp_path, mode="I;16"), images).rows) == 4


@pytest.mark.parametrize("channels", [1, 3])
def test_a_hot_pixel_does_not_hide_a_black_image(channels, tmp_path):
    values = ramp(1023, channels)
    values[3, 4] = 65535
    path = written(tmp_path / "a.png", values)
    with pytest.warns(stoker.StokerWarning, match="nearly black, but for.*bits=16.*mode="):
        decoded(path)
    assert (decoded(path, bits=16) == values >> 8).all()


def test_the_warning_of_negative_values_offers_no_argument_that_refuses_them(tmp_path):
    Image.fromarray(ramp(3000, low=-1000, dtype=np.int32)[..., 0]).save(path := tmp_path / "a.tif")
    with pytest.warns(stoker.StokerWarning, match="clipped.*function of your own"):
        decoded(path)
