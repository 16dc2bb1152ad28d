import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as coco

import shardkit as sk
from shardkit.errors import ShardkitWarning
from tests.writer.samples import by_name, class_map, encoded, manifest, picture, pixels, stored

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools.mask")
BOX = [8, 4, 24, 16]


def marked(height=40, width=64):
    """A white rectangle at BOX, and its mask."""
    mask = np.zeros((height, width), np.uint8)
    mask[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 1
    return Image.fromarray(mask * 255), mask


def instance(sample, number=0):
    height, width = pixels(sample).shape[:2]
    return coco.decode(
        coco.frPyObjects({"counts": sample["masks"][number], "size": [height, width]}, height, width)
    )


def assert_on_the_rectangle(sample):
    white = pixels(sample) > 127
    assert sample["boxes"] == [list(Image.fromarray(white).getbbox())]
    assert np.array_equal(instance(sample), white)
    assert np.array_equal(class_map(sample), white * 7)


@pytest.mark.parametrize("resize", [None, 20, (10, 32)])
def test_resize_moves_boxes_and_masks_with_the_image(dest, resize):
    image, mask = marked()
    sk.write([{"image": image, "boxes": [BOX], "masks": mask[None], "mask": mask * 7}], dest, resize=resize)
    assert_on_the_rectangle(stored(dest)[0])


def test_masks_are_resized_as_pillows_nearest_and_keep_wide_ids(dest):
    ids = np.random.default_rng(0).integers(0, 60_000, (48, 64), dtype=np.uint16)
    sk.write([{"image": picture(0), "mask": ids}], dest, resize=(19, 27))
    wanted = Image.fromarray(ids.astype(np.int32)).resize((27, 19), Image.Resampling.NEAREST)
    assert np.array_equal(class_map(stored(dest)[0]), wanted)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_annotations_whose_size_shows_the_unturned_image_are_turned(dest, orientation):
    image, mask = marked()
    row = {"image": encoded(image, "PNG", orientation), "boxes": [BOX], "masks": mask[None], "mask": mask * 7}
    assert sk.write([row], dest, resize=20).counts["turned_annotations"] == 1
    assert_on_the_rectangle(stored(dest)[0])


@pytest.mark.parametrize("orientation", [3, 6])
def test_other_annotations_are_taken_as_upright(dest, orientation):
    image, mask = marked()
    image.getexif()[0x0112] = {3: 3, 6: 8}[orientation]
    lying = encoded(ImageOps.exif_transpose(image), "PNG", orientation)
    summary = sk.write([{"image": lying, "boxes": [BOX], "masks": mask[None], "mask": mask * 7}], dest)
    assert (summary.counts["rotated"], summary.counts["turned_annotations"]) == (1, 0)
    assert_on_the_rectangle(stored(dest)[0])


def test_boxes_are_clipped_and_empty_ones_take_their_values_along(dest):
    boxes = [[-5, 2, 70, 9], [3, 3, 3, 9], [1.25, 2.1, 9, 9], [100, 100, 120, 120]]
    rows = [
        {
            "image": picture(0),
            "boxes": boxes,
            "labels": [0, 1, 2, 1],
            "note": list("abcd"),
            "filename": "full",
        },
        {"image": picture(1), "boxes": [], "labels": [], "note": [], "mask": np.ones((48, 64), int)},
    ]
    counts = sk.write(rows, dest).counts
    full = by_name(dest)["full"]
    assert full["boxes"] == [[0, 2, 64, 9], [1.25, 2.1, 9, 9]]
    assert (full["labels"], full["note"]) == ([0, 2], ["a", "c"])
    assert (class_map(full) == 255).all()
    assert [counts[key] for key in ("clipped_boxes", "dropped_boxes", "no_objects", "no_mask")] == [
        1,
        2,
        1,
        1,
    ]
    assert manifest(dest)["class_counts"] == [1, 0, 1]


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_all_annotation_problems_come_together_before_any_image_is_written(dest, format):
    rows = [
        {"image": encoded(picture(n), format), "mask": np.zeros((48, 64), int), "boxes": []}
        for n in range(20)
    ]
    rows[3] |= {"mask": np.zeros((10, 10), int), "filename": "small mask"}
    rows[9] |= {"boxes": [[1, 2, 3]]}
    rows[17] |= {"mask": np.zeros((64, 48), int), "filename": "transposed"}
    with pytest.raises(sk.ShardkitError, match="3 problems") as caught:
        sk.write(rows, dest, shard_size=1)
    assert all(
        part in str(caught.value) for part in ("small mask: its mask is 10x10", "item 9", "transposed")
    )
    assert not dest.exists()
    with pytest.warns(ShardkitWarning):
        assert sk.write(rows, dest, on_error="skip").samples == 17
