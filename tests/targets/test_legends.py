"""Masks as Roboflow and Kaggle's datasets have them, with the files that name their classes."""

import numpy as np
import pytest
from PIL import Image
from scenes import write
from support import noise, photo, plain, save

import stoker

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
CLASSES, VALUES = ["sky", "road, wet", "car"], noise(10, 12) % 3
COLOURS = np.uint8([[128, 128, 128], [0, 0, 0], [64, 0, 128]])
CLASS_DICT = 'name,r,g,b\nsky,128,128,128\n"road, wet", 0, 0, 0\ncar,64,0,128\n'


def dataset(root, mask, legend=None, text="", name="masks/a.png", **options):
    save(root / "images/a.jpg", photo(10, 12))
    (root / "masks").mkdir()
    (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(root / name, **options)
    if legend:
        write(root / legend, text)
    return stoker.open(root)


def test_roboflow(tmp_path):
    for split in ("train", "valid"):
        save(tmp_path / split / "a_jpg.rf.3f.jpg", photo(10, 12))
        save(tmp_path / split / "a_jpg.rf.3f_mask.png", VALUES)
        write(
            tmp_path / split / "_classes.csv", '\ufeffPixel Value, Class\r\n0, sky\r\n2, car\r\n1, "road, wet"\r\n\r\n'
        )
    data = stoker.open(tmp_path, split="val")
    assert (data.classes, plain(data[0]["mask"])) == (CLASSES, plain(VALUES))


@pytest.mark.parametrize(
    ("legend", "text"),
    [
        ("class_dict.csv", CLASS_DICT),
        ("masks/label_class_dict.csv", "Classes\n\nR;G;B;Name\n128;128;128;sky\n0;0;0;road, wet\n64;0;128;car"),
        ("labelmap.txt", "# label:color_rgb\nsky:128,128,128::\nroad, wet:0,0,0::\ncar:64,0,128"),
        ("label_colors.txt", "128 128 128\tsky\n0 0 0\t\troad, wet\n64 0 128 car\n"),
    ],
)
@pytest.mark.parametrize("mode", ["RGB", "P", "L"])
def test_colours_become_classes(tmp_path, legend, text, mode):
    image = Image.fromarray(COLOURS[VALUES] if mode == "RGB" else 2 - VALUES if mode == "P" else VALUES)
    if mode == "P":
        image.putpalette(COLOURS[::-1].tobytes())
    data = dataset(tmp_path, image, legend, text)
    assert (data.classes, plain(data[0]["mask"])) == (CLASSES, plain(VALUES))


@pytest.mark.parametrize(
    ("mask", "text", "words"),
    [
        (COLOURS[VALUES] // 2, CLASS_DICT, r"a\.png: it has the colour \(32, 0, 64\) at .* unknown class"),
        (VALUES + 1, CLASS_DICT, r"a\.png: it has the value 3, which is an unknown class"),
        (COLOURS[VALUES], CLASS_DICT + "void,0,0,0", r"gives to \['road, wet', 'void'\]"),
        (VALUES, CLASS_DICT + "bus,0,300,0", r"class_dict\.csv: line 5"),
        (VALUES, "Pixel Value,Class\n0,sky\n0,car", r"line 3 gives 'car' the value 0"),
    ],
)
def test_what_a_legend_leaves_in_doubt_is_told(tmp_path, mask, text, words):
    with pytest.raises(stoker.StokerError, match=words):
        dataset(tmp_path, mask, "class_dict.csv", text)[0]


@pytest.mark.parametrize(
    ("levels", "expected"), [([0, 255, 0], [0, 1, 0]), ([255] * 3, [1] * 3), ([0, 5, 9], [0, 5, 9])]
)
def test_a_gifs_values_do_not_depend_on_its_palettes_order(tmp_path, levels, expected):
    data = dataset(tmp_path, np.uint8(levels)[VALUES], name="masks/a_mask.gif")
    assert plain(data[0]["mask"]) == plain(np.uint8(expected)[VALUES])


def test_tiffs_in_a_folder_for_each_patient(tmp_path):
    for name in ("p1/p1_1", "p2/p2_1"):
        save(tmp_path / f"{name}.tif", photo(10, 12))
        save(tmp_path / f"{name}_mask.tif", np.uint8(VALUES > 0) * 255, compression="tiff_lzw")
    masks = [each["mask"] for each in stoker.open(tmp_path, task="segmentation")]
    assert plain(masks) == plain([np.uint8(VALUES > 0) * 255] * 2)


def test_a_table_of_labels_comes_before_masks(tmp_path):
    for name in "abcd":
        save(tmp_path / f"images/{name}.jpg", photo(10, 12))
        save(tmp_path / f"masks/{name}_mask.png", VALUES)
    write(
        tmp_path / "labels.csv", ["image,label", *(f"images/{n}.jpg,{k}" for n, k in zip("abcd", "xyxy", strict=True))]
    )
    assert [each["label"] for each in stoker.open(tmp_path)] == [0, 1, 0, 1]
    assert plain(stoker.open(tmp_path, task="segmentation")[0]["mask"]) == plain(VALUES)
