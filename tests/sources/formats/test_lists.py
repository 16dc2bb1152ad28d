"""Lists of paths and labels, and captions in text files."""

import pytest

from shardkit.errors import ShardkitError
from tests.sources.exports import coco, column, ids, make, names, notes, problems
from tests.sources.internals import open_source

IMAGES = ["images/a.jpg", "images/b c.jpg"]
CLEAN = "images/a.jpg Grüne Erle\nimages/b c.jpg oak\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "  \n\n").rstrip(),
        CLEAN.replace("g G", "g\tG").replace("g o", "g\to"),
        CLEAN.replace("g G", "g,G").replace("g o", "g, o"),
        CLEAN.replace("images/", "C:\\data\\images\\"),
        CLEAN.replace("images/", "./"),
        CLEAN.replace("images/", '"images/').replace(".jpg", '.jpg"'),
        "# made by hand\npath label\n" + CLEAN,
    ],
    ids=range(10),
)
def test_every_spelling_of_a_list(tmp_path, text):
    source = open_source(make(tmp_path, IMAGES, {"list.txt": text}), format="list")
    assert column(source, "label") == {"a.jpg": "Grüne Erle", "b c.jpg": "oak"}


def test_lists_name_their_splits(tmp_path):
    files = {"train.txt": "images/a.jpg 0\n", "val.txt": "images/b c.jpg 1\n", "classes.txt": "elm\noak"}
    source = open_source(make(tmp_path, IMAGES, files))
    assert (column(source, "label", "train"), column(source, "label", "val")) == (
        {"a.jpg": "elm"},
        {"b c.jpg": "oak"},
    )
    assert column(open_source(tmp_path, annotations="train.txt"), "label") == {"a.jpg": "elm"}


def test_a_list_of_a_few_images_is_not_the_dataset(tmp_path):
    images = [f"{name}/{n}.jpg" for name in ("ash", "elm") for n in range(5)]
    source = open_source(make(tmp_path, images, {"damaged.txt": "ash/1.jpg truncated\n"}))
    assert (len(source.splits[""]), source.classes) == (10, ["ash", "elm"])
    assert "Not read: damaged.txt" in notes(source)


@pytest.mark.parametrize("line", ["1 {}", "{} masks/1.png", "{} A dog runs on the beach."])
def test_other_lines_about_the_images_are_not_classes(tmp_path, line):
    images = ["ash/1.jpg", "elm/2.jpg"]
    source = open_source(make(tmp_path, images, {"all.txt": "\n".join(map(line.format, images))}))
    assert source.classes == ["ash", "elm"]


def test_lists_of_splits_that_cannot_be_read_do_not_join_them(tmp_path):
    make(tmp_path, "one.jpg two.jpg", {"trainval.txt": "one 1 1 1\n", "test.txt": "two 2 1 2\n"})
    with pytest.raises(ShardkitError, match=r"lists a split's images.*--annotations.*--format flat"):
        open_source(tmp_path)


def test_lists_and_captions_give_way_to_other_annotations(tmp_path):
    files = {"train.txt": "a.jpg 1\n", "a.txt": "A dog.", "c.json": coco(["a.jpg"])}
    source = open_source(make(tmp_path, "a.jpg", files))
    assert source.classes == ["cat", "dog"] and "Not read: a.txt, train.txt" in notes(source)


def test_lists_of_splits_keep_the_masks(tmp_path):
    files = {
        "train.txt": "one\n",
        "val.txt": "images/two.jpg masks/two.png\n",
        "masks/one.png": ids(1),
        "masks/two.png": ids(2),
    }
    source = open_source(make(tmp_path, "images/one.jpg images/two.jpg", files))
    assert column(source, "mask", "val")["two.jpg"](48, 64).max() == 2


def test_a_list_with_other_numbers_is_a_table(tmp_path):
    make(tmp_path, "a.jpg b.jpg", {"t.txt": "a.jpg 0.5\nb.jpg 2\n"})
    assert column(open_source(tmp_path, annotations="t.txt"), "column2") == {"a.jpg": 0.5, "b.jpg": 2}
    assert "--format table" in problems(open_source(tmp_path, format="list"))[0]


def test_bad_lines_are_named(tmp_path):
    make(tmp_path, "a.jpg b.jpg c.jpg", {"t.txt": "a.jpg 0\nx.jpg 1\nb.jpg 1 2\nc.jpg\n"})
    found = problems(open_source(tmp_path, format="list"))
    causes = ["line 2: no image", "line 3: '1 2' is more than one label", "line 4: c.jpg has no label"]
    assert all(cause in problem for cause, problem in zip(causes, found, strict=True))


def test_numbers_keep_their_values_or_the_summary_says_why_not(tmp_path):
    def read(last):
        return open_source(
            make(tmp_path, "a.jpg b.jpg c.jpg", {"t.txt": f"a.jpg 1\nb.jpg 2\nc.jpg {last}"}), format="list"
        )

    assert [sample.values["label"] for sample in read("1.0e+01").splits[""]] == [1, 2, 10]
    assert "c.jpg has no label" in problems(read("NaN"))[0]
    assert "but not 'about 0', so all are sorted as names" in notes(read("about 0"))


def test_bare_paths_divide_class_folders(tmp_path):
    files = {"meta/train.txt": "pie/1\nsoup/2\n", "meta/test.txt": "soup/3\n"}
    source = open_source(
        make(tmp_path, "images/pie/1.jpg images/soup/2.jpg images/soup/3.jpg", files), format="list"
    )
    assert column(source, "label", "test") == {"3.jpg": "soup"} and source.classes == ["pie", "soup"]


IMAGENET = "train/n01/x.JPEG train/n02/y.JPEG train/n03/z.JPEG val/val_1.JPEG val/val_2.JPEG"


@pytest.mark.parametrize(
    ("file", "text", "options"),
    [
        ("val.txt", "val_1.JPEG 2\nval_2.JPEG 0\n", {"format": "list"}),
        ("val.txt", "val_1.JPEG 2\nval_2.JPEG 0\n", {"annotations": "val.txt"}),
        (
            "val/val_annotations.txt",
            "val_1.JPEG\tn03\t0\t32\t44\t62\nval_2.JPEG\tn01\t1\t2\t3\t4",
            {"format": "list"},
        ),
        (
            "LOC_val_solution.csv",
            "ImageId,PredictionString\nval_1,n03 1 2 3 4 n03 5 6 7 8 \nval_2,n01 1 2 3 4 \n",
            {"format": "list", "annotations": "LOC_val_solution.csv"},
        ),
        ("val.csv", "file,label\nval_1.JPEG,n03\nval_2.JPEG,n01\n", {"format": "table"}),
    ],
)
def test_class_folders_beside_a_flat_val(tmp_path, file, text, options):
    source = open_source(make(tmp_path, IMAGENET, {file: text}), **options)
    assert source.classes == ["n01", "n02", "n03"]
    assert column(source, "label", "val") == {"val_1.JPEG": "n03", "val_2.JPEG": "n01"}
    assert column(source, "label", "train") == {"n01/x.JPEG": "n01", "n02/y.JPEG": "n02", "n03/z.JPEG": "n03"}


def test_tiny_imagenet(tmp_path):
    files = {f"train/{n}/{n}_boxes.txt": f"{n}_0.JPEG\t0\t10\t63\t58\n" for n in ("n01", "n02")}
    files |= {"val/val_annotations.txt": "val_0.JPEG\tn02\t0\t32\t44\t62\n", "wnids.txt": "n02\nn01\n"}
    images = (
        "train/n01/images/n01_0.JPEG train/n02/images/n02_0.JPEG val/images/val_0.JPEG test/images/t.JPEG"
    )
    source = open_source(make(tmp_path, images, files))
    assert column(source, "label", "val") == {"val_0.JPEG": "n02"} and names(source)["test"] == ["t.JPEG"]
    assert list(column(source, "label", "train").values()) == ["n01", "n02"]


def test_line_numbers_are_not_labels(tmp_path):
    make(
        tmp_path, [f"v{n}.jpg" for n in range(30)], {"val.txt": "".join(f"v{n} {n + 1}\n" for n in range(30))}
    )
    with pytest.raises(ShardkitError, match="numbers its lines"):
        open_source(tmp_path, format="list")


def test_numbers_that_count_from_one_are_not_shifted(tmp_path):
    with pytest.raises(ShardkitError, match=r"from 1 to 3.*count from 0"):
        open_source(make(tmp_path, IMAGENET, {"val.txt": "val_1.JPEG 3\nval_2.JPEG 1\n"}), format="list")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "file", ["images/St. Louis.txt", "images/St. Louis.jpg.txt", "captions/St. Louis.txt"]
)
def test_captions(tmp_path, file, encoding):
    make(
        tmp_path,
        ["images/St. Louis.jpg", "images/b.jpg"],
        {file: '"Ein Café",\r\n2 Tische\r\n'.encode(encoding)},
    )
    for options in ({}, {"format": "captions"}, {"annotations": (tmp_path / file).parent}):
        found = column(open_source(tmp_path, **options), "caption")
        assert found == {"St. Louis.jpg": '"Ein Café",\n2 Tische', "b.jpg": None}


def test_captions_keep_class_folders_and_stay_text(tmp_path):
    files = {"train/a/1.txt": "007", "train/b/1.txt": "", "val/a/1.txt": "12"}
    source = open_source(make(tmp_path, "train/a/1.jpg train/b/1.jpg val/a/1.jpg", files), format="captions")
    assert source.classes == ["a", "b"] and names(source)["val"] == ["a/1.jpg"]
    assert (column(source, "caption", "val"), source.fields["caption"]) == ({"a/1.jpg": "12"}, "text")
    assert column(source, "caption", "train")["a/1.jpg"] == "007"
