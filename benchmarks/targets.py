"""Images with targets: the rows of `run.py --coco FOLDER`. Run by itself, it times reopening a large COCO file.

FOLDER has the official layout: `val2017` and `annotations/instances_val2017.json`. Each row is a class of recipes,
which yield batches of images without end, and make the targets' batches too.
"""

import atexit
import contextlib
import functools
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from photos import MEAN, RATIO, STD

ROWS = [f"targets.{name}" for name in ("Segmentation", "Detection", "Instances", "TwoViews")]
SIDE, SCALE, PHOTOS, LENGTH = 512, (0.25, 1.0), 512, 50_000


def coco_of(file):
    from pycocotools.coco import COCO

    with contextlib.redirect_stdout(io.StringIO()):
        return COCO(file)


@functools.cache
def prepared(folder):
    """Write a set of `PHOTOS` links to the folder's first photos, with their objects and with class masks as PNGs."""
    from PIL import Image

    root, coco = Path(tempfile.mkdtemp()), coco_of(Path(folder) / "annotations/instances_val2017.json")
    atexit.register(shutil.rmtree, root)
    rows, images, objects = list(coco.imgs.values())[:PHOTOS], [], []
    for name in ("images", "masks"):
        (root / name).mkdir()
    for n in range(PHOTOS):
        row = rows[n % len(rows)]
        own = [each for each in coco.imgToAnns[row["id"]] if min(each["bbox"][2:]) > 0]
        (root / f"images/{n}.jpg").symlink_to(Path(folder).resolve() / "val2017" / row["file_name"])
        if n < len(rows):
            mask = np.zeros((row["height"], row["width"]), np.uint8)
            for each in own:
                mask[coco.annToMask(each) > 0] = each["category_id"]
            Image.fromarray(mask).save(root / f"masks/{n}.png")
        else:
            (root / f"masks/{n}.png").symlink_to(f"{n % len(rows)}.png")
        images.append(row | {"id": n, "file_name": f"{n}.jpg"})
        objects += [each | {"id": len(objects) + k, "image_id": n} for k, each in enumerate(own)]
    (root / "coco.json").write_text(json.dumps(coco.dataset | {"images": images, "annotations": objects}))
    return str(root)


def by_stoker(data, steps, size, workers):
    import stoker

    os.environ["STOKER_SEEK_INDEX"] = "off"
    loader = stoker.Loader(data.shuffle().map(*steps).repeat().batch(size), workers=workers)
    return (batch["image"][0] if isinstance(batch["image"], tuple) else batch["image"] for batch in loader)


def our_steps(has_boxes):
    from stoker import vision as v

    geometry = v.RandomResizedCrop(SIDE, SCALE), v.RandomHorizontalFlip()
    return *geometry, *[v.SanitizeBoundingBoxes()] * has_boxes, v.Normalize(MEAN, STD)


def by_dataloader(load, size, workers, lists_targets=False):
    """Batches of `load(n)`, which gives an image and its targets."""
    from torch.utils.data import DataLoader, default_collate

    class Samples:
        def __len__(self):
            return LENGTH

        def __getitem__(self, index):
            return load(index % PHOTOS)

    def listing(samples):
        images, targets = zip(*samples, strict=True)
        return default_collate(images), targets

    loader = DataLoader(Samples(), size, True, num_workers=workers, collate_fn=listing if lists_targets else None)
    return (images for images, _ in loader)


def v2_floats():
    import torch
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    types = {tv_tensors.Image: torch.float32, "others": None}
    return v2.ToDtype(types, scale=True), v2.Normalize(MEAN, STD, inplace=True)


def v2_steps(has_boxes):
    from torchvision.transforms import v2

    geometry = v2.RandomResizedCrop(SIDE, SCALE), v2.RandomHorizontalFlip()
    return v2.Compose([*geometry, *[v2.SanitizeBoundingBoxes()] * has_boxes, *v2_floats()])


def v2_image(folder, n):
    from torchvision import tv_tensors
    from torchvision.io import decode_image

    return tv_tensors.Image(decode_image(f"{folder}/images/{n}.jpg", "RGB"))


def albumentations_of(make, **options):
    """Return a function of a photo's path and its targets, which gives the result of `make(A)` and normalising."""
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A
    import cv2
    from albumentations.pytorch import ToTensorV2

    cv2.setNumThreads(0)
    options = {name: A.BboxParams(**value) for name, value in options.items()}
    chain = A.Compose([*make(A), A.Normalize(MEAN.tolist(), STD.tolist()), ToTensorV2()], **options)
    return chain, lambda folder, n: cv2.imread(f"{folder}/images/{n}.jpg", cv2.IMREAD_COLOR_RGB)


def cropping(A):
    return A.RandomResizedCrop((SIDE, SIDE), SCALE), A.HorizontalFlip()


def by_dali(graph, size, workers):
    from nvidia.dali import pipeline_def

    running = pipeline_def(batch_size=size, num_threads=workers, device_id=None)(graph)()
    while True:
        yield running.run()[0]


def dali_floats(images, mirror):
    from nvidia.dali import fn

    return fn.crop_mirror_normalize(images, mean=255 * MEAN, std=255 * STD, mirror=mirror)


class Segmentation:
    """Segmentation: JPEG and PNG mask, random resized crop to 512, flip, normalise."""

    BATCH, SHAPE = 16, (3, SIDE, SIDE)

    def stoker(folder, workers):
        """Stoker"""
        import stoker

        return by_stoker(stoker.open(folder, task="segmentation"), our_steps(False), 16, workers)

    def dataloader_v2(folder, workers):
        """DataLoader, decode_image, v2 on uint8"""
        from torchvision import tv_tensors
        from torchvision.io import decode_image

        steps = v2_steps(False)
        return by_dataloader(
            lambda n: steps(v2_image(folder, n), tv_tensors.Mask(decode_image(f"{folder}/masks/{n}.png"))), 16, workers
        )

    def albumentations(folder, workers):
        """DataLoader, Albumentations, not antialiased"""
        import cv2

        chain, read = albumentations_of(cropping)

        def load(n):
            result = chain(image=read(folder, n), mask=cv2.imread(f"{folder}/masks/{n}.png", cv2.IMREAD_GRAYSCALE))
            return result["image"], result["mask"]

        return by_dataloader(load, 16, workers)

    def dali(folder, workers):
        """DALI on the CPU, image_slice"""
        from nvidia.dali import fn, types

        def graph():
            lists = (
                [f"{folder}/{name.format(n)}" for n in range(PHOTOS)] for name in ("images/{}.jpg", "masks/{}.png")
            )
            photo, mask = (fn.readers.file(files=files, random_shuffle=True, seed=1)[0] for files in lists)
            box = fn.random_crop_generator(fn.peek_image_shape(photo), random_area=SCALE, random_aspect_ratio=RATIO)
            images = fn.resize(fn.decoders.image_slice(photo, *box, axis_names="HW"), size=(SIDE, SIDE))
            masks = fn.decoders.image_slice(mask, *box, axis_names="HW", output_type=types.GRAY)
            masks, mirror = fn.resize(masks, size=(SIDE, SIDE), interp_type=types.INTERP_NN), fn.random.coin_flip()
            return dali_floats(images, mirror), fn.flip(masks, horizontal=mirror)

        return by_dali(graph, 16, workers)

    RECIPES = stoker, dataloader_v2, albumentations, dali


def objects_by_v2(folder, workers, has_masks):
    import torch
    from torchvision import tv_tensors

    coco, steps = coco_of(f"{folder}/coco.json"), v2_steps(True)

    def load(n):
        image, objects = v2_image(folder, n), coco.imgToAnns[n]
        boxes = torch.tensor([each["bbox"] for each in objects], dtype=torch.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        target = {"boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.shape[1:])}
        target["labels"] = torch.tensor([each["category_id"] for each in objects], dtype=torch.int64)
        if has_masks and objects:
            target["masks"] = tv_tensors.Mask(torch.stack([torch.from_numpy(coco.annToMask(each)) for each in objects]))
        return steps(image, target)

    return by_dataloader(load, 16, workers, lists_targets=True)


def objects_by_albumentations(folder, workers, has_masks):
    import torch

    coco = coco_of(f"{folder}/coco.json")
    how = {"format": "coco", "label_fields": ["rows"], "clip": True, "min_width": 1, "min_height": 1}
    chain, read = albumentations_of(cropping, bbox_params=how)

    def load(n):
        objects = coco.imgToAnns[n]
        masks = {"masks": np.stack(list(map(coco.annToMask, objects)))} if has_masks and objects else {}
        boxes = np.float32([each["bbox"] for each in objects]).reshape(-1, 4)
        result = chain(image=read(folder, n), bboxes=boxes, rows=list(range(len(objects))), **masks)
        rows = list(map(int, result["rows"]))
        target = {"boxes": torch.as_tensor(result["bboxes"])}
        target["labels"] = torch.tensor([objects[row]["category_id"] for row in rows], dtype=torch.int64)
        return result["image"], target | {name: result[name][rows] for name in masks}

    return by_dataloader(load, 16, workers, lists_targets=True)


class Detection(Segmentation):
    """Detection: COCO's boxes, the same steps, and objects that have left are dropped."""

    def stoker(folder, workers):
        """Stoker"""
        import stoker

        return by_stoker(stoker.open(f"{folder}/coco.json"), our_steps(True), 16, workers)

    def dataloader_v2(folder, workers):
        """DataLoader, decode_image, v2 on uint8"""
        return objects_by_v2(folder, workers, False)

    def albumentations(folder, workers):
        """DataLoader, Albumentations, not antialiased"""
        return objects_by_albumentations(folder, workers, False)

    def dali(folder, workers):
        """DALI on the CPU, random_bbox_crop and image_slice"""
        from nvidia.dali import fn

        def graph():
            files = {"file_root": f"{folder}/images", "annotations_file": f"{folder}/coco.json"}
            photo, boxes, labels = fn.readers.coco(**files, ratio=True, ltrb=True, random_shuffle=True)
            how = {"scaling": np.sqrt(SCALE).tolist(), "aspect_ratio": RATIO, "bbox_prune_threshold": 0.0}
            *box, boxes, labels = fn.random_bbox_crop(boxes, labels, bbox_layout="xyXY", allow_no_crop=False, **how)
            images, mirror = fn.resize(fn.decoders.image_slice(photo, *box), size=(SIDE, SIDE)), fn.random.coin_flip()
            return dali_floats(images, mirror), fn.bb_flip(boxes, ltrb=True, horizontal=mirror), labels

        return by_dali(graph, 16, workers)

    RECIPES = stoker, dataloader_v2, albumentations, dali


class Instances(Segmentation):
    """Instance masks: as detection, with a mask for each object. DALI has no operator that gives those."""

    def stoker(folder, workers):
        """Stoker"""
        import stoker

        return by_stoker(stoker.open(f"{folder}/coco.json", task="instances"), our_steps(True), 16, workers)

    def dataloader_v2(folder, workers):
        """DataLoader, pycocotools, v2 on uint8"""
        return objects_by_v2(folder, workers, True)

    def albumentations(folder, workers):
        """DataLoader, pycocotools, Albumentations, not antialiased"""
        return objects_by_albumentations(folder, workers, True)

    RECIPES = stoker, dataloader_v2, albumentations


class TwoViews:
    """Two views from one decode, as in MoCo: random resized crop to 224, flip, colour jitter, grey, normalise."""

    BATCH, SHAPE = 32, (3, 224, 224)
    JITTER = 0.4, 0.4, 0.4, 0.1

    def stoker(folder, workers):
        """Stoker"""
        import stoker
        from stoker import vision as v

        view = [
            v.RandomResizedCrop(224),
            v.RandomHorizontalFlip(),
            v.RandomApply([v.ColorJitter(*TwoViews.JITTER)], 0.8),
        ]
        view += [v.RandomGrayscale(0.2), v.Normalize(MEAN, STD)]
        return by_stoker(stoker.open(f"{folder}/images", format="images"), [v.Views(view, view)], 32, workers)

    def dataloader_v2(folder, workers):
        """DataLoader, decode_image, v2 on uint8"""
        from torchvision.transforms import v2

        colours = v2.RandomApply([v2.ColorJitter(*TwoViews.JITTER)], 0.8), v2.RandomGrayscale(0.2)
        view = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *colours, *v2_floats()])
        return by_dataloader(lambda n: (view(image := v2_image(folder, n)), view(image)), 32, workers)

    def albumentations(folder, workers):
        """DataLoader, Albumentations, not antialiased"""

        def view(A):
            colours = A.ColorJitter(*TwoViews.JITTER, p=0.8), A.ToGray(p=0.2)
            return A.RandomResizedCrop((224, 224)), A.HorizontalFlip(), *colours

        chain, read = albumentations_of(view)
        return by_dataloader(lambda n: [chain(image=image)["image"] for image in [read(folder, n)] * 2], 32, workers)

    def dali(folder, workers):
        """DALI on the CPU, with the colours as one linear map"""
        from nvidia.dali import fn

        def view(images):
            def amount(most):
                return fn.random.uniform(range=(-most, most)) * is_jittered

            images = fn.random_resized_crop(images, size=(224, 224), random_aspect_ratio=RATIO)
            is_jittered, has_colour = fn.random.coin_flip(probability=0.8), fn.random.coin_flip(probability=0.8)
            factors = {"brightness": 1 + amount(0.4), "contrast": 1 + amount(0.4), "hue": amount(36)}
            images = fn.color_twist(images, saturation=(1 + amount(0.4)) * has_colour, **factors)
            return dali_floats(images, fn.random.coin_flip())

        def graph():
            photo, _ = fn.readers.file(files=[f"{folder}/images/{n}.jpg" for n in range(PHOTOS)], random_shuffle=True)
            return view(images := fn.decoders.image(photo)), view(images)

        return by_dali(graph, 32, workers)

    RECIPES = stoker, dataloader_v2, albumentations, dali


OPENING = """
import psutil, sys, time
{imports}
def peak():
    return 1024 * int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
before, began = psutil.Process().memory_info().rss, time.perf_counter()
data = {call}
print(time.perf_counter() - began, psutil.Process().memory_info().rss - before, peak() - before)
"""


def write_large(root, images=118_000, objects=860_000):
    """Write a COCO file with train2017's counts and about its 470 MB: most of it is polygons, of 30 corners here."""
    rng, file = np.random.default_rng(0), root / "instances_train2017.json"
    outlines = [json.dumps([rng.uniform(100, 400, 2 * n).round(2).tolist()]) for n in rng.integers(6, 50, 1000)]
    rows = [{"id": n, "file_name": f"{n:012}.jpg", "height": 480, "width": 640} for n in range(images)]
    (root / rows[0]["file_name"]).touch()
    with file.open("w") as out:
        out.write(f'{{"images": {json.dumps(rows)}, "annotations": [')
        for n, image in enumerate(rng.integers(images, size=objects).tolist()):
            out.write(f'{"," * bool(n)}{{"segmentation": {outlines[n % 1000]}, "area": 702.1, "iscrowd": 0, ')
            out.write(
                f'"image_id": {image}, "bbox": [100.5, 100.5, 298.25, 298.25], "category_id": {n % 80}, "id": {n}}}'
            )
        out.write(f'], "categories": {json.dumps([{"id": n, "name": f"class {n}"} for n in range(80)])}}}')
    return file


def time_opening():
    ours = "import stoker; stoker.open", "stoker.open(sys.argv[1], task='instances')"
    theirs = "from pycocotools.coco import COCO", "COCO(sys.argv[1])"
    with tempfile.TemporaryDirectory() as folder:
        file, environment = write_large(Path(folder)), os.environ | {"STOKER_CACHE": f"{folder}/cache"}
        print(f"{file.stat().st_size / 1e6:.0f} MB\n")
        print("| Reader | Seconds | MB held | MB at the peak |\n| --- | ---: | ---: | ---: |")
        for title, (imports, call) in {"Stoker, first": ours, "Stoker, again": ours, "pycocotools": theirs}.items():
            command = [sys.executable, "-c", OPENING.format(imports=imports, call=call), file]
            printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
            seconds, held, peak = map(float, printed.splitlines()[-1].split())
            print(f"| {title} | {seconds:.2f} | {held / 1e6:,.0f} | {peak / 1e6:,.0f} |", flush=True)
        print(f"\nThe cached file has {next(Path(folder).glob('cache/annotations/*')).stat().st_size / 1e6:.0f} MB.")


if __name__ == "__main__":
    time_opening()
