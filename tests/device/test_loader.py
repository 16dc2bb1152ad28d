"""The device side as a user meets it: through WebLoader."""

import functools
import json
import time

import pytest
import torch
from PIL import Image, ImageDraw, ImageFilter
from torchvision.transforms import v2

import shardkit as sk
from shardkit.nested import leaves
from tests.device.backends import no_waiting, noise
from tests.extension import needs_uint8_resize

CROP = [v2.RandomResizedCrop(48), v2.RandomHorizontalFlip()]
TAIL = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.25])]
AUGMENT = sk.Augment(crop=40, flip=0.5, brightness=0.4, contrast=0.4, saturation=0.4, mean=0.5, std=0.25)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    return request.param


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Dark pictures, each with a white box that its JSON file names. A few are not baseline JPEGs."""
    root = tmp_path_factory.mktemp("device")
    (root / "images").mkdir()
    for i in range(40):
        image = Image.fromarray(noise(150 + i, 200, 3, seed=i).numpy() // 3).filter(
            ImageFilter.GaussianBlur(2)
        )
        left, top = 40 + i, 70 - i
        ImageDraw.Draw(image).rectangle([left, top, left + 69, top + 59], "white")
        suffix = "png" if i == 7 else "jpg"
        image.convert("L" if i == 8 else "RGB").save(
            root / f"images/{i}.{suffix}", quality=95, progressive=i == 9
        )
        (root / f"images/{i}.json").write_text(json.dumps({"bboxes": [[left, top, left + 70, top + 60]]}))
    sk.write(root / "images", root / "shards", box_format="xyxy", workers=1)
    return root / "shards"


def loader(shards, steps=CROP, **options):
    options = {"shuffle": True, "num_workers": 0, "fields": ("image", "boxes"), **options}
    return sk.WebLoader(shards, 8, transform=v2.Compose(steps), **{"seed": 0} | options)


def epoch(loader):
    try:
        return list(loader)
    finally:
        loader.close()


def test_the_tail_gives_torchvisions_pixels(shards, target):
    expected = [(v2.Compose(TAIL)(images), boxes) for images, boxes in epoch(loader(shards))]
    got = epoch(loader(shards, CROP + TAIL, device=target))
    torch.testing.assert_close(got, expected, check_device=False)
    assert all(images.is_contiguous(memory_format=torch.channels_last) for images, _ in got)
    assert {tensor.device.type for images, boxes in got for tensor in (images, *boxes)} == {target}


def test_resuming_with_augment_is_exact_with_any_workers(shards, target):
    unbroken = epoch(loader(shards, augment=AUGMENT, device=target))
    torch.testing.assert_close(
        unbroken, epoch(loader(shards, augment=AUGMENT)), check_device=False, atol=1e-4, rtol=0
    )
    first, second = (loader(shards, augment=AUGMENT, device=target, num_workers=n) for n in (0, 2))
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    first.close()
    torch.testing.assert_close(epoch(second), unbroken[2:], atol=0, rtol=0)


@pytest.mark.parametrize("decode", ["cpu", "device"])
def test_boxes_follow_augments_crop_and_flip(shards, target, decode):
    augment, seen = sk.Augment(crop=100, flip=0.5), 0
    for images, boxes in epoch(
        loader(shards, [v2.CenterCrop(140)], augment=augment, device=target, decode=decode)
    ):
        for image, (box,) in zip(images, boxes, strict=True):
            ys, xs = torch.where(image.mean(0) > 0.7)
            assert box.tolist() == [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
            seen += 1
    assert seen == 40


@pytest.mark.parametrize("steps", [CROP, [v2.Resize(64), v2.CenterCrop(56)]], ids=["train", "eval"])
@needs_uint8_resize
def test_decoding_on_the_device_gives_the_same_crops(shards, target, steps):
    expected = epoch(loader(shards, steps))
    got = epoch(loader(shards, steps, device=target, decode="device", num_workers=2 * (target == "cuda")))
    torch.testing.assert_close(got, expected, check_device=False, atol=0, rtol=0)


def test_box_mean_as_augment_and_in_a_worker(shards, target):
    blur = functools.partial(sk.box_mean, kernel_size=5, padding=2)
    plain = epoch(loader(shards, fields=("image",)))
    expected = [(torch.nn.functional.avg_pool2d(images.float(), 5, 1, 2),) for (images,) in plain]
    for options in {"augment": blur}, {"steps": [*CROP, blur]}, {"steps": [*CROP, v2.ToImage(), blur]}:
        got = epoch(loader(shards, fields=("image",), device=target, **options))
        torch.testing.assert_close(got, expected, check_device=False, atol=1e-3, rtol=0)


def test_boxes_stay_where_they_are_through_box_mean_as_a_step(shards):
    blurred = epoch(loader(shards, [*CROP, functools.partial(sk.box_mean, kernel_size=5, padding=2)]))
    torch.testing.assert_close([boxes for _, boxes in blurred], [boxes for _, boxes in epoch(loader(shards))])


def test_mistakes_are_found_when_the_loader_is_made(shards):
    for options, message in [
        ({"augment": sk.Augment(crop=49)}, "does not fit"),
        ({"augment": sk.Augment(mean=[0, 0, 0]), "mode": "L"}, "3 values"),
        ({"steps": [*CROP, *TAIL], "augment": sk.Augment(contrast=0.1)}, "jitter colours after Normalize"),
        ({"steps": [*CROP, v2.RandomInvert(), *TAIL], "augment": sk.Augment(mean=0.5)}, "normalise again"),
        ({"device": "cuda:99"}, "was asked for"),
    ]:
        with pytest.raises(sk.ShardkitError, match=message):
            loader(shards, **options)


@pytest.mark.gpu
def test_an_epoch_never_waits_for_the_gpu(shards):
    cuda = loader(shards, augment=AUGMENT, device="cuda", num_workers=2)
    expected = [list(cuda) for _ in range(3)][-1]
    cuda.set_epoch(2)
    list(cuda)
    cuda.set_epoch(2)
    with no_waiting():
        got = list(cuda)
    cuda.close()
    torch.testing.assert_close(got, expected, atol=0, rtol=0)


@pytest.mark.gpu
def test_compute_stats_gives_the_cpus_bits(shards):
    cpu, cuda = (sk.compute_stats(shards, transform=v2.Resize((64, 64)), device=d) for d in ("cpu", "cuda"))
    assert (cuda.count, cuda.mean, cuda.std) == (40, cpu.mean, cpu.std)


class TwoViews:
    def __init__(self):
        self.view = v2.Compose([*CROP, *TAIL, v2.RandomErasing(0.7, value="random")])

    def __call__(self, image):
        return {"weak": self.view(image), "strong": self.view(image)}


@pytest.mark.parametrize("steps", [[*CROP, *TAIL, v2.RandomErasing(0.7, value=(1, 2, 3))], [TwoViews()]])
def test_what_workers_leave_to_the_device_gives_their_own_result(shards, target, steps):
    expected = epoch(loader(shards, steps, fields=("image",), augment=sk.Augment()))  # It needs floats.
    got = epoch(loader(shards, steps, fields=("image",), device=target, num_workers=1))
    torch.testing.assert_close(got, expected, check_device=False)
    assert {view.device.type for view in leaves(got)} == {target}


@pytest.mark.gpu
def test_a_graph_is_captured_beside_a_running_loader(shards):
    with loader(shards, CROP + TAIL, device="cuda", num_workers=2) as running:
        batches = iter(running)
        static = next(batches)[0].clone()
        static.sum()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            total = static.sum()
            time.sleep(0.5)  # The loader's thread allocates and copies meanwhile.
        for images, _ in batches:
            static.copy_(images)
            graph.replay()
            torch.testing.assert_close(total, images.sum())
