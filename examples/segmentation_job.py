"""LR-ASPP on masks of classes: Pascal VOC, COCO, YOLO's polygons or paired folders.

python examples/segmentation_job.py VOCdevkit/VOC2012 --pretrained
stoker inspect VOCdevkit/VOC2012 --task segmentation --pipeline examples/segmentation_job.py:augmentation
"""

import argparse

import torch
from torch.nn.functional import cross_entropy
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

import stoker
from stoker import vision

IGNORED = 255  # VOC's borders, and whatever an operator pads
normalize = vision.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def augmentation(size=512):
    return [
        vision.RandomShortestSize(range(size // 2, 2 * size + 1)),
        vision.RandomCrop(size, pad_if_needed=True),
        vision.RandomHorizontalFlip(),
        vision.ColorJitter(0.2, 0.2, 0.2),
    ]


@torch.no_grad()
def mean_iou(model, loader, classes):
    model.eval()
    confusion = torch.zeros(classes * classes, dtype=torch.int64)
    for batch in loader:
        predicted, truth = model(batch["image"])["out"].argmax(1), batch["mask"].long()
        confusion += torch.bincount((classes * truth + predicted)[truth != IGNORED], minlength=classes**2).cpu()
    confusion = confusion.reshape(classes, classes)
    return (confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())).nanmean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="anything that stoker.open takes with task='segmentation'")
    parser.add_argument("--val", default="val", help="the split to validate on")
    parser.add_argument("--classes", type=int, help="how many there are, if the data does not name them")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--pretrained", action="store_true", help="download ImageNet weights for the backbone")
    parser.add_argument("--out", default="segmentation.pt")
    parser.add_argument("--quick", action="store_true", help="three epochs of eight small images")
    options = parser.parse_args()

    train, val = (stoker.open(options.data, task="segmentation", split=split) for split in ("train", options.val))
    if not (classes := options.classes or len(train.classes or ())):
        parser.error("the data does not name its classes, so give their number with --classes")
    if options.quick:
        train, val, options.epochs, options.size = train.take(8), val.take(8), 3, 64
    train = train.shuffle().map(*augmentation(options.size), normalize).batch(options.batch_size)
    val = val.map(vision.LetterBox(options.size), normalize).batch(options.batch_size)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = "DEFAULT" if options.pretrained else None
    model = lraspp_mobilenet_v3_large(num_classes=classes, weights_backbone=weights).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, options.epochs * len(train), 0.9)
    with stoker.Loader(train, device=device) as batches, stoker.Loader(val, device=device) as held_out:
        for epoch in range(1, options.epochs + 1):
            model.train()
            total = 0
            for batch in batches:
                loss = cross_entropy(model(batch["image"])["out"], batch["mask"].long(), ignore_index=IGNORED)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                total += loss.detach()
            print(f"epoch {epoch}: loss {total / len(train):.3f}, mean IoU {mean_iou(model, held_out, classes):.3f}")
    torch.save(model.state_dict(), options.out)


if __name__ == "__main__":
    main()
