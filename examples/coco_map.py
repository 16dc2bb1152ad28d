"""Train Faster R-CNN on a COCO export, and score it with pycocotools.

    python examples/coco_map.py coco/ shards/ coco/annotations/instances_val2017.json

The score is of the split `val`, or of all images if the export has no splits. It needs `pip install pycocotools`.
"""

import argparse
from pathlib import Path

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_fpn
from torchvision.ops import box_convert
from torchvision.transforms import v2

import shardkit as sk

TO_FLOAT = v2.ToDtype(torch.float32, scale=True)


@torch.no_grad()
def mean_average_precision(model, shards, annotations, **options):
    """Neither `write` nor the transform resizes, so the boxes are in the pixels of the annotation file."""
    category_ids, found = sk.Dataset(shards).category_ids, []
    with sk.WebLoader(shards, 4, fields=("image", "target"), transform=TO_FLOAT, **options) as loader:
        for images, targets in loader:
            for target, output in zip(targets, model(images)):
                boxes = box_convert(output["boxes"], "xyxy", "xywh").tolist()
                image = {"image_id": int(target["image_id"])}
                for box, label, score in zip(boxes, output["labels"].tolist(), output["scores"].tolist()):
                    # A detector's label 0 is the background, so its labels are one more than the classes'.
                    found.append(
                        {**image, "category_id": category_ids[label - 1], "bbox": box, "score": score}
                    )
    if not found:  # pycocotools cannot load an empty list.
        return 0.0
    truth = COCO(annotations)
    truth.dataset.setdefault("info", {})  # pycocotools may ask for it, and many exports have none.
    evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return float(evaluation.stats[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", help="a folder of images with COCO's annotation files")
    parser.add_argument("shards", type=Path, help="written on the first run")
    parser.add_argument("annotations", help="the file to score against")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=512, help="the short side that the model resizes to")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    options = {"device": "cuda" if torch.cuda.is_available() else "cpu", "num_workers": args.workers}

    if not any(args.shards.rglob("shardkit.json")):
        print(sk.write(args.source, args.shards))
    train, val = (next(args.shards.glob(f"{split}*"), args.shards) for split in ("train", "val"))
    steps = v2.Compose([v2.RandomHorizontalFlip(), TO_FLOAT])
    loader = sk.WebLoader(train, 4, shuffle=True, fields=("image", "target"), transform=steps, **options)
    model = fasterrcnn_mobilenet_v3_large_fpn(
        weights_backbone=None, num_classes=len(loader.classes) + 1, min_size=args.size, max_size=2 * args.size
    ).to(options["device"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for epoch in range(args.epochs):
        model.train()
        for images, targets in loader:
            optimizer.zero_grad()
            sum(model(images, targets).values()).backward()
            optimizer.step()
        print(
            f"epoch {epoch}: mAP {mean_average_precision(model.eval(), val, args.annotations, **options):.3f}"
        )


if __name__ == "__main__":
    main()
