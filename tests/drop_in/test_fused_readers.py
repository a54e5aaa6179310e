"""torchvision's readers put off decoding only where no code of the dataset's could tell."""

import io
import itertools
import pickle
import re
import runpy
import sys
import textwrap
import traceback

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from same_batches import described
from support import photo, real, save
from torch.utils import data, dlpack
from torchvision import datasets
from torchvision import transforms as T
from torchvision.io import read_image
from torchvision.transforms import v2

import stoker.vision  # once it is imported, the kernels are loaded after the first batch
from stoker.torch import DataLoader

pytestmark = [
    pytest.mark.filterwarnings("error:Stoker's fused"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.skipif(sys.gettrace() is not None, reason="nothing is put off under a debugger"),
]
CROP = v2.Compose([v2.RandomResizedCrop(24), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)])
NUMBERS = itertools.count()
SOURCE = """
import functools
import pandas as pd
from torchvision import tv_tensors
from torchvision.io import decode_image, decode_jpeg, read_file, read_image

class Photos(torch.utils.data.Dataset):
    def __init__(self, paths, transform):
        self.paths, self.transform, self.nothing, self.split, self.kept = paths, transform, None, "train", []
        self.table = pd.DataFrame(dict(path=paths, label=range(len(paths))))
        self.cached = functools.lru_cache(decode_image)
        self.read = functools.partial(decode_image, mode="RGB")

    def __len__(self):
        return len(self.paths)

    def load(self, path):
        image = read_image(path)
        return image

    def load_and_keep(self, path):
        try:
            return (image := read_image(path))
        finally:
            self.kept.append(image)

    def swap(self):
        self.transform = torch.clone if self.transform is not torch.clone else CROP

    @property
    def swapped(self):
        return self.swap()

    def __getitem__(self, index):
        torch.manual_seed(index)
        path, out, label = self.paths[index], None, None
{}
"""


@pytest.fixture(autouse=True)
def one_thread(torchs_threads):
    """On a busy machine, torch's threads take longer to meet than to work on these small images."""
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, turned = tmp_path_factory.mktemp("photos"), Image.Exif()
    turned[0x0112] = 6
    paths = [save(root / f"{n}.jpg", photo(120 + 17 * n, 190 - 11 * n, n), subsampling=n % 3) for n in range(4)]
    paths += [
        save(root / "turned.jpg", photo(110, 150), exif=turned),
        save(root / "bad-exif.jpg", photo(110, 150), exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0"),
        save(root / "rgb.jpg", photo(110, 150), keep_rgb=True),
        save(root / "grey.jpg", photo(110, 150)[..., 0]),
        save(root / "progressive.jpg", photo(110, 150), progressive=True),
        save(root / "thin.jpg", photo(1, 300)),
        save(root / "small.png", photo(20, 31)),
        root / "cmyk.jpg",
    ]
    Image.fromarray(photo(110, 150)).convert("CMYK").save(paths[-1])
    paths = list(map(str, paths))
    body = "return decode_jpeg(read_file(path)), decode_image(path)"
    list(DataLoader(dataset_class(root, body)(paths[:4], None), num_workers=0))
    return paths


def dataset_class(folder, body):
    """The proof reads source, so the class is written to a file."""
    (path := folder / f"dataset{next(NUMBERS)}.py").write_text(SOURCE.format(textwrap.indent(body, " " * 8)))
    return runpy.run_path(str(path), globals())["Photos"]


class Catching(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        try:
            return self.inner[index]
        except Exception as error:
            return type(error), str(error).partition("\n")[0]


def put_off(loader):
    """The number of files whose decoding was put off."""
    return sum(map(int, re.findall(r"^decode_(?:image|jpeg): fused +(\d+) ", loader.explain(), re.MULTILINE)))


def compare(kind, paths, transform=CROP):
    outcomes = []
    for loader_class in (data.DataLoader, DataLoader):
        dataset = kind(paths, transform)
        loader = loader_class(Catching(dataset), 64, collate_fn=list, num_workers=0)
        outcomes.append(described([list(loader), dataset.kept]))
    is_same = outcomes[0] == outcomes[1]  # pytest would take minutes to show the difference
    assert is_same
    return put_off(loader)


PROVABLE = [
    "return self.transform(decode_image(path))",
    "return self.transform(tv_tensors.Image(self.load(path))), index",
    "image = self.read(path)\nreturn {'label': int(self.table.label[index]), 'image': self.transform(image)}",
    "image = decode_jpeg(read_file(path))\nout = self.transform(image) if self.transform else image\nreturn out",
    """
image = read_image(
    path
)
label = torch.tensor(self.table.iloc[index, 1])
if self.transform:
    image = self.transform(image)
if self.nothing:
    label = self.nothing(label)
return image, label""",
    """
try:
    image = decode_image(path)
except RuntimeError:
    return None
image = tv_tensors.Image(image)
if self.split != "train" or self.transform is None:
    return image
return self.transform(image)""",
    """
while True:
    try:
        image = decode_image(path)
        image = self.transform(image)
        return image
    except RuntimeError:
        path = self.paths[0]""",
    "return self.transform(decode_image(path), index)",
    "image = decode_image(path)\nlabel = tv_tensors.Mask(read_image(path))\nreturn self.transform(image, label)",
    "image = decode_image(path)\nout = self.transform(image)\nimage = out.flip(0)\nreturn image",
    "return self.transform(tv_tensors.Image(decode_image(path), dtype=torch.float32)) * 2",
    "for _ in range(1):\n    image = decode_image(path)\n    out = self.transform(image)\nreturn out",
]
UNPROVABLE = [
    "image = decode_image(path)\nreturn self.transform(image), image.shape",
    "image = decode_image(path)\nout = self.transform(image)\nreturn out, locals()['image']",
    "image = decode_image(path)\nlater = lambda: image\nreturn self.transform(image), later()",
    "image = out = decode_image(path)\nreturn self.transform(image), out",
    "image = decode_image(path)\nself.swap()\nreturn self.transform(image)",
    "image = decode_image(path)\nlabel = self.swapped\nreturn self.transform(image)",
    "image = decode_image(path)\nreturn self.swap(), self.transform(image)",
    "image = decode_image(path)\nself.transform = torch.clone\nreturn self.transform(image)",
    "image, out = None, CROP\nimage = decode_image(path)\nout = torch.clone\nreturn out(image)",
    "image = decode_image(path)\nif index % 2:\n    image = self.transform(image)\nreturn image",
    "self.kept.append(self.transform(self.cached(path)))\nreturn self.cached(path)",
    "return self.transform(self.load_and_keep(path))",
    "try:\n    image = decode_image(path)\n    label = 1 / 0\n    image = self.transform(image)\n"
    "except ZeroDivisionError:\n    pass\nreturn image",
    "try:\n    image = decode_image(path)\n    return self.transform(image)\nfinally:\n    self.kept.append(image)",
    "for out in (CROP, torch.clone):\n    if out is CROP:\n        image = decode_image(path)\n"
    "    label = out(image)\nreturn label",
    "image = decode_image(path)\nout = self.transform(image)\nif index % 2:\n    image = out\nreturn image",
    "for label in (0, 1):\n    if label:\n        return image\n    image = decode_image(path)\n"
    "    out = self.transform(image)\n    if index >= 0:\n        continue\n    image = out",
]


@pytest.mark.parametrize("body", PROVABLE)
def test_decoding_is_put_off_in_usual_datasets(files, tmp_path, body):
    assert compare(dataset_class(tmp_path, body), files) >= 8


@pytest.mark.parametrize("body", UNPROVABLE)
def test_an_image_that_other_code_could_see_is_an_ordinary_tensor(files, tmp_path, body):
    assert compare(dataset_class(tmp_path, body), files[:5]) == 0


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False), pickle.loads(pickle.dumps(value))


def past_torch(tensor):
    """Reads the memory as an extension in C would."""
    return type(tensor), tensor.data_ptr() != 0, dlpack.from_dlpack(dlpack.to_dlpack(tensor)).clone()


READS = ["decode_image(path, 'RGB')", "self.load(path)", "self.cached(path)", "decode_jpeg(read_file(path))"]
HARMLESS = ["label = self.table.iloc[index, 1]", "label = 1 / (index % 2)", "image = tv_tensors.Image(image)"]
TRANSFORMING = ["image = self.transform(image)", "out = self.transform(image)", "return self.transform(image), label"]
TOUCHING = ["out = past_torch(image)", "image[0] += 1", "image += 1", "out = saved(image)", "self.kept.append(image)"]
TOUCHING += [
    "out = image",
    "image = out",
    "del image",
    "self.swap()",
    "return image",
    "out = lambda: image; out = out()",
]
BLOCKS = ["if self.transform:\n{}", "if self.nothing:\n{}\nelse:\n{}", "if index % 2:\n{}", "for _ in range(2):\n{}"]
BLOCKS += ["try:\n{}\nexcept Exception:\n{}", "try:\n{}\nfinally:\n{}", "with torch.no_grad():\n{}"]
READING = st.sampled_from([f"image = {each}" for each in READS])


def in_blocks(statements):
    bodies = st.lists(statements, min_size=1, max_size=3).map(lambda lines: textwrap.indent("\n".join(lines), "    "))
    return st.builds(str.format, st.sampled_from(BLOCKS), bodies, bodies)


STATEMENTS = st.recursive(st.one_of(READING, *map(st.sampled_from, (HARMLESS, TRANSFORMING, TOUCHING))), in_blocks)
ENDINGS = st.sampled_from(["return out, label", "return image, out", "return self.transform(image)"])


@given(READING, st.lists(STATEMENTS, max_size=4), ENDINGS)
@example("image = self.load(path)", ["for _ in range(2):\n    out = self.transform(image)"], "return out, label")
@example("image = self.load(path)", ["out = self.transform(image)", "image += 1"], "return out, label")
def test_any_body_sees_ordinary_tensors(files, tmp_path, reading, statements, ending):
    compare(dataset_class(tmp_path, "\n".join([reading, *statements, ending])), files[:2] * 3)


CHAINS = {
    "classic": T.Compose([T.RandomResizedCrop(20), T.ConvertImageDtype(torch.float32)]),
    "v2": v2.Compose([v2.ToImage(), v2.ToDtype(torch.uint8, scale=True), v2.RandomResizedCrop((9, 30), (0.5, 1))]),
    "flips": v2.Compose([v2.RandomResizedCrop((31, 18), interpolation="bicubic"), T.RandomHorizontalFlip(0.8)]),
    "nested": T.Compose([CROP, T.Compose([])]),
    "pillow": T.Compose([T.ToPILImage(), T.RandomResizedCrop(20), T.ToTensor()]),
    "pillow, v2": v2.Compose([v2.ToPILImage(), v2.CenterCrop(50)]),
    "not resized": v2.Compose([v2.RandomResizedCrop(110, (2, 2), (1, 1))]),
    "unknown": v2.Compose([past_torch]),
    "in place": v2.Compose([v2.RandomErasing(1, inplace=True)]),
}


@pytest.mark.parametrize("name", CHAINS)
def test_any_chain_gets_the_readers_pixels(files, tmp_path, name):
    kind = dataset_class(tmp_path, "return self.transform(decode_image(path, 'RGB'))")
    assert compare(kind, files, CHAINS[name]) == 9


@pytest.mark.parametrize("turns", [False, True])
@pytest.mark.parametrize("mode", ["UNCHANGED", "GRAY", "RGB", "RGBA"])
def test_modes_and_exif_follow_torchvisions_rules(files, tmp_path, mode, turns):
    compare(dataset_class(tmp_path, f"return self.transform(decode_image(path, {mode!r}, {turns}))"), files)


def test_a_damaged_file_gives_torchvisions_pixels_or_error(files, tmp_path):
    rng, paths = np.random.default_rng(0), []
    for number in range(300):
        content = np.fromfile(files[number % 8], np.uint8)
        at = rng.integers(2, 700 if number % 2 else len(content) - 1)
        content[at : at + 2] = [255 if number % 4 == 0 else content[at], rng.integers(256)]
        content[content[:700].tobytes().find(b"\xff\xc0") + 5 :][:3:2] = 0  # a damaged size could take gigabytes
        content[: at if number % 10 == 0 else None].tofile(path := str(tmp_path / f"{number}.jpg"))
        paths.append(path)
    kind = dataset_class(tmp_path, "return self.transform(decode_image(path, 'RGB'))")
    assert 50 < compare(kind, paths) < 280


@pytest.mark.parametrize("folder", ["imagenet", "odd-images"])
def test_real_files_give_torchvisions_samples(files, tmp_path, folder):
    paths = [str(path) for path in sorted(real(folder).rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")][:80]
    assert compare(dataset_class(tmp_path, "return self.transform(decode_image(path, 'RGB'))"), paths) > 0


def test_image_folder_with_a_reader_as_its_loader(files, tmp_path):
    (tmp_path / "class").mkdir()
    for number in range(8):
        save(tmp_path / "class" / f"{number}.jpg", photo(130, 140, number))
    folder = datasets.ImageFolder(tmp_path, v2.Compose([v2.RandomResizedCrop(8, (2, 2))]), loader=read_image)
    loader = DataLoader(folder, 2, num_workers=2)
    assert described(list(loader)) == described(list(data.DataLoader(folder, 2)))
    assert put_off(loader) == 8


def test_source_that_was_edited_after_its_import_proves_nothing(files, tmp_path):
    kind = dataset_class(tmp_path, "image = decode_image(path)\nreturn self.transform(image), image")
    [path] = tmp_path.glob("*.py")
    path.write_text(path.read_text().replace("(image), image", "(image), label"))
    assert compare(kind, files[:5]) == 0


def test_the_variables_of_a_traceback_can_be_probed_and_printed(files, tmp_path):
    body = "image = decode_image(path)\nlabel = 1 / (index - 4)\nreturn self.transform(image)"
    with pytest.raises(ZeroDivisionError) as caught:
        list(DataLoader(dataset_class(tmp_path, body)(files[:5], CROP), 5, num_workers=0))
    *_, (frame, _) = traceback.walk_tb(caught.value.__cause__.__traceback__)
    image = frame.f_locals["image"]
    assert not any(hasattr(image, name) for name in ("_repr_html_", "__rich_repr__", "items"))


def test_a_transform_that_is_replaced_unforeseeably_gets_no_wrong_pixels(files, tmp_path):
    class Labels:
        def __getitem__(self, index):
            dataset.transform = (lambda image: image.float()) if index == 3 else CROP

    body = "image = decode_image(path)\nlabel = self.table[index]\nreturn self.transform(image)"
    dataset = dataset_class(tmp_path, body)(files[:4], CROP)
    dataset.table = Labels()
    with pytest.raises(stoker.StokerError, match=r"transform was replaced meanwhile.*STOKER_FUSE=off"):
        list(DataLoader(dataset, 4, num_workers=0, collate_fn=list))
