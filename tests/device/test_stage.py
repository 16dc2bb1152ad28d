import random
import threading
import weakref

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map
from torchvision.transforms import v2

import shardkit as sk
from shardkit.device.stage import DeviceStage
from shardkit.draws import hashes
from shardkit.fields.kinds import RESERVED, Kind
from tests.device.backends import no_waiting, noise

FLOAT = v2.ToDtype(torch.float32, scale=True)
NORMALIZE = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
FIELDS = {**RESERVED, "names": Kind.OBJECT_VALUE}


def stage(device=None, tail=(), augment=None, **options):
    return DeviceStage(device=device, tail=tail, augment=augment, fields=FIELDS, **options)


def seeds(batch, first=0):
    return hashes(0, 0, "test", first + np.arange(len(batch["image"])))


def through(stage, batch, first=0):
    return stage.receive(stage.send(batch, seeds(batch, first)))


def scene(size, rng):
    """An image whose red channel paints each object's number, with the annotations that say the same."""
    mask, boxes = torch.zeros(size, dtype=torch.uint8), []
    for k in range(3):
        x, y = 10 * k + rng.randrange(4), rng.randrange(size[0] - 5)
        mask[y : y + 5, x : x + 6] = k + 1
        boxes.append([x, y, x + 6, y + 5])
    labels = torch.tensor([1, 2, 3])
    masks = (mask == labels[:, None, None]).byte()
    image = torch.stack([mask, *noise(2, *size)])
    boxes = torch.tensor(boxes, dtype=torch.float32)
    return {
        "image": image,
        "mask": mask,
        "masks": masks,
        "boxes": boxes,
        "labels": labels,
        "names": list("123"),
    }


def scenes(stacked, count=12):
    rng = random.Random(0)
    samples = [scene((24, 32) if stacked else (24 + i, 32 + i), rng) for i in range(count)]
    batch = {name: [sample[name] for sample in samples] for name in samples[0]}
    if stacked:
        batch["image"] = torch.stack(batch["image"]).contiguous(memory_format=torch.channels_last)
        batch["mask"] = torch.stack(batch["mask"])
    return batch


@pytest.mark.parametrize(
    ("dtype", "tail"),
    [
        (torch.uint8, []),
        (torch.uint8, [FLOAT]),
        (torch.uint8, [v2.ToDtype(torch.uint8, scale=True), FLOAT, NORMALIZE]),
        (torch.uint8, [v2.ToDtype(torch.float32), v2.Normalize([127.5], [64])]),
        (torch.uint8, [FLOAT, NORMALIZE, v2.ToDtype(torch.float16)]),
        (torch.uint8, [FLOAT, NORMALIZE, NORMALIZE]),
        (torch.uint8, [v2.ToDtype(torch.float16), FLOAT, NORMALIZE]),
        (torch.uint8, [v2.ToDtype(torch.float64, scale=True), NORMALIZE]),
        (torch.uint8, [FLOAT, v2.ToDtype(torch.uint8, scale=True)]),
        (torch.uint16, [FLOAT, NORMALIZE]),
        (torch.float32, [FLOAT, NORMALIZE]),
    ],
)
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format])
def test_the_tail_gives_torchvisions_result(device, dtype, tail, memory_format):
    images = expected = noise(2, 3, 9, 11, dtype=dtype)
    for step in tail:
        expected = step(expected)
    got = through(stage(device, tail, memory_format=memory_format), {"image": images})["image"]
    assert got.device.type == device.type
    assert got.is_contiguous(memory_format=memory_format)
    torch.testing.assert_close(got.cpu(), expected)


def test_the_tail_comes_before_augment(device):
    batch = {"image": noise(4, 3, 9, 11)}
    moved = through(stage(device, augment=sk.Augment(crop=5, flip=0.5)), batch)["image"]
    got = through(stage(device, [FLOAT, NORMALIZE], sk.Augment(crop=5, flip=0.5)), batch)["image"]
    torch.testing.assert_close(got, NORMALIZE(moved))
    got = through(stage(device, [FLOAT, NORMALIZE], lambda x: x.relu()), batch)["image"]
    torch.testing.assert_close(got.cpu(), NORMALIZE(FLOAT(batch["image"])).relu())


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize("crop", [None, (14, 15)])
def test_boxes_and_masks_stay_on_their_objects(device, stacked, crop):
    got = through(stage(device, augment=sk.Augment(crop=crop, flip=0.5)), scenes(stacked))
    assert (
        isinstance(got["image"], torch.Tensor)
        == isinstance(got["mask"], torch.Tensor)
        == bool(stacked or crop)
    )
    for i, image in enumerate(got["image"]):
        painted = (image[0] * 255).round().long()
        present = [k for k in (1, 2, 3) if (painted == k).any()]
        assert got["labels"][i].tolist() == present
        assert got["names"][i] == [str(k) for k in present]
        torch.testing.assert_close(got["mask"][i], painted)
        assert torch.equal(got["masks"][i], (painted == got["labels"][i][:, None, None]).byte())
        for k, box in zip(present, got["boxes"][i].tolist(), strict=True):
            ys, xs = torch.where(painted == k)
            assert box == [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
    assert any(len(labels) < 3 for labels in got["labels"]) == bool(crop)


def test_several_views_of_each_sample(device):
    images = noise(6, 3, 9, 11)
    views = {
        "pair": [images, images],
        "five": images.view(2, 3, 3, 9, 11),
        "mixed": [(images[0], images[1, :, :7])],
    }
    expected = {name: tree_map(lambda x: NORMALIZE(FLOAT(x)), value) for name, value in views.items()}
    converting, augmenting = stage(device, [FLOAT, NORMALIZE]), stage(device, augment=sk.Augment(crop=4))
    for name, value in views.items():
        torch.testing.assert_close(
            through(converting, {"image": value})["image"], expected[name], check_device=False
        )
    assert through(augmenting, {"image": views["five"]})["image"].shape == (2, 3, 3, 4, 4)
    assert not torch.equal(*through(augmenting, {"image": views["pair"]})["image"])
    with pytest.raises(sk.ShardkitError, match="several views"):
        through(augmenting, {"image": views["five"], "boxes": [torch.zeros(0, 4)] * 2})


def test_empty_batches(device):
    augmenting = stage(device, [FLOAT], sk.Augment(crop=4, flip=0.5, contrast=0.5))
    got = through(augmenting, {"image": noise(0, 3, 1, 1), "mask": noise(0, 1, 1), "boxes": []})
    assert (got["image"].shape, got["mask"].shape, got["boxes"]) == ((0, 3, 4, 4), (0, 4, 4), [])
    assert (got["image"].dtype, got["mask"].dtype) == (torch.float32, torch.int64)
    assert through(augmenting, {"image": [], "mask": []}) == {"image": [], "mask": []}


def test_a_samples_draws_depend_on_its_seed_alone(device):
    images, augmenting = (
        noise(6, 3, 20, 20),
        stage(device, augment=sk.Augment(crop=9, flip=0.5, contrast=0.5)),
    )
    whole = through(augmenting, {"image": images})["image"]
    assert torch.equal(through(augmenting, {"image": images[2:5]}, first=2)["image"], whole[2:5])
    assert not torch.equal(through(augmenting, {"image": images}, first=6)["image"], whole)


def test_a_users_augment_is_seeded_and_leaves_the_generators_alone(device):
    def draw(images=None):
        return [torch.rand(1).item(), torch.rand(1, device=device).item(), random.random(), np.random.rand()]

    def after(work):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return work(), draw()

    batch, drawing = {"image": noise(2, 3, 4, 4)}, stage(device, augment=draw)
    first, following = after(lambda: through(drawing, batch)["image"])
    assert following == after(list)[1]
    assert through(drawing, batch)["image"] == first
    assert not set(through(drawing, batch, first=2)["image"]) & set(first)


def test_every_tensor_arrives(device):
    arrays = [torch.ones(2, 3), torch.zeros(0), torch.tensor(4.0), torch.ones(300, 300), None]
    nested = [{"flags": (torch.tensor([True]), "text")}, {"half": torch.ones(3, dtype=torch.bfloat16)}]
    batch = {**scenes(False, 2), "label": torch.tensor([3, 4]), "arrays": arrays, "small": arrays[:3]}
    got = through(stage(device), {**batch, "nested": nested})
    assert got.pop("names") == batch.pop("names")
    assert got["nested"][0]["flags"][1] == "text"
    assert got["nested"][0]["flags"][0].device.type == got["nested"][1]["half"].device.type == device.type
    batch["mask"] = [mask.long() for mask in batch["mask"]]
    for name, values in batch.items():
        for ours, theirs in zip(got[name], values, strict=True):
            torch.testing.assert_close(ours, None if theirs is None else theirs.to(device))


def test_a_converted_batch_lets_go_of_its_buffer(device):
    batch = {"image": noise(2, 3, 4, 4)}
    buffer = weakref.ref(batch["image"])
    pending = stage(device, [FLOAT]).send(batch, seeds(batch))
    del batch
    assert buffer() is None
    assert pending.batch["image"].shape == (2, 3, 4, 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: stage("gpu"), "not a device"),
        (lambda: stage("cuda:99"), 'device="cuda:99" was asked for'),
        (lambda: stage(memory_format="channels_last"), "memory_format must be"),
        (lambda: stage(augment=sk.Augment), "augment must be"),
        (lambda: stage(tail=[FLOAT, v2.Normalize([0], [0])]), "divides by"),
        (lambda: stage(tail=[FLOAT, NORMALIZE]).check(1, None), "3 values, and the images have 1"),
        (lambda: stage(augment=sk.Augment(crop=225)).check(3, (224, 224)), "does not fit"),
        (lambda: through(stage(tail=[NORMALIZE]), scenes(True)), "needs float images"),
        (lambda: through(stage(augment=lambda x: None), scenes(True)), "returned None"),
        (
            lambda: through(stage(None, [v2.ToDtype(torch.half)], sk.Augment(contrast=1)), scenes(True)),
            "scale=True",
        ),
        (
            lambda: through(stage(augment=sk.Augment(flip=1)), scenes(True) | {"mask": noise(12, 5, 5)}),
            "together",
        ),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(sk.ShardkitError, match=message):
        make()


def hold_up(stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(400_000_000)


def warmed(*batches, **options):
    """A stage that has compiled and allocated what it needs, both of which would wait for the GPU."""
    cuda = stage("cuda", **options)
    for pending in [cuda.send(batch, seeds(batch)) for batch in batches]:
        cuda.receive(pending)["image"].clone()
    torch.cuda.synchronize()
    return cuda


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [True, False])
def test_the_model_waits_for_a_slow_copy(waits, monkeypatch):
    """Run with the wait taken out too, to prove that this test would notice."""
    old, new = ({"image": noise(8, 3, 64, 64, seed=seed)} for seed in (1, 2))
    cuda = warmed(old, old)
    if not waits:
        monkeypatch.setattr(torch.cuda.Stream, "wait_event", lambda stream, event: None)
    hold_up(cuda._stream)
    seen = through(cuda, new)["image"].clone()
    assert torch.equal(seen.cpu(), new["image"]) == waits
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("protects", [True, False])
def test_later_copies_spare_a_batch_that_a_slow_model_has_yet_to_read(protects, monkeypatch):
    first, later = ({"image": noise(8, 3, 64, 64, seed=seed)} for seed in (3, 4))
    cuda = warmed(later, later, later, later, later, later)
    if not protects:
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    images = through(cuda, first)["image"]
    hold_up(torch.cuda.current_stream())
    seen = images.clone()
    del images
    ahead = [cuda.send(later, seeds(later)) for _ in range(4)]
    assert torch.equal(seen.cpu(), first["image"]) == protects
    assert all(torch.equal(cuda.receive(pending)["image"].cpu(), later["image"]) for pending in ahead)


@pytest.mark.gpu
def test_the_host_buffer_can_be_reused_as_soon_as_send_returns():
    batch = {"image": noise(8, 3, 64, 64)}
    cuda, expected = warmed(batch), batch["image"].clone()
    hold_up(cuda._stream)
    pending = cuda.send(batch, seeds(batch))
    batch["image"].zero_()
    sender = threading.Thread(target=cuda.send, args=(batch, seeds(batch)))
    sender.start()
    sender.join()
    assert torch.equal(cuda.receive(pending)["image"].cpu(), expected)


@pytest.mark.gpu
def test_nothing_waits_for_the_gpu():
    batch = scenes(True)
    cuda = warmed(batch, batch, batch, augment=sk.Augment(crop=12, flip=0.5, contrast=0.4, mean=0.5, std=0.2))
    with no_waiting():
        got = [through(cuda, batch) for _ in range(3)]
    assert torch.equal(got[0]["image"], got[2]["image"])
