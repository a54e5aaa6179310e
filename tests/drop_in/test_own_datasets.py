"""A dataset's own `__getitem__`, with what it calls fused, against torch's loader. The bytes must be the same."""

import contextlib
import copy
import csv
import io
import os
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFile, ImageFilter, ImageOps
from same_batches import Samples as Photos
from support import photo, real, run_script, save
from torch.utils.data import DataLoader as TorchsLoader
from torchvision import datasets, transforms
from torchvision.transforms import functional, v2

import stoker
from stoker.torch import DataLoader

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def opened(transform):
    return lambda path: transform(Image.open(path).convert("RGB"))


def comparable(value):
    if isinstance(value, list | tuple):
        return [comparable(each) for each in value]
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, value.stride(), value.numpy().tobytes()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.flags.writeable, value.tobytes()
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, value.tobytes()
    return value


def assert_same_as_torch(dataset, **options):
    options = {"batch_size": 4, "num_workers": 0} | options
    loader = DataLoader(dataset, **options)
    assert comparable(list(loader)) == comparable(list(TorchsLoader(dataset, **options)))
    return loader


def samples_of(loader, stage):
    """The number of samples that `explain` gives for a stage."""
    lines = [line.removeprefix(stage) for line in loader.explain().splitlines() if line.startswith(stage + "  ")]
    return int(lines[0].split()[0].replace(",", "")) if lines else 0


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder, turned = tmp_path_factory.mktemp("photos"), Image.Exif()
    turned[0x0112] = 6
    kinds = [{}, {"subsampling": 0}, {"subsampling": 1, "restart_marker_rows": 1}, {"progressive": True}]
    kinds += [{"exif": turned}, {"quality": 98, "dpi": (300, 300)}]
    found = [save(folder / f"{n}.jpg", photo(300 - 31 * n, 170 + 45 * n, n), **kind) for n, kind in enumerate(kinds)]
    found += [save(folder / "grey.jpg", photo(200, 260)[..., 0]), save(folder / "other.png", photo(150, 140))]
    Image.fromarray(photo(120, 130)).convert("CMYK").save(folder / "cmyk.jpg")
    return [*found, folder / "cmyk.jpg", save(folder / "tiny.jpg", photo(9, 7))]


@pytest.fixture(autouse=True)
def kernels(paths):
    """Short jobs load the kernels only where others are in use, and then from their second batch on."""
    assert stoker.vision
    list(DataLoader(Photos(paths[:2], opened(np.array)), num_workers=0))


@pytest.fixture
def unchecked():
    """A comparison would put a wrong result right, so these tests allow none to fail."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", stoker.StokerWarning)
        yield


def training(library=transforms):
    tail = [library.ToTensor()] if library is transforms else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    crop = [library.RandomResizedCrop(64), library.RandomHorizontalFlip()]
    return library.Compose([*crop, *tail, library.Normalize(MEAN, STD)])


def evaluation(interpolation):
    steps = [transforms.Resize(80, interpolation), transforms.CenterCrop(64), transforms.ToTensor()]
    return transforms.Compose([*steps, transforms.Normalize(torch.tensor(MEAN), STD, inplace=True)])


def views(image):
    return [training()(image), training()(image)]


CHAINS = {
    "classic": training(),
    "v2": training(v2),
    "bilinear": evaluation(Image.BILINEAR),
    "bicubic": evaluation(Image.BICUBIC),
    "lanczos": evaluation(Image.LANCZOS),
    "two resizes": transforms.Compose([transforms.Resize(100), transforms.RandomVerticalFlip(), training()]),
    "padding": transforms.Compose([transforms.RandomCrop(96, 4, pad_if_needed=True), transforms.PILToTensor()]),
    "two views": views,
    "erasing": transforms.Compose([training(), transforms.RandomErasing(0.5)]),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", CHAINS)
def test_chains_give_torchs_batches(paths, unchecked, name, workers):
    assert_same_as_torch(Photos(paths * 4, opened(CHAINS[name])), num_workers=workers, batch_size=8)


@pytest.mark.parametrize("folder", ["imagenet", "odd-images"])
def test_real_files_give_torchs_samples(unchecked, folder):
    def body(path):
        try:
            with Image.open(path) as file:
                image = file.convert("RGB")
        except Exception as error:
            return repr(type(error))
        return CHAINS["classic"](image)

    files = [path for path in sorted(real(folder).rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")]
    loader = assert_same_as_torch(Photos(files, body), collate_fn=list)
    assert samples_of(loader, "RandomResizedCrop: fused") > len(files) // 2


def saved(image, format):
    image.convert("RGB").save(file := io.BytesIO(), format)
    return file.getvalue()


def set_pixel(image):
    image.load()[0, 0] = image.getpixel((image.width - 1, image.height - 1))


def set_pixel_later(image):
    access, cropped = image.load(), image.crop((0, 0, 3, 3))
    access[0, 0] = access[1 % image.width, 0]
    return cropped, image.crop((0, 0, 3, 3))


def in_a_thread(image):
    results = []
    (thread := threading.Thread(target=lambda: results.append(image.resize((20, 30)).tobytes()))).start()
    thread.join()
    return results


# Each takes an image and two numbers from 0 to 1. One that returns an image passes that on.
ACTIONS = {
    "crop": lambda image, a, b: image.crop((a * image.width / 2, b * image.height / 2, image.width, image.height)),
    "crop outside": lambda image, a, b: image.crop((-2, 1, int(a * 300), 1 + int(b * 300))),
    "bilinear": lambda image, a, b: image.resize((1 + int(a * 260), 1 + int(b * 260)), Image.BILINEAR),
    "bicubic": lambda image, a, b: image.resize([1 + int(a * 260), np.int64(1 + b * 260)]),
    "nearest": lambda image, a, b: image.resize((1 + int(a * 99), 40), Image.NEAREST),
    "resize a box": lambda image, a, b: image.resize((30, 40), box=(0, 0, image.width / 2, image.height)),
    "reduce first": lambda image, a, b: image.resize((9, 9), reducing_gap=1 + a),
    "bad size": lambda image, a, b: image.resize((0, 4.5)),
    "transpose": lambda image, a, b: image.transpose(int(a * 6.9)),
    "mirror": lambda image, a, b: ImageOps.mirror(image),
    "upright": lambda image, a, b: ImageOps.exif_transpose(image),
    "upright in place": lambda image, a, b: ImageOps.exif_transpose(image, in_place=True),
    "rotate": lambda image, a, b: image.rotate(a * 90),
    "filter": lambda image, a, b: image.filter(ImageFilter.SMOOTH),
    "rgb": lambda image, a, b: image.convert("RGB"),
    "convert": lambda image, a, b: image.convert(["L", "RGBA", "HSV", "1", "F", "P"][int(a * 5.9)]),
    "draft": lambda image, a, b: image.draft("RGB", (40, 40)),
    "copy": lambda image, a, b: [image.copy, lambda: copy.copy(image), lambda: copy.deepcopy(image)][int(a * 2.9)](),
    "pickle": lambda image, a, b: pickle.loads(pickle.dumps(image)),
    "save": lambda image, a, b: saved(image, "PNG" if a < 0.5 else "JPEG"),
    "inspect": lambda image, a, b: [type(image), image.format, image.mode, image.size, image.info.copy()],
    "state": lambda image, a, b: [image.readonly, getattr(image, "fp", 0) is None, getattr(image, "tile", None)],
    "core": lambda image, a, b: image.load() and [type(image.im), image.im.size],
    "statistics": lambda image, a, b: [image.getextrema(), image.histogram(), image.getbbox()],
    "array": lambda image, a, b: [np.asarray(image), np.array(image)],
    "equal": lambda image, a, b: image == image.copy(),
    "tensor": lambda image, a, b: functional.to_tensor(image),
    "composed": lambda image, a, b: transforms.Compose([transforms.ToTensor(), transforms.Normalize(a, 1 + b)])(image),
    "v2": lambda image, a, b: v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=a < 0.5)])(image),
    "thread": lambda image, a, b: in_a_thread(image),
    "put": lambda image, a, b: image.putpixel((0, 0), 7),
    "access": lambda image, a, b: set_pixel(image),
    "access later": lambda image, a, b: set_pixel_later(image),
    "draw": lambda image, a, b: ImageDraw.Draw(image).line((0, 0, 50, 50), 200),
    "paste": lambda image, a, b: image.paste(ImageOps.flip(image), (3, 2)),
    "thumbnail": lambda image, a, b: image.thumbnail((1 + int(a * 200), 90)),
    "alpha": lambda image, a, b: image.putalpha(9),
    "load": lambda image, a, b: image.load() is None,
    "close": lambda image, a, b: image.close(),
}
FRACTIONS = st.floats(0, 1)
BODIES = st.lists(st.tuples(st.sampled_from(sorted(ACTIONS)), st.integers(0, 2), FRACTIONS, FRACTIONS), max_size=7)
GEOMETRY = ["crop", "bilinear", "bicubic", "transpose", "mirror", "rgb"]


def assert_same_body(paths, actions, closes):
    """Each action takes one of the last few images, so a change to one must not show in those made of it."""

    def body(path):
        file = Image.open(path)
        images, seen = [file], []
        if closes:
            with file:
                images.append(file.convert("RGB"))
        for name, age, a, b in actions:
            try:
                result = ACTIONS[name](images[-1 - age % len(images)], a, b)
            except Exception as error:
                result = type(error), str(error)
            (images if isinstance(result, Image.Image) else seen).append(result)
        kept.append(images)
        return seen

    def afterwards(image):
        try:
            return comparable(image)
        except Exception as error:
            return type(error), str(error)

    outcomes = []
    for loader in (DataLoader, TorchsLoader):
        kept = []
        batches = comparable(list(loader(Photos(paths, body), 4, num_workers=0, collate_fn=list)))
        outcomes.append([batches, [list(map(afterwards, images)) for images in kept]])
    assert outcomes[0] == outcomes[1]


@given(BODIES, st.booleans())
@example([("rgb", 0, 0, 0), ("put", 1, 0, 0), ("crop", 0, 0, 0), ("draw", 1, 0, 0)], False)
def test_any_body_sees_ordinary_images(paths, unchecked, actions, closes):
    assert_same_body(paths, actions, closes)


@given(st.lists(st.tuples(st.sampled_from(GEOMETRY), st.just(0), FRACTIONS, FRACTIONS), min_size=1, max_size=5))
def test_any_geometry_gives_pillows_bytes(paths, unchecked, actions):
    def body(path):
        image = Image.open(path)
        for name, _, a, b in actions:
            image = ACTIONS[name](image, a, b)
        return image

    assert_same_as_torch(Photos(paths, body), collate_fn=list)


@pytest.mark.parametrize("allows_truncated", [False, True])
def test_a_damaged_file_raises_where_pillow_would(paths, unchecked, tmp_path, monkeypatch, allows_truncated):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", allows_truncated)
    rng, damaged = np.random.default_rng(0), []
    for number in range(240):
        data = bytearray(paths[number % 4].read_bytes())
        at = rng.integers(2, 640 if number % 3 else len(data))
        data[at : len(data) if number % 10 == 0 else at + 1] = rng.bytes(1)
        damaged.append(tmp_path / f"{number}.jpg")
        damaged[-1].write_bytes(data)

    def body(path):
        try:
            image = Image.open(path)
            image = image.convert("RGB") if image.width * image.height < 10**6 else None
        except Exception as error:
            return type(error).__name__
        return image and CHAINS["classic"](image)

    dataset = Photos(damaged, body)
    assert 10 < sum(isinstance(sample, str) for sample in map(body, damaged)) < 200
    assert_same_as_torch(dataset, collate_fn=list)


def test_a_file_may_go_once_it_is_converted(paths, unchecked, tmp_path):
    def body(path):
        (own := tmp_path / "own.jpg").write_bytes(path.read_bytes())
        image = Image.open(own).convert("RGB")
        own.write_bytes(b"")
        return CHAINS["classic"](image), len(os.listdir("/dev/fd"))

    assert_same_as_torch(Photos(paths, body))


def test_a_kept_sample_and_its_batch_share_no_memory(paths):
    kept = []

    def body(path):
        kept.append(opened(CHAINS["classic"])(path))
        return kept[-1]

    for batch in DataLoader(Photos(paths * 2, body), 4, num_workers=0):
        batch.zero_()
    assert all(sample.any() for sample in kept)


def test_nothing_is_changed_outside_a_fetch_or_in_another_thread(paths):
    def libraries():
        return [dict(vars(kind)) for kind in (Image.Image, ImageFile.ImageFile, transforms.Compose, v2.Compose)]

    def look():
        image = Image.open(paths[0]).convert("RGB").resize((200, 200))
        cores.append(type(vars(image)["_im"]))

    def body(path):
        (thread := threading.Thread(target=look)).start()
        thread.join()
        if path == paths[-1]:
            raise KeyError(path)
        return opened(CHAINS["classic"])(path)

    before, cores, batches = libraries(), [], iter(DataLoader(Photos(paths, body), 9, num_workers=0))
    next(batches)
    assert libraries() == before
    with pytest.raises(KeyError):
        next(batches)
    assert libraries() == before
    assert set(cores) == {type(Image.new("L", (1, 1)).im)}


def median(image):
    return image.filter(ImageFilter.MedianFilter())


def test_an_unknown_transform_costs_only_itself(paths, unchecked):
    steps = [transforms.Resize(128), median, *training().transforms]
    loader = assert_same_as_torch(Photos(paths[:3] * 4, opened(transforms.Compose(steps))))
    for stage in ("Resize: fused", "median: as written", "RandomHorizontalFlip: fused", "ToTensor + Normalize: fused"):
        assert samples_of(loader, stage) >= 6, loader.explain()


def test_a_subclass_a_csv_and_an_iterable_are_fused(paths, unchecked, tmp_path):
    class WithPaths(datasets.ImageFolder):
        def __getitem__(self, index):
            return *super().__getitem__(index), self.samples[index][0]

    class Streamed(torch.utils.data.IterableDataset):
        def __iter__(self):
            with open(tmp_path / "list.csv") as file:
                yield from (opened(CHAINS["bicubic"])(path) for [path] in csv.reader(file))

    (tmp_path / "list.csv").write_text("".join(f"{path}\n" for path in paths[:6]))
    (tmp_path / "class").symlink_to(paths[0].parent)
    for dataset in (WithPaths(tmp_path, CHAINS["bicubic"]), Streamed()):
        assert samples_of(assert_same_as_torch(dataset), "Resize: fused") >= 6


def test_hugging_face_with_transform_is_fused(paths, unchecked):
    import datasets as hugging_face

    def transform(batch):
        return {"pixel_values": [CHAINS["bicubic"](image.convert("RGB")) for image in batch["image"]]}

    rows = hugging_face.Dataset.from_dict({"image": list(map(str, paths))}).cast_column("image", hugging_face.Image())
    loader = assert_same_as_torch(
        rows.with_transform(transform), collate_fn=lambda rows: [r["pixel_values"] for r in rows]
    )
    assert samples_of(loader, "Resize: fused") >= 6


def test_timms_conversion_to_bytes_is_fused(paths, unchecked):
    from timm.data import create_transform

    chain = create_transform(64, use_prefetcher=True)
    loader = assert_same_as_torch(Photos(paths, lambda path: chain(Image.open(path).convert("RGB")).add_(1)))
    assert samples_of(loader, "MaybePILToTensor: fused") >= 6


@pytest.mark.parametrize("library", [transforms, v2])
def test_crops_and_flips_are_drawn_as_by_torchvision(paths, unchecked, library):
    """Sides of a million pixels are often near enough to a half for the last bit of `exp` to count."""

    class Outline(Image.Image):
        def crop(self, box):
            boxes.append(box)
            return Image.new("L", (2, 2))

    def body(case):
        (outline := Outline())._mode, outline._size = "L", case[0]
        library.Compose([case[1]])(outline)
        return boxes.pop(), torch.rand(()).item()

    rng, boxes = np.random.default_rng(0), []
    settings = [{}, {"scale": (0.9, 1), "ratio": [1, 2]}, {"scale": [2, 3], "ratio": (0.5, 0.7)}]
    crops = [library.RandomResizedCrop(1, **each) for each in settings]
    sizes = [tuple(rng.integers(2, (30, 900, 3_000_000)[n % 3], 2).tolist()) for n in range(600)]
    cases = [(size, crops[max(n % 8 - 5, 0)]) for n, size in enumerate(sizes)]
    assert_same_as_torch(Photos(cases, body), batch_size=200, collate_fn=list)
    flips = library.Compose([library.CenterCrop(5), *(library.RandomHorizontalFlip(p) for p in (0.0, 0.1, 0.7, 1.0))])
    assert_same_as_torch(Photos(paths * 3, opened(flips)), collate_fn=list)


@contextlib.contextmanager
def in_doubles():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("mode", [torch.inference_mode, in_doubles])
@pytest.mark.parametrize("is_first", [True, False])
def test_one_view_may_be_drawn_in_another_mode_of_torchs(paths, unchecked, mode, is_first):
    view = opened(transforms.Compose([transforms.RandomResizedCrop(8), transforms.RandomHorizontalFlip()]))

    def body(path):
        plain = None if is_first else view(path)
        with mode():
            other = view(path)
        return plain, other, view(path)

    assert_same_as_torch(Photos(paths, body), collate_fn=list)


def test_a_file_that_cannot_be_converted_raises_before_its_crop_is_drawn(paths, unchecked, tmp_path):
    (cut := tmp_path / "cut.jpg").write_bytes(paths[0].read_bytes()[:2000])
    chain = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(8)])

    def body(path):
        try:
            with Image.open(path) as image:
                return chain(image)
        except OSError:
            return opened(chain)(paths[1])

    assert_same_as_torch(Photos([*paths[:4], cut, cut], body), collate_fn=list)


@pytest.mark.parametrize("part", ["get_params", "hflip"])
def test_a_crop_or_flip_that_the_script_has_patched_runs_as_written(paths, unchecked, monkeypatch, part):
    if part == "hflip":
        monkeypatch.setattr(functional, part, lambda image: image.rotate(180))
    else:
        monkeypatch.setattr(transforms.RandomResizedCrop, part, staticmethod(lambda *_: (1, 2, 5, 4)))
    assert_same_as_torch(Photos(paths, opened(CHAINS["classic"])))


def test_settings_that_change_from_sample_to_sample_are_followed(paths, unchecked):
    chain = transforms.Compose([transforms.CenterCrop(8), transforms.ToTensor(), transforms.Normalize([0.0], [1.0])])

    def body(path):
        chain.transforms[-1].mean[0] = torch.rand(()).item()
        return opened(chain)(path)

    assert_same_as_torch(Photos(paths, body))


def test_later_epochs_use_a_seek_index_and_give_the_same(paths, unchecked):
    dataset = Photos(paths[:6], opened(CHAINS["classic"]))
    loader, expected, index = DataLoader(dataset, 2, num_workers=0), comparable(list(TorchsLoader(dataset, 2))), []
    for _ in range(3):
        assert comparable(list(loader)) == expected
        index.append(os.path.isdir(os.path.join(os.environ["STOKER_CACHE"], "seek")))
    assert index == [False, True, True]


def test_the_switch_turns_everything_off(paths, monkeypatch, tmp_path):
    (tmp_path / "class").symlink_to(paths[0].parent)
    monkeypatch.setenv("STOKER_FUSE", "off")
    seen = Photos(paths, lambda path: type(vars(Image.open(path).convert("RGB"))["_im"]).__name__)
    for dataset in (seen, datasets.ImageFolder(tmp_path, CHAINS["bilinear"])):
        assert "fused" not in assert_same_as_torch(dataset).explain()
    monkeypatch.setenv("STOKER_FUSE", "perhaps")
    with pytest.raises(stoker.StokerError, match="STOKER_FUSE must be on or off"):
        list(DataLoader(seen))


@pytest.mark.parametrize("function", ["normalize", "resized_crop", "hflip"])
def test_a_library_that_has_changed_keeps_its_own_dataset_off_the_fused_path(paths, monkeypatch, tmp_path, function):
    (tmp_path / "class").symlink_to(paths[0].parent)
    original = getattr(functional, function)
    change = torch.neg if function == "normalize" else functional.vflip
    monkeypatch.setattr(functional, function, lambda *given, **named: change(original(*given, **named)))
    steps = [transforms.RandomResizedCrop(90, scale=(2, 2)), transforms.RandomHorizontalFlip(1)]
    steps += CHAINS["bilinear"].transforms
    with pytest.warns(stoker.StokerWarning, match="other samples than this ImageFolder's own code"):
        assert_same_as_torch(datasets.ImageFolder(tmp_path, transforms.Compose(steps)))


def test_a_library_that_has_changed_runs_as_written_with_a_warning(paths, tmp_path):
    code = f"""
        import stoker.vision, torch, warnings
        from PIL import Image, JpegImagePlugin
        from torchvision import transforms as T
        from stoker.torch import DataLoader
        T.functional.normalize = lambda tensor, *_: tensor - tensor.mean()
        JpegImagePlugin.JpegImageFile.load_end = lambda image: setattr(image, "im", image.im.transpose(1))
        chain = T.Compose([T.Resize((50, 50)), T.ToTensor(), T.Normalize(0, 1)])
        class Photos(torch.utils.data.Dataset):
            __len__, __getitem__ = lambda _: 12, lambda _, n: chain(Image.open({str(paths[0])!r}).convert("RGB"))
        with warnings.catch_warnings(record=True) as seen:
            print(all(torch.equal(sample, Photos()[0]) for batch in DataLoader(Photos(), 2) for sample in batch))
        print(*(each.message for each in seen))
    """
    done = run_script(tmp_path, code)
    assert done.stdout.startswith("True\n"), done.stderr
    assert "fused ToTensor and Normalize gave another result" in done.stdout
    assert "gave another result" in done.stdout.replace("Normalize gave", "")


def test_a_short_job_does_not_load_numba(paths, tmp_path):
    code = f"""
        import sys, torch
        from PIL import Image
        from torchvision import transforms as T
        from stoker.torch import DataLoader
        chain = T.Compose([T.Resize((50, 50)), T.ToTensor()])
        class Photos(torch.utils.data.Dataset):
            __len__, __getitem__ = lambda _: 4, lambda _, n: chain(Image.open({str(paths[-1])!r}).convert("RGB"))
        print(all(torch.equal(sample, Photos()[0]) for [sample] in DataLoader(Photos())), "numba" in sys.modules)
    """
    assert run_script(tmp_path, code).stdout == "True False\n"


def test_slow_resizing_loads_the_kernels_although_nothing_is_decoded(tmp_path):
    code = """
        import itertools, sys, time
        from PIL import Image
        from stoker.torch import DataLoader
        time.thread_time = itertools.count().__next__  # by which every resize takes a second
        class Blanks:
            __len__, __getitem__ = lambda _: 4, lambda _, n: chain(Image.new("RGB", (9, 9)))
        from torchvision import transforms as T
        chain = T.Compose([T.Resize((5, 5)), T.ToTensor()])
        print(len(list(DataLoader(Blanks(), num_workers=0))), "numba" in sys.modules)
    """
    assert run_script(tmp_path, code).stdout == "4 True\n"


def test_the_class_of_a_reported_error_can_be_pickled():
    with pytest.raises(KeyError) as caught:
        list(DataLoader(Photos([0], {}.__getitem__), num_workers=0))
    assert pickle.loads(pickle.dumps(caught.type)) is KeyError


ARRAYS = {
    "rows": lambda n: np.arange(6, dtype=np.float32).reshape(2, 3) + n,
    "no dimensions": lambda n: np.array(n % 2 == 0),
    "mixed types": lambda n: np.full(3, n, [np.int32, np.float64][n % 2]),
    "transposed": lambda n: np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1) * n,
    "a tensor among them": lambda n: np.ones(2) if n % 4 == 0 else torch.zeros(2, dtype=torch.float64),
    "empty": lambda n: np.zeros((0, 4)),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_small_arrays_are_collated_as_by_torch(name):
    assert_same_as_torch([(ARRAYS[name](n), n) for n in range(10)])


def test_an_image_may_outlive_its_batch_on_another_thread(paths, unchecked):
    def shrunk(image):
        for _ in range(30):
            image = ImageOps.mirror(image).copy()
        return image.resize((400, 400)).resize((32, 32)).tobytes()

    with ThreadPoolExecutor(2) as pool:
        dataset = Photos(paths[:3] * 20, opened(lambda image: pool.submit(shrunk, image)))
        futures = [each for batch in DataLoader(dataset, num_workers=0, collate_fn=list) for each in batch]
    assert [future.result() for future in futures] == list(map(opened(shrunk), paths[:3])) * 20


def test_a_limit_that_is_lifted_only_while_opening_does_not_come_back(paths, unchecked, monkeypatch):
    def body(path):
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
        image = Image.open(path).convert("RGB")
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
        return np.array(image.resize((20, 20)))

    assert_same_as_torch(Photos(paths, body))


class Shift:
    lambd = np.array([1.0, 2.0])

    def __call__(self, image):
        return image


def test_odd_steps_are_named_and_idle_ones_are_not_called_fused(paths):
    steps = [transforms.CenterCrop(6), Shift(), np.array, transforms.Lambda(np.vectorize(lambda value: value // 50))]
    loader = assert_same_as_torch(Photos(paths, opened(transforms.Compose(steps))))
    assert [samples_of(loader, f"{name}: as written") for name in ("Shift", "array", "vectorize")] == [len(paths)] * 3


def test_transforms_may_be_scripted_compiled_and_hooked_during_a_fetch(paths, unchecked):
    compiled = torch.compile(v2.Compose([v2.CenterCrop(8), v2.ToDtype(torch.float32)]), backend="eager", fullgraph=True)

    def body(path):
        tensor = functional.pil_to_tensor(Image.open(path).convert("RGB").resize((16, 16)))
        return compiled(tensor), torch.jit.script(transforms.GaussianBlur(3))(tensor)

    assert_same_as_torch(Photos(paths[:2], body))
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda step, *_: seen.append(type(step))):
        list(DataLoader(Photos(paths, opened(CHAINS["classic"])), 4, num_workers=0))
    assert seen.count(transforms.Normalize) == len(paths)


def test_compiling_the_kernels_does_not_count_towards_the_timeout(paths, tmp_path):
    code = f"""
        import time, torch
        from PIL import Image
        from stoker.torch import DataLoader
        from stoker.torch.fusion import render
        quick = render.warm_up
        render.warm_up = lambda: (time.sleep(6), quick())
        class Photos(torch.utils.data.Dataset):
            __len__, __getitem__ = lambda _: 3, lambda _, n: Image.open({str(paths[0])!r}).convert("RGB").width
        loader = DataLoader(Photos(), num_workers=1, timeout=5)
        print(len(list(loader)), "load kernels" in loader.explain())
    """
    done = run_script(tmp_path, code)
    assert done.stdout == "3 True\n", done.stderr
