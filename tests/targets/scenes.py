"""Samples with targets, and COCO files of them, for the tests beside this file."""

import json

import numpy as np
from support import photo, save


def scene(height, width, count, seed=0):
    """A sample with every kind of target. Object n has the label n."""
    rng = np.random.default_rng(seed)
    corners = np.sort(rng.uniform(0, 1, (count, 2, 2)), axis=1) * (width - 1, height - 1) + [[0], [1]]
    points = rng.uniform(0, 1, (count, 3, 3)) * (width, height, 0) + (0, 0, 2)
    return {
        "image": photo(height, width, seed),
        "mask": rng.integers(0, 20, (height, width), np.uint8),
        "masks": rng.integers(0, 2, (count, height, width), np.uint8),
        "boxes": corners.reshape(count, 4).astype(np.float32),
        "keypoints": points.astype(np.float32),
        "labels": np.arange(count),
    }


def annotation(number, image, box=(4, 5, 10, 8), category=1, **more):
    x, y, width, height = box
    outline = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    return {"id": number, "image_id": image, "category_id": category, "bbox": list(box), "segmentation": outline} | more


def coco_file(path, annotations, count=3, images=None, size=(30, 40), categories=None):
    """Write `count` photos with the ids 1, 2 and so on to the folder `images`, or else beside the file."""
    rows = [{"id": n, "file_name": f"{n}.jpg", "height": size[0], "width": size[1]} for n in range(1, count + 1)]
    for row in rows:
        save((images or path.parent) / row["file_name"], photo(*size, seed=row["id"]))
    categories = categories or [{"id": 7, "name": "ant"}, {"id": 1, "name": "cat"}, {"id": 90, "name": "dog"}]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"images": rows, "annotations": annotations, "categories": categories}))
    return path


def edited(path, edit):
    edit(whole := json.loads(path.read_text()))
    path.write_text(json.dumps(whole))
    return path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else "".join(f"{line}\n" for line in text), encoding="utf-8")
    return path


def voc_object(name="cat", box=(5, 6, 14, 13), more=""):
    corners = "".join(f"<{side}>{x}</{side}>" for side, x in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    return f"<object><name>{name}</name>{more}<bndbox>{corners}</bndbox></object>"


def voc_xml(*objects, size=(30, 40), more=""):
    sides = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"
    return f"<annotation>{more}{sides}{''.join(objects)}</annotation>"


def with_files(root, texts, image="images/{}.jpg", file="labels/{}.txt"):
    """Write a photo of 30 x 40 for each name, and a file with its text unless that is None."""
    for name, text in texts.items():
        save(root / image.format(name), photo(30, 40, seed=sum(name.encode())))
        if text is not None:
            write(root / file.format(name), text)
    return root


def objects_in(data):
    """Each sample's objects, as their classes with their boxes."""
    return [
        [
            (data.classes[label], *np.round(box.tolist(), 3))
            for label, box in zip(each["labels"], each["boxes"], strict=True)
        ]
        for each in data
    ]
