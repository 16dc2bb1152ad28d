import datetime
import io
import math

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

import shardkit as sk
from shardkit.errors import ShardkitWarning
from tests.writer.samples import by_name, class_map, encoded, make_photos, manifest, picture, pixels

IMAGE = picture(0)
RGB = np.array(IMAGE)
CHW = torch.from_numpy(RGB).permute(2, 0, 1)


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "shards"


def rows_of(**columns):
    return [{"image": IMAGE, **dict(zip(columns, values))} for values in zip(*columns.values())]


def in_order(dest):
    return [sample for _, sample in sorted(by_name(dest).items())]


@pytest.mark.parametrize(
    "image",
    [
        IMAGE,
        IMAGE.convert("RGBA"),
        RGB,
        np.asfortranarray(RGB),
        RGB.transpose(2, 0, 1),
        RGB.astype(np.int64),
        np.array(IMAGE.convert("RGBA")),
        CHW,
        (CHW / 255).requires_grad_(),
        tv_tensors.Image(CHW),
        encoded(IMAGE, "PNG"),
        {"bytes": encoded(IMAGE, "BMP"), "path": None},
    ],
    ids=lambda image: type(image).__name__,
)
def test_an_image_in_any_form_keeps_its_pixels(dest, image):
    sk.write([{"image": image}], dest)
    assert np.array_equal(pixels(by_name(dest)["0"]), RGB)


def test_an_opened_jpeg_keeps_its_bytes_unless_it_was_changed(dest):
    jpeg = encoded(IMAGE)
    untouched, painted = Image.open(io.BytesIO(jpeg)), Image.open(io.BytesIO(jpeg))
    painted.putpixel((0, 0), (1, 2, 3))
    sk.write([untouched, painted], dest)
    assert by_name(dest)["0"]["jpg"] == jpeg
    assert pixels(by_name(dest)["1"])[0, 0].tolist() == [1, 2, 3]


def test_a_buffer_that_the_source_reuses_is_copied_in_time(dest):
    def rows():
        buffer = np.zeros((4, 4), np.uint8)
        for value in range(5):
            buffer[:] = value
            yield {"image": buffer, "mask": buffer}

    sk.write(rows(), dest)
    assert [(pixels(s).max(), class_map(s).max()) for s in in_order(dest)] == [(n, n) for n in range(5)]


@pytest.mark.parametrize("transform", [None, v2.PILToTensor()], ids=["files", "tensors"])
def test_image_folder_brings_its_classes(tmp_path, dest, transform):
    folder = datasets.ImageFolder(make_photos(tmp_path / "photos", 6), transform)
    sk.write(folder, dest)
    assert manifest(dest)["classes"] == folder.classes
    for sample, (path, label) in zip(in_order(dest), folder.samples, strict=True):
        assert np.array_equal(pixels(sample), Image.open(path))
        assert (int(sample["cls"]), "jpg" in sample) == (label, transform is None)


def test_a_subset_keeps_the_whole_class_list_and_can_skip_a_broken_file(tmp_path, dest):
    folder = datasets.ImageFolder(make_photos(tmp_path / "photos", 6))
    (tmp_path / "photos" / "cat" / "000.jpg").write_text("broken")
    with pytest.warns(ShardkitWarning):
        summary = sk.write(torch.utils.data.Subset(folder, [0, 2]), dest, on_error="skip")
    assert "000.jpg" in summary.skipped[0].where
    assert (summary.classes, manifest(dest)["class_counts"]) == (folder.classes, [0, 1, 0])


def test_an_iterable_dataset_is_iterated(dest):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((CHW, torch.tensor(number)) for number in range(3))

    sk.write(Stream(), dest)
    assert [sample["cls"] for sample in in_order(dest)] == [b"0", b"1", b"2"]


def test_a_hugging_face_dataset_brings_its_class_names(dest):
    import datasets as hf

    features = hf.Features({"img": hf.Image(), "labels": hf.ClassLabel(names=["no", "yes"])})
    sk.write(hf.Dataset.from_dict({"img": [IMAGE], "labels": [1]}, features), dest, label_column="labels")
    assert (manifest(dest)["classes"], by_name(dest)["0"]["cls"]) == (["no", "yes"], b"1")


@pytest.mark.parametrize(
    ("labels", "classes", "names", "numbers"),
    [
        ([11, 2], None, [str(n) for n in range(12)], [11, 2]),
        (["dog", "cat"], None, ["cat", "dog"], [1, 0]),
        (["dog", "cat"], ["dog", "émeu", "cat"], ["dog", "émeu", "cat"], [0, 2]),
        ([np.int64(2), 0], ["a", "b", "c"], ["a", "b", "c"], [2, 0]),
    ],
)
def test_labels_become_places_in_the_class_list(dest, labels, classes, names, numbers):
    assert sk.write(rows_of(label=labels), dest, classes=classes).classes == names
    assert [int(sample["cls"]) for sample in in_order(dest)] == numbers


def test_torchvisions_detection_targets_are_understood(dest):
    def item(count):
        boxes = torch.tensor([[8, 4, 16, 12]] * count).reshape(-1, 4)
        return CHW, {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=(48, 64)),
            "labels": torch.ones(count, dtype=torch.int64),
            "masks": tv_tensors.Mask(torch.ones(count, 48, 64, dtype=torch.bool)),
            "area": torch.full((count,), 192.0),
            "iscrowd": torch.zeros(count, dtype=torch.int64),
            "image_id": count,
        }

    fields = sk.write([item(2), item(0), item(1)], dest).fields
    assert [fields[name] for name in ("area", "iscrowd", "image_id")] == ["object_float", "object_int", "int"]
    assert [sample["boxes"] for sample in in_order(dest)] == [[[8, 4, 24, 16]] * n for n in (2, 0, 1)]


def test_instance_masks_alone_get_their_boxes(dest):
    masks = np.zeros((1, 48, 64), bool)
    masks[0, 4:16, 8:24] = True
    sk.write(rows_of(masks=[masks]), dest)
    assert by_name(dest)["0"]["boxes"] == [[8, 4, 24, 16]]


def test_a_palette_mask_keeps_its_ids(dest, tmp_path):
    ids = np.arange(48 * 64).reshape(48, 64).astype(np.uint8)
    mask = Image.fromarray(ids)
    mask.putpalette(bytes(reversed(range(256))) * 3)
    mask.save(tmp_path / "mask.png")
    sk.write([(IMAGE, mask), *rows_of(mask=[str(tmp_path / "mask.png"), ids.tolist()])], dest)
    assert [np.array_equal(class_map(sample), ids) for sample in in_order(dest)] == [True] * 3


@pytest.mark.parametrize(
    ("values", "kind", "kept"),
    [
        ([1, 2**60], "int", None),
        ([1, 0.1], "float", None),
        ([True, np.False_], "bool", None),
        ([True, None], "value", None),
        (["007", None], "text", None),
        (["\ud800"], "text", ["\\ud800"]),
        (["a", 1], "text", ["a", "1"]),
        ([{"a": [b"x", None]}, []], "value", None),
        ([{1: np.arange(2)}, datetime.date(2020, 1, 2)], "value", [{"1": [0, 1]}, "2020-01-02"]),
    ],
    ids=str,
)
def test_other_keys_keep_their_values(dest, values, kind, kept):
    assert sk.write(rows_of(x=values), dest).fields["x"] == kind
    assert [sample["x"] for sample in in_order(dest)] == (kept or values)


def test_arrays_stack_only_if_all_have_one_shape(dest):
    rows = rows_of(same=[torch.ones(2, 3), torch.zeros(2, 3)], ragged=[np.arange(2), np.arange(3)])
    assert list(sk.write(rows, dest).fields.values())[-2:] == ["tensor", "array"]
    loaded = {sample["filename"]: sample for sample in sk.Dataset(dest)}
    assert torch.equal(loaded["0"]["same"], torch.ones(2, 3))
    assert torch.equal(loaded["1"]["ragged"], torch.arange(3))


def test_a_dataset_of_ours_can_be_the_source(dest, tmp_path):
    rows = rows_of(label=["b", "a"], boxes=[[[1, 2, 3, 4]], []], labels=[["c"], []], n=[1, 2])
    sk.write(rows, tmp_path / "first")
    sk.write(sk.Dataset(tmp_path / "first"), dest)
    assert manifest(dest)["fields"] == manifest(tmp_path / "first")["fields"]
    for ours, again in zip(in_order(tmp_path / "first"), in_order(dest), strict=True):
        assert ours | {"key": None} == again | {"key": None}


def test_a_standard_name_with_another_meaning_gets_an_underscore(dest):
    summary = sk.write(
        rows_of(label=[0.5], mask=[[True, False]], labels=[["a"]], target=[3], filename=[7]), dest
    )
    assert list(summary.fields)[2:] == ["label_", "mask_", "labels_", "target_", "filename_"]
    assert '"mask" is stored as "mask_"' in str(summary)


def test_a_missing_number_needs_leave(dest):
    rows = [*rows_of(age=[3]), {"image": IMAGE}]
    with pytest.raises(sk.ShardkitError, match=r"item 1: its 'age' is missing.*float\?"):
        sk.write(rows, dest)
    sk.write(rows, dest, field_types={"age": "float?"})
    assert math.isnan(by_name(dest)["1"]["age"])


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (7, "it is a int"),
        ({"photo": IMAGE}, "image_column"),
        ({"image": "nowhere.jpg"}, "no image file"),
        ({"image": CHW / 128 - 1}, "Normalize"),
        ({"image": torch.zeros(2, 3, 8, 8)}, "shape"),
        ({"image": IMAGE}, "has no label"),
        ({"image": IMAGE, "label": 0, "boxes": [[0, 0, 5, 5]], "labels": [None]}, "not a class"),
        ({"image": IMAGE, "label": 0, "x": object()}, "pickle"),
        ({"image": IMAGE, "label": 0, "x": 2**70}, "64 bits"),
        ({"image": IMAGE, "label": 0, "x": nested(5000)}, "nested"),
        ({"image": IMAGE, "label": 0, "boxes": [[30, 30, 5, 5]]}, "--box-format"),
        ({"image": IMAGE, "label": 0, "boxes": [[0, 0, 5, math.nan]]}, "four numbers"),
        ({"image": IMAGE, "label": 0, "boxes": [[0, 0, 5, 5]], "labels": [1, 2]}, "there are 1 boxes"),
        ({"image": IMAGE, "label": 0, "mask": RGB}, "one class id a pixel"),
        ({"image": IMAGE, "label": 0, "mask": np.full((48, 64), 0.5)}, "not class ids"),
        ({"image": IMAGE, "label": 0, "masks": np.ones((1, 64, 48))}, "is 64x48 and its image is 48x64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_item_is_named_with_its_cause(dest, item, cause):
    with pytest.raises(sk.ShardkitError, match=f"1: .*{cause}"):
        sk.write([{"image": IMAGE, "label": 0}, item], dest)
    assert not dest.exists()


@pytest.mark.parametrize("source", [[], iter(()), 7, {"image": IMAGE}, None], ids=lambda s: type(s).__name__)
def test_what_is_no_source_is_refused(dest, source):
    with pytest.raises(sk.ShardkitError, match=r"no samples|source must be"):
        sk.write(source, dest)


def test_one_mask_that_is_no_map_is_not_taken_for_a_missing_one(dest):
    with pytest.raises(sk.ShardkitError, match="item 1: the mask 3 is not"):
        sk.write(rows_of(mask=[np.ones((48, 64), int), 3]), dest)


@pytest.mark.parametrize(
    "options", [{"label_column": "y"}, {"field_types": {"y": "int"}}, {"format": "coco"}]
)
def test_an_option_that_cannot_apply_is_refused(dest, options):
    with pytest.raises(sk.ShardkitError, match=next(iter(options)).replace("_", ".")):
        sk.write(rows_of(x=[0.5]), dest, **options)


def test_the_sources_own_bug_is_never_skipped(dest):
    def rows():
        yield {"image": IMAGE}
        raise ValueError("the user's bug")

    with pytest.raises(ValueError, match="the user's bug"):
        sk.write(rows(), dest, on_error="skip")
    assert not dest.exists()


def test_splitting_works_on_a_generator(dest):
    rows = iter(rows_of(label=[0, 1] * 10))
    assert sk.write(rows, dest, split={"val": 0.2}).splits == {"train": 16, "val": 4}
