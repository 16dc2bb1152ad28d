"""A detector's results get back to COCO's own image and category ids."""

import re
import runpy
import sys

import numpy as np
import pytest
import torch

import shardkit as sk
from tests.examples.test_source_examples import EXAMPLES

EXAMPLE = str(EXAMPLES / "coco_map.py")


def test_the_true_boxes_score_one(shared, dest):
    annotations = shared / "annotated/coco/annotations/instances_train2017.json"
    sk.write(shared / "annotated/coco", dest, annotations=annotations)
    score = runpy.run_path(EXAMPLE)["mean_average_precision"]

    def oracle(shift):
        truth = iter(sk.Dataset(dest))
        return lambda images: [
            {"boxes": own["boxes"], "labels": own["labels"] + shift, "scores": torch.ones(len(own["boxes"]))}
            for _, own in zip(images, truth)
        ]

    assert sk.Dataset(dest).category_ids != list(range(1, len(sk.Dataset(dest).classes) + 1))
    assert score(oracle(1), dest, annotations, num_workers=0) == pytest.approx(1.0)
    assert score(oracle(0), dest, annotations, num_workers=0) < 0.5


def test_the_example_trains_and_scores(shared, dest, monkeypatch, capsys):
    source = shared / "annotated/coco-keypoints"
    paths = source, dest, source / "annotations/person_keypoints_train2017.json"
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *map(str, paths), "--epochs=1", "--size=32", "--workers=0"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert re.search(r"epoch 0: mAP 0\.\d+", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("own", "offset"),
    [(None, 0), (lambda n: n + 70, 70), (lambda n: torch.tensor([n + 70]), 70), (lambda n: f"x{n}", 0)],
    ids=["none", "numbers", "tensors", "text"],
)
def test_image_id_is_the_sources_or_else_the_index(dest, own, offset):
    rows = [{"image": np.zeros((8, 8, 3), np.uint8), "boxes": [[1, 1, 5, 5]]} for _ in range(6)]
    sk.write([row | ({"image_id": own(n)} if own else {}) for n, row in enumerate(rows)], dest)
    stored = [sample["filename"] for sample in sk.Dataset(dest)]
    for names, targets in sk.WebLoader(dest, 4, shuffle=True, fields=("filename", "target"), num_workers=0):
        for name, target in zip(names, targets, strict=True):
            assert (target["image_id"].dtype, target["image_id"].shape) == (torch.int64, ())
            assert target["image_id"] == (int(name) + offset if offset else stored.index(name))
