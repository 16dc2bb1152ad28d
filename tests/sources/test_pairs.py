"""Pairs are found in folders, columns and Python rows, and stored on their images."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import shardkit as sk
from shardkit.cli import main


def picture(number, times=1, size=(12, 20)):
    pixels = np.random.default_rng(number).integers(0, 256, (*size, 3), np.uint8)
    return pixels.repeat(times, 0).repeat(times, 1)


def depth(number):
    return np.random.default_rng(number).integers(0, 65536, (12, 20), np.uint16)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def by_name(dest):
    return {sample["filename"]: sample for sample in sk.Dataset(dest)}


def pixels_of(tensor):
    return tensor.permute(1, 2, 0).numpy()


def test_python_rows_keep_their_pairs_through_a_repack(tmp_path):
    rows = [{"image": picture(n), "big": picture(n, 3), "z": depth(n)} for n in range(3)]
    summary = sk.write(rows, tmp_path / "a", pairs={"x3": "big", "depth": "z"})
    assert summary.fields == {"image": "image", "filename": "text", "x3": "pair", "depth": "pair"}
    sk.write(tmp_path / "a", tmp_path / "b", pairs={"x3": "big"}, encoding="raw")
    with pytest.raises(sk.ShardkitError, match="keeps the pairs that it has"):
        sk.write(tmp_path / "a", tmp_path / "c", pairs={"large": "x3"})
    for folder in "ab":
        assert main(["verify", str(tmp_path / folder)]) == 0
        for name, sample in by_name(tmp_path / folder).items():
            assert np.array_equal(pixels_of(sample["x3"]), picture(int(name), 3))
            assert sample["depth"].dtype == torch.int32
            assert np.array_equal(sample["depth"], depth(int(name)))


def test_the_target_of_a_torch_dataset_can_be_the_pair(dest):
    sk.write([(picture(0), picture(1))], dest, pairs={"clean": "target"})
    assert np.array_equal(pixels_of(sk.Dataset(dest)[0]["clean"]), picture(1))


def test_a_folder_name_is_found_under_each_split(tmp_path, dest):
    for at, split in enumerate(("train", "val")):
        for n in range(2):
            save(tmp_path / f"in/{split}/lr/{n:04}x2.png", picture(2 * at + n))
            save(tmp_path / f"in/{split}/hr/{n:04}.png", picture(2 * at + n, 2))
    assert main(["write", str(tmp_path / "in"), str(dest), "--pair", "hr=hr"]) == 0
    for split in "train", "val":
        assert len(data := sk.Dataset(dest / split)) == 2
        assert all(torch.equal(sample["hr"][:, ::2, ::2], sample["image"]) for sample in data)


@pytest.mark.parametrize(
    ("small", "large"),
    [("{}x4", "{}"), ("{}_LRBI_x4", "{}_HR_x4"), ("{}", "{}_x4"), ("rgb_{}_a", "sync_depth_{}_a")],
)
def test_usual_names_pair_up(tmp_path, dest, small, large):
    for n, name in enumerate(("baby", "box2", "box3")):
        save(tmp_path / f"lr/{small.format(name)}.png", picture(n))
        save(tmp_path / f"hr/{large.format(name)}.png", picture(n, 4))
    assert sk.write(tmp_path / "lr", dest, pairs={"hr": tmp_path / "hr"}).samples == 3
    assert all(torch.equal(sample["hr"][:, ::4, ::4], sample["image"]) for sample in sk.Dataset(dest))


@pytest.mark.parametrize("size", [(48, 80), (90, 150), (50, 83)])
def test_depth_at_a_fraction_of_the_size_is_enlarged_with_its_values_kept(dest, size):
    sk.write([{"image": picture(0, size=size), "z": depth(0)}], dest, pairs={"z": "z"})
    expected = torch.nn.functional.interpolate(
        torch.tensor(depth(0) * 1.0)[None, None], size, mode="nearest-exact"
    )
    found = sk.Dataset(dest)[0]["z"]
    # A pixel whose centre lies exactly between two of the map's may take either.
    assert (found == expected[0, 0]).float().mean() > 0.85 and np.isin(found, depth(0)).all()


@pytest.mark.parametrize(("pair", "fix"), [(depth(0)[:, :15], "Crop or resize"), (picture(0), "smaller one")])
def test_other_small_pairs_are_refused(dest, pair, fix):
    with pytest.raises(sk.ShardkitError, match=fix):
        sk.write([{"image": picture(0, 4), "z": pair}], dest, pairs={"z": "z"})


def test_a_folder_outside_the_source_and_its_faults(tmp_path, dest):
    for n in range(3):
        save(tmp_path / f"left/{n}.png", picture(n))
    save(tmp_path / "right/0.png", picture(10))
    save(tmp_path / "right/1.png", picture(11, size=(12, 21)))
    save(tmp_path / "right/7.png", picture(17))
    pairs = {"right": tmp_path / "right"}
    with pytest.raises(sk.ShardkitError, match=r'(?s)2.png has no pair "right".*12x21, which is no whole'):
        sk.write(tmp_path / "left", dest, pairs=pairs)
    with pytest.warns(UserWarning, match="Skipped 2"):
        summary = sk.write(tmp_path / "left", dest, pairs=pairs, on_error="skip")
    assert "7.png" in str(summary)
    assert np.array_equal(pixels_of(by_name(dest)["0.png"]["right"]), picture(10))
    for wrong, message in ({"mask": "right"}, "cannot be called"), ({"x": "nowhere"}, "no folder of images"):
        with pytest.raises(sk.ShardkitError, match=message):
            sk.write(tmp_path / "left", tmp_path / "other", pairs=wrong)


def test_a_column_names_the_pair(tmp_path, dest):
    for n in range(4):
        save(tmp_path / f"in/{n}.png", picture(n))
    (tmp_path / "in/list.csv").write_text("image,later,changed\n0.png,3.png,1\n1.png,2.png,0\n")
    summary = sk.write(tmp_path / "in", dest, pairs={"after": "later"})
    assert summary.samples == 2
    assert "Left out" not in str(summary)
    assert np.array_equal(pixels_of(by_name(dest)["1.png"]["after"]), picture(2))


def test_a_resize_keeps_the_multiple_and_never_blends_depth(dest):
    rows = [{"image": picture(0), "big": picture(0, 4), "z": depth(0)}]
    sk.write(rows, dest, pairs={"big": "big", "z": "z"}, resize=(6, 10), encoding="jpeg")
    sample = sk.Dataset(dest)[0]
    assert sample["big"].shape == (3, 24, 40)
    assert np.array_equal(sample["z"], depth(0)[1::2, 1::2])


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_pair_with_no_exif_turns_with_its_image(tmp_path, dest, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    save(path := tmp_path / "0.png", picture(0), exif=exif)
    rows = [
        {"image": path, "own": path, "bare": picture(0, 2), "z": picture(0)[:, :, 0].astype(np.uint16) * 3}
    ]
    options = {"pairs": {name: name for name in ("own", "bare", "z")}}
    if orientation < 5:  # The sides stay as they are, so the sizes cannot tell.
        with pytest.raises(sk.ShardkitError, match="--annotated-on stored"):
            sk.write(rows, dest, **options)
        options["annotated_on"] = "stored"
    sk.write(rows, dest, **options)
    sample, upright = sk.Dataset(dest)[0], np.array(ImageOps.exif_transpose(Image.open(path)))
    for found in sample["image"], sample["own"], sample["bare"][:, ::2, ::2]:
        assert np.array_equal(pixels_of(found), upright)
    assert np.array_equal(sample["z"], upright[:, :, 0].astype(np.uint16) * 3)
