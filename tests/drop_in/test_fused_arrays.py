"""Datasets of OpenCV's arrays, of tensors and with Hugging Face's processors give torch's very batches."""

import copy
import io
import pickle
import re
import time
import warnings

import albumentations as A
import cv2
import datasets
import numpy as np
import pytest
import torch
import transformers
from albumentations.pytorch import ToTensorV2
from PIL import Image
from same_batches import Samples, catching, compare, described
from support import noise, photo, save
from torch.utils import data
from torchvision import transforms as T
from torchvision.io import decode_image, decode_jpeg, read_file, read_image
from torchvision.transforms import v2

import stoker.vision  # noqa: F401  # once it is imported, the kernels are loaded after the first batch
from stoker.torch import DataLoader

pytestmark = [
    pytest.mark.usefixtures("one_thread"),
    pytest.mark.filterwarnings("error:Stoker's fused"),
    pytest.mark.filterwarnings("error:The loader stays"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
FLOATS = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


@pytest.fixture(scope="module")
def one_thread():
    """On a busy machine, torch's threads take longer to meet than to work on these small images."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, turned = tmp_path_factory.mktemp("photos"), Image.Exif()
    turned[0x0112] = 6
    paths = [save(root / f"{n}.jpg", photo(120 + 17 * n, 190 - 11 * n, n), subsampling=n % 3) for n in range(6)]
    paths += [
        save(root / "turned.jpg", photo(110, 150), exif=turned),
        save(root / "progressive.jpg", photo(110, 150), progressive=True),
        save(root / "grey.jpg", photo(110, 150)[..., 0]),
        save(root / "small.png", photo(20, 31)),
        root / "cmyk.jpg",
        root / "scratched.jpg",
    ]
    Image.fromarray(photo(110, 150)).convert("CMYK").save(root / "cmyk.jpg")
    whole = paths[0].read_bytes()
    (root / "scratched.jpg").write_bytes(whole[:2000] + bytes(40) + whole[2040:])
    list(DataLoader(Samples(paths, lambda path: Image.open(path).convert("RGB").size), 2, num_workers=0))
    return [str(path) for path in paths]


@pytest.fixture(scope="module")
def broken(files, tmp_path_factory):
    root, whole = tmp_path_factory.mktemp("broken"), read_file(files[0]).numpy().tobytes()
    contents = {"cut.jpg": whole[: len(whole) // 2], "header.jpg": whole[:200], "text.jpg": b"hello", "empty.jpg": b""}
    for name, content in contents.items():
        (root / name).write_bytes(content)
    return [str(root / name) for name in [*contents, "missing.jpg"]]


def by_opencv(path):
    return cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)


def augmenting(read, steps, seed=1):
    compose = A.Compose(copy.deepcopy(steps), seed=seed)
    return lambda path: compose(image=read(path))["image"]


TRAINING = [A.RandomResizedCrop((96, 80)), A.HorizontalFlip(), A.Normalize(MEAN, STD), ToTensorV2()]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_albumentations_with_a_number_of_workers_draws_as_in_torch(files, num_workers):
    fused = compare(lambda: Samples(files, augmenting(by_opencv, TRAINING)), None, num_workers)
    assert fused == {"cv2.imread", "RandomResizedCrop", "Normalize"}


@pytest.mark.parametrize(
    "read",
    [
        lambda path: cv2.imread(path)[..., ::-1],
        lambda path: cv2.imread(path)[::-1, 3:, ::-1],
        lambda path: cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED),
        lambda path: cv2.imread(path, cv2.IMREAD_GRAYSCALE),
        lambda path: cv2.imread(path).astype(np.float32),
    ],
)
@pytest.mark.parametrize(
    "steps",
    [
        [A.SmallestMaxSize(64), A.CenterCrop(60, 60), A.Normalize(0.5, 0.25), ToTensorV2()],
        [A.Normalize(MEAN, STD, max_pixel_value=100), A.Resize(30, 40)],
        [A.OneOf([A.Normalize(MEAN, STD), A.Normalize(STD, MEAN), A.Normalize(normalization="image")], p=1)],
        [A.Normalize((0.1, 0.2), (0.3, 0.4))],
    ],
)
def test_albumentations_gives_the_same_arrays_and_errors(files, broken, read, steps):
    compare(lambda: Samples(files + broken, catching(augmenting(read, steps))))


@pytest.mark.parametrize("flags", [[], [cv2.IMREAD_COLOR_RGB], [cv2.IMREAD_REDUCED_COLOR_2], [1.0], ["1"]])
def test_imread_gives_opencvs_pixels_for_files_with_any_damage(files, broken, tmp_path, flags):
    rng, paths = np.random.default_rng(0), files + broken
    for number in range(200):
        content = np.fromfile(files[number % 9], np.uint8)
        content[rng.integers(700 if number % 2 else len(content), size=1 + number % 3)] = rng.integers(256)
        content[content[:700].tobytes().find(b"\xff\xc0") + 5 :][:3:2] = 0  # a damaged size could take gigabytes
        content.tofile(path := str(tmp_path / f"{number}.jpg"))
        paths.append(path)
    compare(lambda: Samples(paths, catching(lambda path: cv2.imread(path, *flags))), batch_size=50)


def test_explain_has_the_cost_of_each_step_of_albumentations(files):
    list(loader := DataLoader(Samples(files, augmenting(by_opencv, TRAINING)), 4, num_workers=0))
    for stage in "HorizontalFlip: as written", "Normalize: fused":
        assert re.search(rf"^{stage} +12 ", loader.explain(), re.MULTILINE), loader.explain()


class Crops(data.Dataset):
    """Slow enough for workers. Every sample is a crop of one image, whose pixels tell where it was taken."""

    def __init__(self, seed=None):
        self.transform = A.Compose([A.OneOf([A.RandomCrop(1, 8), A.RandomCrop(1, 8)], p=1)], seed=seed)
        self.image = noise(1000, 1000, 3)

    def __len__(self):
        return 120

    def __getitem__(self, index):
        time.sleep(0.004)
        return self.transform(image=self.image)["image"].tobytes()


@pytest.mark.usefixtures("forks", "hasty")
def test_unseeded_albumentations_runs_in_tuned_workers_reproducibly_and_never_repeats():
    def run(epochs):
        torch.manual_seed(0)
        loader = DataLoader(Crops(), 4)
        return [crop for _ in range(epochs) for batch in loader for crop in batch], loader.explain()

    crops, explanation = run(2)
    assert len(set(crops)) >= 238  # of 240 draws from a million places
    assert run(1)[0] == crops[:120]
    assert "hand over" in explanation, explanation  # the stage of batches that come from a worker


def test_albumentations_keeps_the_draws_of_its_own_seed_when_workers_are_left_out():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The loader stays")
        assert list(DataLoader(Crops(seed=3), 4)) == list(data.DataLoader(Crops(seed=3), 4))


@pytest.mark.parametrize(
    "read",
    [
        lambda path: decode_image(path, mode="RGB"),
        read_image,
        lambda path: decode_jpeg(read_file(path), mode="RGB", apply_exif_orientation=True),
        lambda path: Image.open(path).convert("RGB"),
    ],
)
@pytest.mark.parametrize(
    "steps",
    [
        [v2.ToImage(), v2.ToDtype(torch.uint8, scale=True), v2.RandomResizedCrop(48), v2.RandomVerticalFlip(), *FLOATS],
        [v2.PILToTensor(), v2.RandomResizedCrop((33, 47), (0.8, 1), interpolation=Image.BICUBIC)],
        [v2.ToImage(), v2.Resize(64), v2.CenterCrop(56), *FLOATS, v2.ToPureTensor()],
        [v2.ToImage(), v2.Resize((30, 30), antialias=False), v2.ToDtype(torch.float16, scale=True)],
        [T.RandomResizedCrop(40), T.ConvertImageDtype(torch.float32), T.Normalize(MEAN, STD, inplace=True)],
    ],
)
def test_transforms_of_tensors_give_the_same_tensors_and_errors(files, broken, read, steps):
    compose = v2.Compose(steps)
    compare(lambda: Samples(files + broken, catching(lambda path: compose(read(path)))))


@pytest.mark.parametrize("num_workers", [0, 2])
def test_tensors_are_fused(files, num_workers):
    compose = v2.Compose([v2.RandomResizedCrop(96), *FLOATS])
    fused = compare(lambda: Samples(files[:9], lambda path: compose(decode_image(path, "RGB"))), None, num_workers)
    assert fused == {"decode_image", "RandomResizedCrop", "ToDtype + Normalize"}


def test_a_crop_after_to_image_is_fused(files):
    compose = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(96), *FLOATS])
    fused = compare(lambda: Samples(files[:6], lambda path: compose(Image.open(path))), None)
    assert fused == {"ToImage + RandomResizedCrop", "ToDtype + Normalize"}


def test_tensors_of_any_size_are_resized_as_by_torch(files):
    rng, image = np.random.default_rng(0), torch.from_numpy(noise(300, 300, 3)).permute(2, 0, 1)
    sides = [*range(1, 40), *range(40, 300, 7), 64, 128, 256]
    cases = [(rng.choice(sides, 4).tolist(), int(rng.choice([Image.BILINEAR, Image.BICUBIC]))) for _ in range(300)]

    def body(case):
        (height, width, *size), interpolation = case
        part = image[:, -height:, -width:] if width % 2 else image[:, :height]
        return v2.Compose([v2.Resize(size, interpolation)])(part)

    assert compare(lambda: Samples(cases, body), batch_size=50) == {"Resize"}


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def mutated(value):
    value[0] += 1
    return value


@pytest.mark.parametrize("use", [described, mutated, saved, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_body_may_use_and_keep_every_value(files, use):
    resize, floats, normalize = v2.Compose([v2.Resize((90, 90))]), v2.Compose(FLOATS), A.Normalize(MEAN, STD)
    processor, keeps = transformers.ViTImageProcessor(size=80), []

    def make():
        keeps.append(kept := [])

        def body(path):
            image, tensor, array = Image.open(path).convert("RGB"), decode_image(path, "RGB"), cv2.imread(path)
            values = [use(tensor), use(small := resize(tensor)), use(floats(small)), use(array)]
            values += [use(normalize(image=array)["image"]), use(processor(image, return_tensors="pt").pixel_values)]
            kept.append([tensor, small, array, values, image])
            return values

        return Samples(files[:9], body)

    compare(make)
    theirs, ours = ([described([*each[:-1], each[-1].tobytes()]) for each in kept] for kept in keeps)
    is_same = ours == theirs
    assert is_same


@pytest.mark.parametrize("backend", ["", "Pil"])
@pytest.mark.parametrize(
    ("model", "settings", "tensors"),
    [
        ("ViT", {"size": 96}, "pt"),
        ("ViT", {"size": 40, "do_normalize": False}, None),
        ("CLIP", {"size": 72, "crop_size": 64}, "pt"),
        ("CLIP", {"size": 48, "crop_size": 64, "do_rescale": False}, "np"),
        ("ConvNext", {"size": 64, "image_mean": MEAN, "image_std": STD}, "pt"),
    ],
)
def test_processors_are_fused_in_a_collate_function(files, model, settings, tensors, backend):
    processor = getattr(transformers, f"{model}ImageProcessor{backend}")(**settings)
    read = Image.open if model == "CLIP" else lambda path: Image.open(path).convert("RGB")
    fused = compare(lambda: Samples(files, read), lambda images: processor(images, return_tensors=tensors))
    assert fused == {type(processor).__name__}


@pytest.mark.parametrize("backend", ["", "Pil"])
@pytest.mark.parametrize(
    "call",
    [
        lambda processor, path: processor(Image.open(path), return_tensors="pt"),
        lambda processor, path: processor(cv2.imread(path), return_tensors="np", image_mean=MEAN),
        lambda processor, path: processor([decode_image(path)], return_tensors="pt", do_convert_rgb=True),
        lambda processor, path: processor(Image.open(path), do_rescale=False, do_normalize=False, return_tensors="pt"),
        lambda processor, path: processor([[Image.open(path)]] * 2, do_pad=True, pad_size=50, return_tensors="pt"),
        lambda processor, path: processor([Image.open(path), noise(9, 9, 3)], do_resize=False, return_tensors="pt"),
        lambda processor, path: processor(Image.open(path), image_std=(1, 2), return_tensors="pt"),
    ],
)
def test_processors_give_the_same_values_and_errors_for_any_call(files, broken, call, backend):
    processor = getattr(transformers, f"ViTImageProcessor{backend}")(size=40)
    compare(lambda: Samples(files + broken[:1], catching(lambda path: call(processor, path))))


@pytest.mark.parametrize("keeps", [False, True])
def test_a_processor_that_is_called_for_each_sample_gives_a_batch_of_its_own(files, keeps):
    processor, kept = transformers.ViTImageProcessor(size={"height": 90, "width": 101}), []

    def body(path):
        [values] = processor(Image.open(path).convert("RGB"), return_tensors="pt").pixel_values
        kept.extend([values] * keeps)
        return values

    assert compare(lambda: Samples(files, body), None) == {"ViTImageProcessor"}
    for batch in DataLoader(Samples(files, body), 3, num_workers=0):
        batch.zero_()
    assert all(values.any() for values in kept)


def test_a_processor_is_fused_in_with_transform(files):
    processor = transformers.CLIPImageProcessor(size=96, crop_size=96)
    table = datasets.Dataset.from_dict({"image": files}).cast_column("image", datasets.Image())
    table.set_transform(lambda batch: processor(batch["image"], return_tensors="pt"))
    assert compare(lambda: table, None, num_workers=2) == {"CLIPImageProcessor"}


def test_a_subclass_of_a_processor_runs_as_written(files):
    class Centring(transformers.ViTImageProcessor):
        def normalize(self, image, *_, **__):
            return image - image.mean()

    processor = Centring(size=40)
    assert not compare(lambda: Samples(files[:6], lambda path: processor(Image.open(path), return_tensors="pt")))


def test_a_processor_that_the_library_has_changed_runs_as_written_and_says_so(files, monkeypatch):
    backend = transformers.image_processing_backends.TorchvisionBackend
    monkeypatch.setattr(backend, "normalize", lambda self, image, *_, **__: image - image.mean())
    processor = transformers.DeiTImageProcessor(size=40, crop_size=32)
    with pytest.warns(UserWarning, match="fused DeiTImageProcessor gave another result"):
        compare(lambda: Samples(files[:6], lambda path: processor(Image.open(path), return_tensors="pt")))
