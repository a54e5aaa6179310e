"""Chains with masks, boxes and keypoints give the batches of torch's loader, in v2 and in Albumentations."""

import copy
import sys

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from same_batches import Samples, catching, compare
from support import noise, photo, real, save
from torch.utils import data
from torchvision import datasets, tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import v2

import stoker.vision  # noqa: F401  # once it is imported, the kernels are loaded after the first batch
from stoker.torch import DataLoader

pytestmark = [
    pytest.mark.filterwarnings("error:Stoker's fused"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.skipif(sys.gettrace() is not None, reason="nothing is put off under a debugger"),
]
MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
TYPES = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
FLOATS = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
BOXES = [[5.5, 10, 60, 70.25], [40, 3, 99, 50], [0, 0, 2, 2]]
POINTS = [[10, 20], [70.5, 3], [99, 99]]


@pytest.fixture(autouse=True)
def one_thread(torchs_threads):
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The first four are plain JPEGs. Each has a mask beside it."""
    root, upright, turned = tmp_path_factory.mktemp("photos"), Image.Exif(), Image.Exif()
    upright[0x0112], turned[0x0112] = 1, 3
    paths = [save(root / f"{n}.jpg", photo(100 + 17 * n, 150 - 11 * n, n), subsampling=n % 3) for n in range(3)]
    paths += [
        save(root / "upright.jpg", photo(110, 130), exif=upright),
        save(root / "turned.jpg", photo(110, 130), exif=turned),
        save(root / "grey.jpg", photo(110, 130)[..., 0]),
        save(root / "lossless.png", photo(110, 130)),
    ]
    for path in paths:
        with Image.open(path) as image:
            save(root / f"{path.name}.png", noise(image.height, image.width) % 21)
    warming = v2.Compose([v2.ColorJitter(1, 1, 1, 0.5), v2.ToImage(), v2.Resize(9), v2.ColorJitter(hue=0.5)])
    list(DataLoader(Samples(paths, lambda path: warming(Image.open(path).convert("RGB")).sum()), num_workers=0))
    return list(map(str, paths))


def targets_for(path):
    mask = tv_tensors.Mask(Image.open(f"{path}.png"))
    size = mask.shape[-2:]
    return {
        "boxes": tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=size),
        "labels": torch.tensor([3, 1, 2]),
        "masks": tv_tensors.Mask(torch.cat([mask % 2, mask % 3, mask % 5])),
        "points": tv_tensors.KeyPoints(POINTS, canvas_size=size),
        "classes": mask,
        "name": path,
    }


def by_pillow(path):
    return Image.open(path).convert("RGB")


def from_reader(transform, path):
    target = targets_for(path)
    return transform(decode_image(path, "RGB"), target)


def from_wrapped_reader(transform, path):
    target = targets_for(path)
    return transform(tv_tensors.Image(decode_image(path, "RGB")), target)


CALLS = [
    lambda transform, path: transform(by_pillow(path), targets_for(path)),
    lambda transform, path: transform({"image": by_pillow(path), **targets_for(path)}),
    lambda transform, path: transform((by_pillow(path), targets_for(path))),
    lambda transform, path: transform(targets_for(path), by_pillow(path)),
    lambda transform, path: transform(by_pillow(path), by_pillow(path), targets_for(path)),
    lambda transform, path: transform(by_pillow(path), tv_tensors.Mask(torch.zeros(5, 5))),  # of another size
    from_reader,
    from_wrapped_reader,
]
MOVES = [
    v2.RandomResizedCrop((140, 130)),
    v2.RandomHorizontalFlip(),
    v2.RandomVerticalFlip(),
    v2.RandomResize(90, 200),
    v2.ScaleJitter((150, 150), (0.5, 1.5)),
    v2.RandomShortestSize([80, 160], 200, interpolation=Image.BICUBIC),
    v2.RandomCrop(120, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 7}),
    v2.CenterCrop(90),
    v2.Pad((3, 0, 9, 20), fill={tv_tensors.Mask: 255, "others": (1, 2, 3)}),
    v2.RandomZoomOut(side_range=(1, 2)),
    v2.RandomIoUCrop(trials=3),
    v2.RandomRotation(20),
    v2.RandomPhotometricDistort(p=0.8),
    v2.SanitizeBoundingBoxes(),
    v2.ToImage(),
    v2.Compose([v2.PILToTensor(), v2.RandomResizedCrop(64)]),
]
STARTS = [[], [MOVES[0]], [v2.ToImage(), MOVES[0]], [v2.PILToTensor(), v2.ToDtype(torch.uint8, True), MOVES[0]]]
ENDINGS = [
    [],
    [v2.ToImage(), *FLOATS, v2.ToPureTensor()],
    [v2.ToImage(), v2.ToDtype(TYPES, scale=True), FLOATS[1]],
    [v2.PILToTensor(), FLOATS[0], v2.SanitizeBoundingBoxes(), v2.ToPureTensor()],
]


def chains(starts, moves, endings):
    parts = st.tuples(st.sampled_from(starts), st.lists(st.sampled_from(moves), max_size=3), st.sampled_from(endings))
    return parts.map(lambda lists: [step for part in lists for step in part]).filter(len)


@given(chains(STARTS, MOVES, ENDINGS), st.sampled_from(CALLS))
def test_any_v2_chain_gives_the_same_samples_errors_and_later_draws(files, steps, call):
    sample = catching(lambda path: call(v2.Compose(steps), path))
    compare(lambda: Samples(files[1:], lambda path: (sample(path), torch.rand(1))), batch_size=6)


@pytest.mark.parametrize(
    ("call", "start", "ending", "fused"),
    [
        (CALLS[0], [v2.RandomZoomOut(p=1), MOVES[0]], [v2.ToImage(), *FLOATS], {"RandomZoomOut", "RandomResizedCrop"}),
        (CALLS[1], STARTS[2], FLOATS, {"ToImage + RandomResizedCrop"}),
        (from_reader, STARTS[1], FLOATS, {"decode_image", "RandomResizedCrop"}),
    ],
)
def test_explain_says_what_was_fused_of_a_v2_chain(files, call, start, ending, fused):
    transform = v2.Compose([*start, v2.SanitizeBoundingBoxes(), *ending])
    looked_up = " + ".join(type(step).__name__ for step in ending)
    assert compare(lambda: Samples(files[:4], lambda path: call(transform, path))) == {*fused, looked_up}


def test_an_array_before_the_image_is_the_plain_tensor_that_v2_normalises(files):
    transform = v2.Compose([v2.ToImage(), FLOATS[0], v2.ToPureTensor(), FLOATS[1]])
    compare(lambda: Samples(files[:3], lambda path: transform({"depth": noise(9, 9, 3), "image": by_pillow(path)})))


def test_masks_of_any_size_are_resized_as_by_torch():
    rng, masks = np.random.default_rng(0), torch.from_numpy(noise(2, 400, 400))

    def body(sides):
        height, width, *size = sides
        part = masks[:, :height, :width] if height % 2 else masks[0, :height, :width].contiguous()
        return v2.Resize(size)(tv_tensors.Mask(part))

    cases = np.hstack([rng.integers(1, 400, (100, 2)), rng.integers(100, 300, (100, 2))]).tolist()
    compare(lambda: Samples(cases, body), batch_size=100)


def test_the_hue_of_a_tensor_is_turned_as_by_torch(files):
    levels = torch.tensor([*range(4), *range(9, 250, 6), *range(252, 256)], dtype=torch.uint8)
    colours = torch.cartesian_prod(levels, levels, levels).T.unflatten(1, (len(levels), -1))
    turning = [v2.Compose([v2.ColorJitter(hue=(turn, turn))]) for turn in (-0.5, -1 / 3, -1e-9, 0.02, 1 / 6, 0.5)]
    assert compare(lambda: Samples(turning, lambda turn: turn(colours)), batch_size=6) == {"ColorJitter"}


def seeded(dataset):
    return Samples(range(len(dataset)), dataset.__getitem__)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_coco_with_the_detection_references_chain(files, num_workers):
    root = real("targets") / "coco"
    steps = [v2.RandomZoomOut(side_range=(1, 1.5)), v2.RandomIoUCrop(trials=3), v2.RandomShortestSize(200), MOVES[1]]
    file = root / "annotations" / "instances_train2017.json"
    coco = datasets.CocoDetection(root / "train2017", file, transforms=v2.Compose([*steps, *ENDINGS[3]]))
    wrapped = datasets.wrap_dataset_for_transforms_v2(coco, ["boxes", "labels", "masks"])
    fused = compare(lambda: seeded(wrapped), num_workers=num_workers)
    assert fused == {*(type(step).__name__ for step in steps), "PILToTensor + ToDtype"}


def test_voc_with_the_segmentation_references_chain(files, tmp_path):
    (folder := tmp_path / "VOCdevkit" / "VOC2012" / "ImageSets" / "Segmentation").mkdir(parents=True)
    for name in "JPEGImages", "SegmentationClass":
        (folder.parents[1] / name).symlink_to(real("targets") / "voc" / name)
    (folder / "train.txt").write_text(f"{next((folder.parents[1] / 'JPEGImages').iterdir()).stem}\n" * 6)
    transforms = v2.Compose([MOVES[3], MOVES[1], MOVES[6], *ENDINGS[2], v2.ToPureTensor()])
    voc = datasets.wrap_dataset_for_transforms_v2(datasets.VOCSegmentation(tmp_path, transforms=transforms))
    fused = {"RandomResize", "RandomHorizontalFlip", "RandomCrop", "ToImage + ToDtype + Normalize + ToPureTensor"}
    assert compare(lambda: seeded(voc), None) == fused


class Annotated(data.Dataset):
    """As in the examples of Albumentations."""

    def __init__(self, paths, steps, **options):
        boxes, points = A.BboxParams("pascal_voc", ["labels"], min_visibility=0.2), A.KeypointParams("xy")
        self.paths, self.transform = paths, A.Compose(copy.deepcopy(steps), boxes, points, seed=1, **options)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return catching(self.sample)(self.paths[index])

    def sample(self, path):
        image = cv2.imread(path)
        if image is None:
            raise FileNotFoundError(path)
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        mask = cv2.imread(f"{path}.png", cv2.IMREAD_GRAYSCALE)
        if self.transform:
            sample = self.transform(image=image, mask=mask, bboxes=BOXES, labels=[3, 1, 2], keypoints=POINTS)
            image, mask = sample["image"], sample["mask"]
        return image, mask, sample


class InBgr(Annotated):
    def sample(self, path):
        masks = [np.array(Image.open(f"{path}.png"))] * 2
        return self.transform(masks=masks, image=cv2.imread(path), bboxes=BOXES, labels=[3, 1, 2], keypoints=[])


class InGrey(Annotated):
    def sample(self, path):
        return self.transform(image=cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2GRAY), bboxes=[], labels=[])


class Kept(Annotated):
    def sample(self, path):
        image = cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)
        return self.transform(image=image, bboxes=[], labels=[]), image


CROPS = [
    A.RandomResizedCrop((64, 48)),
    A.RandomSizedCrop((40, 90), (50, 50), interpolation=cv2.INTER_CUBIC),
    A.RandomCrop(100, 100),
    A.RandomCrop(115, 115, pad_if_needed=True, fill_mask=255),
    A.CenterCrop(60, 120),
    A.Crop(3, 5, 90, 77),
    A.RandomSizedBBoxSafeCrop(40, 50),
    A.BBoxSafeRandomCrop(),
    A.AtLeastOneBBoxRandomCrop(50, 50),
    A.CropNonEmptyMaskIfExists(30, 40),
]
OTHERS = [
    A.HorizontalFlip(),
    A.Affine(rotate=(-20, 20)),
    A.LongestMaxSize(80),
    A.PadIfNeeded(140, 140),
    A.RandomBrightnessContrast(),
    A.RandomCrop(30, 30, p=0.5),
    A.OneOf(CROPS[:2]),
]
NORMALISED = [A.Normalize(MEAN, STD), ToTensorV2()]


@given(
    chains([[], *([crop] for crop in CROPS)], OTHERS, [[], NORMALISED]),
    st.sampled_from([Annotated, InBgr, InGrey, Kept]),
    st.sampled_from([{}, {"p": 0.5}, {"strict": True, "save_applied_params": True}]),
)
def test_any_chain_of_albumentations_gives_the_same_samples_and_errors(files, steps, kind, options):
    compare(lambda: kind([*files, "missing.jpg"], steps, **options), batch_size=8)


@pytest.mark.parametrize("crop", CROPS, ids=lambda crop: type(crop).__name__)
def test_only_the_crop_is_decoded_for_albumentations(files, crop):
    fused = compare(lambda: Annotated(files[:4] * 2, [crop, *NORMALISED]))
    assert fused == {"cv2.imread", type(crop).__name__, "Normalize"}


def test_an_image_that_the_dataset_keeps_is_decoded_whole(files):
    assert compare(lambda: Kept(files[:4] * 2, CROPS[:1])) == {"cv2.imread"}


def test_a_crop_that_the_script_has_patched_gets_the_whole_image(files, monkeypatch):
    def by_brightness(self, params, data):
        return {"crop_coords": (0, 0, 1 + int(data["image"].mean()) // 2, 50)}

    monkeypatch.setattr(A.RandomResizedCrop, "get_params_dependent_on_data", by_brightness)
    assert compare(lambda: Annotated(files[:4] * 2, CROPS[:1])) == {"cv2.imread"}


def test_crops_of_damaged_files_have_opencvs_pixels(files, tmp_path):
    rng, paths = np.random.default_rng(0), []
    for number in range(150):
        content = np.fromfile(files[number % 5], np.uint8)
        content[rng.integers(200 if number % 2 else 700, len(content), size=1 + number % 3)] = rng.integers(256)
        content.tofile(path := str(tmp_path / f"{number}.jpg"))
        paths.append(path)

    def make():
        crop = A.Compose(copy.deepcopy(CROPS[:1]), seed=1)
        return Samples(paths, catching(lambda path: crop(image=cv2.imread(path))))

    assert "RandomResizedCrop" in compare(make, batch_size=150)


def test_real_photos_and_masks_through_albumentations(files):
    root = real("targets") / "yolo"
    pairs = list(zip(*(sorted(map(str, root.glob(f"{kind}/*/*.*g"))) for kind in ("images", "masks")), strict=True))

    def make():
        transform = A.Compose([A.RandomResizedCrop((96, 96)), A.HorizontalFlip(), *NORMALISED], seed=1)
        return Samples(pairs, lambda pair: transform(image=cv2.imread(pair[0]), mask=cv2.imread(pair[1], 0)))

    assert compare(make, None, num_workers=2) == {"cv2.imread", "RandomResizedCrop", "Normalize"}
