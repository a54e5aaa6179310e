"""Faster R-CNN on boxes: COCO, Pascal VOC or YOLO.

python examples/detection_job.py coco --pretrained
stoker inspect coco --pipeline examples/detection_job.py:augmentation
"""

import argparse

import torch
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn
from torchvision.ops import box_iou

import stoker
from stoker import vision

to_floats = vision.Normalize(0, 1)  # the model normalises by itself


def augmentation(size=320):
    return [
        vision.RandomPhotometricDistort(),
        vision.RandomZoomOut(fill=(123, 117, 104), side_range=(1, 2)),
        vision.RandomIoUCrop(),
        vision.RandomHorizontalFlip(),
        vision.RandomShortestSize(size, 2 * size),
        vision.SanitizeBoundingBoxes(drop_crowds=True),
    ]


def targets_of(batch):
    """The model keeps class 0 for the background."""
    return [{"boxes": each, "labels": labels + 1} for each, labels in zip(batch["boxes"], batch["labels"], strict=True)]


@torch.no_grad()
def recall(model, loader):
    """The share of objects that a detection of their class overlaps by half."""
    model.eval()
    found = objects = 0
    for batch in loader:
        for result, truth in zip(model(list(batch["image"])), targets_of(batch), strict=True):
            matches = (box_iou(truth["boxes"], result["boxes"]) >= 0.5) & (truth["labels"][:, None] == result["labels"])
            found, objects = found + int(matches.any(1).sum()), objects + len(matches)
    return found / max(1, objects)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="anything that stoker.open takes with task='detection'")
    parser.add_argument("--val", default="val", help="the split to validate on")
    parser.add_argument("--epochs", type=int, default=26)
    parser.add_argument("--size", type=int, default=320, help="the shorter side")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--pretrained", action="store_true", help="download ImageNet weights for the backbone")
    parser.add_argument("--out", default="detection.pt")
    parser.add_argument("--quick", action="store_true", help="three epochs of four small images")
    options = parser.parse_args()

    train, val = (stoker.open(options.data, task="detection", split=split) for split in ("train", options.val))
    settings = {"num_classes": len(train.classes) + 1, "weights_backbone": "DEFAULT" if options.pretrained else None}
    if options.quick:
        train, val, options.epochs, options.size = train.take(4), val.take(4), 3, 64
        settings |= {"box_batch_size_per_image": 16, "rpn_post_nms_top_n_test": 16}
    train = train.shuffle().map(*augmentation(options.size), to_floats).batch(options.batch_size)
    steps = vision.RandomShortestSize(options.size, 2 * options.size), vision.SanitizeBoundingBoxes(drop_crowds=True)
    val = val.map(*steps, to_floats).batch(options.batch_size)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = fasterrcnn_mobilenet_v3_large_320_fpn(min_size=options.size, max_size=2 * options.size, **settings)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=2e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * len(train))
    with stoker.Loader(train, device=device) as batches, stoker.Loader(val, device=device) as held_out:
        for epoch in range(1, options.epochs + 1):
            model.train()
            total = 0
            for batch in batches:
                loss = sum(model(list(batch["image"]), targets_of(batch)).values())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                total += loss.detach()
            print(f"epoch {epoch}: loss {total / len(train):.3f}, recall {recall(model, held_out):.3f}")
    torch.save(model.state_dict(), options.out)


if __name__ == "__main__":
    main()
