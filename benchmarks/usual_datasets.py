"""Datasets as people write them for torch's DataLoader. Nothing here knows of Stoker.

Each function at the end takes a folder of class folders, a number of samples and a scratch folder, and returns the
arguments of a DataLoader. Libraries are imported only by the function that needs them.
"""

import contextlib
import json
import random
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw
from torch.utils.data import Dataset
from torchvision import datasets, io, tv_tensors
from torchvision import transforms as T
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class CsvImages(Dataset):
    def __init__(self, csv_file, transform):
        self.table = pd.read_csv(csv_file)
        self.transform = transform

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        row = self.table.iloc[index]
        image = Image.open(row["path"]).convert("RGB")
        return self.transform(image), int(row["label"])


class FolderWithPaths(datasets.ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, label, self.samples[index][0]


class DecodedImages(CsvImages):
    def __getitem__(self, index):
        image = io.decode_image(self.table.iloc[index, 0], mode=io.ImageReadMode.RGB)
        return self.transform(image), self.table.iloc[index, 1]


class OpenCvImages(Dataset):
    def __init__(self, paths, labels, transform):
        self.paths, self.labels, self.transform = paths, labels, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import cv2

        image = cv2.imread(self.paths[index])
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        return self.transform(image=image)["image"], self.labels[index]


class OpenCvMasks(OpenCvImages):
    def __getitem__(self, index):
        import cv2

        image = cv2.imread(self.paths[index])
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        mask = cv2.imread(self.labels[index], cv2.IMREAD_GRAYSCALE)
        if self.transform:
            augmented = self.transform(image=image, mask=mask)
            image, mask = augmented["image"], augmented["mask"]
        return image, mask.long()


class ArrayImages(Dataset):
    def __init__(self, images, labels, transform):
        self.images, self.labels, self.transform = images, labels, transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


class CifarWithIndices(datasets.CIFAR10):
    def __init__(self, images, labels, transform):
        datasets.VisionDataset.__init__(self, transform=transform)
        self.data, self.targets = images, labels

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, label, index


class TwoViews:
    def __init__(self, transform):
        self.transform = transform

    def __call__(self, image):
        return [self.transform(image), self.transform(image)]


class Documents(Dataset):
    def __init__(self, token_ids, labels):
        self.token_ids, self.labels = token_ids, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"input_ids": torch.tensor(self.token_ids[index]), "label": self.labels[index]}


def pad(samples):
    ids = torch.nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    labels = torch.tensor([sample["label"] for sample in samples])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def unzip(samples):
    return tuple(zip(*samples, strict=True))


class Rows(Dataset):
    def __init__(self, features, targets):
        self.features = torch.tensor(features, dtype=torch.float32)
        self.targets = torch.tensor(targets)

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return self.features[index], self.targets[index]


class ArrayRows(Rows):
    def __init__(self, features, targets):
        self.features, self.targets = features.astype(np.float32), targets


def training_transform():
    return T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)])


def repeated_folder(photos, count, transform=None, kind=datasets.ImageFolder):
    folder = kind(photos, transform)
    folder.samples = folder.imgs = list(islice(cycle(folder.samples), count))
    folder.targets = [label for _, label in folder.samples]
    return folder


def written_csv(photos, count, scratch):
    path = Path(scratch) / "train.csv"
    pd.DataFrame(repeated_folder(photos, count).samples, columns=["path", "label"]).to_csv(path, index=False)
    return path


def hub_dataset(photos, count):
    """The encoded files are in the table, as they are in a dataset from the Hub."""
    import datasets as hub

    paths, labels = zip(*repeated_folder(photos, count).samples, strict=True)
    images = [{"bytes": Path(path).read_bytes(), "path": Path(path).name} for path in paths]
    features = hub.Features({"image": hub.Image(), "label": hub.Value("int64")})
    return hub.Dataset.from_dict({"image": images, "label": labels}, features)


def small_images(kind, count):
    rng = np.random.default_rng(0)
    transform = T.Compose([T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)])
    images, labels = rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8), rng.integers(10, size=count).tolist()
    return {"dataset": kind(images, labels, transform), "batch_size": 128}


def annotated(photos):
    """Yield each photo's path and size, and the boxes of five objects that are made up for it."""
    rng = np.random.default_rng(0)
    for path, _ in datasets.ImageFolder(photos).samples:
        with Image.open(path) as image:
            corners, sides = rng.uniform(0, 0.5, (5, 2)) * image.size, rng.uniform(0.1, 0.5, (5, 2)) * image.size
            yield Path(path).resolve(), image.size, np.hstack([corners, sides]).tolist()


def written_voc(photos, count, scratch):
    """Return the root of a Pascal VOC folder for segmentation, in which each object is an ellipse."""
    folder = Path(scratch) / "VOCdevkit" / "VOC2012"
    if not folder.exists():
        for name in "JPEGImages", "SegmentationClass", "ImageSets/Segmentation":
            (folder / name).mkdir(parents=True)
        for number, (path, size, boxes) in enumerate(annotated(photos)):
            (folder / "JPEGImages" / f"{number}.jpg").symlink_to(path)
            mask = Image.new("L", size)
            for label, (x, y, width, height) in enumerate(boxes, 1):
                ImageDraw.Draw(mask).ellipse((x, y, x + width, y + height), label, outline=255, width=3)
            mask.save(folder / "SegmentationClass" / f"{number}.png")
    names = islice(cycle(sorted(path.stem for path in (folder / "JPEGImages").iterdir())), count)
    (folder / "ImageSets" / "Segmentation" / "train.txt").write_text("\n".join(names))
    return scratch


def written_coco(photos, count, scratch):
    images, objects, path = [], [], Path(scratch) / "instances.json"
    for number, (photo, (width, height), boxes) in enumerate(islice(cycle(annotated(photos)), count)):
        images.append({"id": number, "file_name": str(photo), "width": width, "height": height})
        objects += [{"image_id": number, "bbox": box, "category_id": label} for label, box in enumerate(boxes, 1)]
    path.write_text(json.dumps({"images": images, "annotations": [o | {"id": n} for n, o in enumerate(objects)]}))
    return path


def csv(photos, count, scratch):
    """Own class: CSV, `Image.open`, `Compose`"""
    return {"dataset": CsvImages(written_csv(photos, count, scratch), training_transform()), "batch_size": 32}


def subclass(photos, count, scratch):
    """`ImageFolder` subclass"""
    return {"dataset": repeated_folder(photos, count, training_transform(), FolderWithPaths), "batch_size": 32}


def hugging_face(photos, count, scratch):
    """Hugging Face `with_transform`, torchvision's transforms"""
    transform = training_transform()

    def apply(batch):
        batch["pixel_values"] = [transform(image.convert("RGB")) for image in batch["image"]]
        del batch["image"]
        return batch

    return {"dataset": hub_dataset(photos, count).with_transform(apply), "batch_size": 32}


def processor(photos, count, scratch):
    """Hugging Face `with_transform`, an image processor"""
    from transformers import ViTImageProcessor

    image_processor = ViTImageProcessor()

    def apply(batch):
        inputs = image_processor([image.convert("RGB") for image in batch["image"]], return_tensors="pt")
        inputs["labels"] = batch["label"]
        return inputs

    return {"dataset": hub_dataset(photos, count).with_transform(apply), "batch_size": 32}


def timm(photos, count, scratch):
    """timm's training transform with RandAugment"""
    from timm.data import create_transform

    transform = create_transform(
        224, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic", re_prob=0.25
    )
    return {"dataset": repeated_folder(photos, count, transform), "batch_size": 32}


def simclr(photos, count, scratch):
    """SimCLR's two views"""
    view = T.Compose(
        [
            T.RandomResizedCrop(224),
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
            T.RandomGrayscale(p=0.2),
            T.RandomApply([T.GaussianBlur(23, sigma=(0.1, 2.0))], p=0.5),
            T.ToTensor(),
            T.Normalize(MEAN, STD),
        ]
    )
    return {"dataset": repeated_folder(photos, count, TwoViews(view)), "batch_size": 32}


def albumentations(photos, count, scratch):
    """`cv2.imread` and Albumentations"""
    import albumentations as A
    from albumentations.pytorch import ToTensorV2

    transform = A.Compose([A.RandomResizedCrop((224, 224)), A.HorizontalFlip(), A.Normalize(MEAN, STD), ToTensorV2()])
    paths, labels = zip(*repeated_folder(photos, count).samples, strict=True)
    return {"dataset": OpenCvImages(list(paths), list(labels), transform), "batch_size": 32}


def decode_image(photos, count, scratch):
    """torchvision's `decode_image` and v2"""
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(224, antialias=True),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    )
    return {"dataset": DecodedImages(written_csv(photos, count, scratch), transform), "batch_size": 32}


def voc(photos, count, scratch):
    """`VOCSegmentation` and v2: resize, flip, crop to 480"""
    transform = v2.Compose(
        [
            v2.RandomResize(260, 1040),
            v2.RandomHorizontalFlip(),
            v2.RandomCrop(480, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0}),
            v2.ToImage(),
            v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
            v2.Normalize(MEAN, STD),
            v2.ToPureTensor(),
        ]
    )
    dataset = datasets.VOCSegmentation(written_voc(photos, count, scratch), transforms=transform)
    return {"dataset": datasets.wrap_dataset_for_transforms_v2(dataset), "batch_size": 8}


def coco(photos, count, scratch):
    """`CocoDetection` and v2: boxes, a shorter side of 480 to 800, flip"""
    transform = v2.Compose(
        [
            v2.RandomShortestSize(range(480, 801, 32), max_size=1333),
            v2.RandomHorizontalFlip(),
            v2.PILToTensor(),
            v2.ToDtype(torch.float32, scale=True),
            v2.SanitizeBoundingBoxes(),
            v2.ToPureTensor(),
        ]
    )
    with contextlib.redirect_stdout(None):
        dataset = datasets.CocoDetection("", written_coco(photos, count, scratch), transforms=transform)
    return {"dataset": datasets.wrap_dataset_for_transforms_v2(dataset), "batch_size": 4, "collate_fn": unzip}


def albumentations_masks(photos, count, scratch):
    """`cv2.imread` and Albumentations with masks: crop to 512, flip"""
    import albumentations as A
    from albumentations.pytorch import ToTensorV2

    crop = A.RandomResizedCrop((512, 512), scale=(0.25, 1))
    transform = A.Compose([crop, A.HorizontalFlip(), A.Normalize(MEAN, STD), ToTensorV2()])
    files = datasets.VOCSegmentation(written_voc(photos, count, scratch))
    return {"dataset": OpenCvMasks(files.images, files.masks, transform), "batch_size": 8}


def cifar_subclass(photos, count, scratch):
    """`CIFAR10` subclass: padded crop, flip"""
    return small_images(CifarWithIndices, count)


def array_images(photos, count, scratch):
    """Own class over an array of 32 px images, the same chain"""
    return small_images(ArrayImages, count)


def text(photos, count, scratch):
    """Tokenised text, a padding `collate_fn`"""
    rng = random.Random(0)
    token_ids = [rng.choices(range(1, 30_000), k=rng.randint(16, 256)) for _ in range(count)]
    return {"dataset": Documents(token_ids, [n % 2 for n in range(count)]), "batch_size": 32, "collate_fn": pad}


def rows(photos, count, scratch):
    """Own class of small rows"""
    rng = np.random.default_rng(0)
    return {"dataset": Rows(rng.normal(size=(count, 32)), rng.integers(10, size=count)), "batch_size": 64}


def array_rows(photos, count, scratch):
    """Own class of small rows, as NumPy arrays"""
    rng = np.random.default_rng(0)
    return {"dataset": ArrayRows(rng.normal(size=(count, 32)), rng.integers(10, size=count)), "batch_size": 64}
