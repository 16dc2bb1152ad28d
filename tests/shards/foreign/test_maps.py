"""What lies on an image in other people's tars moves with it, or is refused."""

import gzip
import io

import numpy as np
import pytest
import webdataset
from PIL import Image
from torchvision.transforms import v2

import shardkit as sk
from tests.shards.foreign.test_foreign import npy
from tests.shards.tars import pack, picture

IDS = np.random.default_rng(0).choice(np.array([0, 7, 200], np.uint8), (12, 16)).repeat(2, 0).repeat(2, 1)
MOVES = v2.Compose([v2.CenterCrop((8, 12)), v2.RandomHorizontalFlip(1)])


def saved(pixels, form="PNG", palette=False):
    image = Image.fromarray(pixels)
    if palette:
        image.putpalette(bytes(reversed(range(256))) * 3)
    image.save(file := io.BytesIO(), form)
    return file.getvalue()


def tar_of(tmp_path, *samples, image="jpg"):
    samples = [{image: picture(n), **members} for n, members in enumerate(samples)]
    return pack(tmp_path / "a.tar", [(f"{n}.{x}", own[x]) for n, own in enumerate(samples) for x in own])


def check_moves(tar, name, *expected):
    """Under a crop and a flip, and repacked at half the size."""
    ((found,),) = sk.WebLoader(tar, 9, transform=MOVES, fields=(name,), num_workers=0)
    assert np.array_equal(found, [values[8:16, 10:22][:, ::-1] for values in expected])
    sk.write(tar, out := tar.with_name(name), resize=12)
    repacked = sorted(sk.Dataset(out), key=lambda sample: sample["filename"])
    assert np.array_equal([sample[name] for sample in repacked], [values[::2, ::2] for values in expected])


@pytest.mark.parametrize(
    ("image", "member", "body", "name"),
    [
        ("jpg", "mask.png", saved(np.dstack([IDS] * 3)), "mask"),
        ("jpg", "mask.png", saved(np.dstack([IDS, IDS, IDS, ~IDS])), "mask"),
        ("jpg", "mask.npy", npy(IDS.astype(np.int64)), "mask"),
        ("jpg", "seg.tif", saved(IDS, "TIFF"), "mask"),
        ("jpg", "png", saved(IDS, palette=True), "mask"),
        ("input.jpg", "target.png", saved(IDS, palette=True), "mask"),
        ("input.jpg", "gt.png", saved(IDS), "gt"),
        ("jpg", "png", saved(IDS), "png"),
        ("jpg", "depth.png", saved(IDS.astype(np.uint16)), "depth.png"),
        ("jpg", "npy", npy(IDS), "npy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_map_moves_with_its_image_and_keeps_its_values(tmp_path, image, member, body, name):
    check_moves(tar_of(tmp_path, {member: body}, {member: body}, image=image), name, IDS, IDS)


def test_every_map_of_ids_moves(tmp_path):
    tar = tar_of(tmp_path, {"instance.png": saved(IDS + 1, palette=True), "mask.png": saved(IDS)})
    check_moves(tar, "mask", IDS)
    check_moves(tar, "instance.png", IDS + 1)


def test_a_repack_gives_a_missing_mask_no_class_unless_255_is_the_object(tmp_path, dest):
    tar = tar_of(tmp_path, {"mask.png": saved(IDS)}, {})
    with pytest.raises(sk.ShardkitError, match=r"no \.mask\.png member.*repack"):
        sk.Dataset(tar)[1]
    sk.write(tar, dest)
    masks = {sample["filename"]: sample["mask"] for sample in sk.Dataset(dest)}
    assert np.array_equal([masks["0.jpg"], masks["1.jpg"]], [IDS, np.full_like(IDS, 255)])
    white = tar_of(tmp_path / "white", {"mask.png": saved(np.uint8(255) * (IDS > 0))}, {})
    with pytest.raises(sk.ShardkitError, match="it has no mask"):
        sk.write(white, tmp_path / "none")


def test_a_repack_numbers_the_colours_of_masks(tmp_path, dest):
    colours = np.array([[0, 0, 0], [0, 0, 128], [128, 0, 0]], np.uint8)
    numbers = [IDS % 3, np.where(IDS, 2, 0)]
    tar = tar_of(tmp_path, *({"mask.png": saved(colours[own])} for own in numbers))
    with pytest.raises(sk.ShardkitError, match=r"holds colours.*shardkit write"):
        sk.Dataset(tar)[0]
    assert "1 is #000080, 2 is #800000" in str(sk.write(tar, dest))
    assert all(np.array_equal(x["mask"], numbers[int(x["filename"][0])]) for x in sk.Dataset(dest))


def test_a_further_picture_is_a_pair_under_its_extension_or_a_given_name(tmp_path, dest):
    tar = tar_of(tmp_path, {"normals.png": picture(5, "PNG"), "thumb.png": picture(0, "PNG", (5, 5))})
    (batch,) = sk.WebLoader(tar, transform=MOVES, num_workers=0)
    assert np.array_equal(
        batch["normals.png"][0].permute(1, 2, 0), MOVES(Image.open(io.BytesIO(picture(5, "PNG"))))
    )
    assert batch["thumb.png"][0].shape == (5, 5, 3)
    assert sk.write(tar, dest, pairs={"normals": "normals.png"}).fields["normals"] == "pair"


@pytest.mark.parametrize(
    "samples",
    [
        [{"depth.npy": npy(IDS / 3)}],
        [{"depth.npy": npy(IDS[::2, ::2] / 3)}],
        [{"depth.npy": npy(IDS[:18, :24] / 3)}],
        [{"depth.npy": npy(IDS[None, None] / 3)}],
        [{"flow.npy.gz": gzip.compress(npy(np.stack([IDS / 3] * 2)))}],
        [{"depth.png": saved(IDS)}, {}],
    ],
    ids=["floats", "half", "three quarters", "batch", "zipped", "gap"],
)
def test_a_map_that_cannot_move_is_refused_only_where_the_image_moves(tmp_path, samples):
    tar, (name,) = tar_of(tmp_path, *samples), samples[0]
    sk.write(tar, once := tmp_path / "once")
    sk.write(sk.Dataset(once), twice := tmp_path / "twice")
    moving = [{"transform": MOVES}, {"transform": v2.RandomRotation(9)}, {"augment": sk.Augment(flip=0.5)}]
    for data in (tar, once, twice):
        for options in moving:
            with pytest.raises(sk.ShardkitError, match=f'"{name}" lies on the image.*fields='):
                sk.WebLoader(data, **options)
        with pytest.raises(sk.ShardkitError, match=f'"{name}" would not follow the resize'):
            sk.write(data, tmp_path / "small", resize=12)
        (batch,) = sk.WebLoader(data, 2, transform=v2.ColorJitter(0.1), num_workers=0)
        assert np.array_equal(batch[name][batch["filename"].index("0.jpg")], sk.Dataset(tar)[0][name])
        assert len(list(sk.WebLoader(data, transform=MOVES, fields=("image",), num_workers=0))) == len(
            samples
        )
    sk.write(once, tmp_path / "small", resize=12, field_types={name: "keep"})
    assert name in next(iter(sk.WebLoader(tmp_path / "small", transform=MOVES, num_workers=0)))


def test_a_map_from_python_is_refused_under_a_crop_and_an_embedding_is_not(dest):
    sk.write([{"image": picture(0), "depth": IDS / 3, "tokens": np.ones((7, 64))}], dest)
    with pytest.raises(sk.ShardkitError, match='"depth" lies on the image'):
        sk.WebLoader(dest, transform=MOVES)
    assert len(list(sk.WebLoader(dest, transform=MOVES, fields=("image", "tokens"), num_workers=0))) == 1


def test_a_vector_beside_images_that_are_arrays_is_no_pair(tmp_path):
    members = {
        "input.npy": npy(IDS),
        "pose.npy": npy(np.ones(6)),
        "code.npy.gz": gzip.compress(npy(np.ones(6))),
    }
    tar = pack(tmp_path / "a.tar", [(f"0.{x}", body) for x, body in members.items()])
    (batch,) = sk.WebLoader(tar, transform=MOVES, num_workers=0)
    assert batch["pose.npy"][0].tolist() == batch["code.npy.gz"][0].tolist() == [1] * 6


def as_webdataset_finds(dest):
    (sample,) = webdataset.WebDataset(str(dest / "shard-000000.tar"), shardshuffle=False)
    return sample


@pytest.mark.parametrize("image", ["jpg", "rgb.jpg"])
@pytest.mark.parametrize("mask", ["mask.png", "seg.png"])
def test_other_readers_find_the_mask_and_the_pairs_under_their_old_names(tmp_path, image, mask):
    maps = {mask: IDS, "depth.png": IDS.astype(np.uint16) * 300, "large.png": IDS.repeat(2, 0).repeat(2, 1)}
    members = {extension: saved(values) for extension, values in maps.items()} | {"json": b"[]"}
    tar = tar_of(tmp_path, members, image=image)
    sk.write(tar, once := tmp_path / "once", pairs={"sharp": "large"})
    sk.write(once, twice := tmp_path / "twice")
    for n, source in enumerate((tar, twice)):
        found = as_webdataset_finds((once, twice)[n])
        assert found[image] == picture(0)
        assert all(found[x] == members[x] for x in members.keys() - {"mask.png"})
        sk.write(source, small := tmp_path / f"small{n}", resize=12, pairs={"sharp": "large"})
        found = as_webdataset_finds(small)
        assert Image.open(io.BytesIO(found[image])).size == (16, 12)
        halved = {x: values[::2, ::2] for x, values in maps.items()}
        for extension, values in (halved | {"large.png": sk.Dataset(small)[0]["sharp"][0]}).items():
            assert np.array_equal(Image.open(io.BytesIO(found[extension])), values)


def test_a_mask_that_is_replaced_is_replaced_for_other_readers_too(tmp_path, dest):
    sk.write(tar_of(tmp_path, {"seg.png": saved(IDS), "depth.png": saved(IDS)}), once := tmp_path / "once")
    (tmp_path / "masks").mkdir()
    (tmp_path / "masks/0.png").write_bytes(saved(IDS % 3))
    sk.write(once, dest, masks=tmp_path / "masks")
    found = as_webdataset_finds(dest)
    assert np.array_equal(Image.open(io.BytesIO(found["seg.png"])), IDS % 3)
    assert found["depth.png"] == saved(IDS)
