import random

import pytest
import torch
from torch.nn.functional import avg_pool2d

import shardkit as sk
from tests.device.backends import INTERPRETING, no_waiting, noise


def assert_matches(x, kernel, stride=1, padding=0, include=True, scale=1):
    got = sk.box_mean(x, kernel, stride, padding, count_include_pad=include)
    expected = avg_pool2d(x.cpu().double(), kernel, stride, padding, count_include_pad=include)
    assert got.device == x.device
    torch.testing.assert_close(got.cpu().double(), expected, atol=1e-6 * scale, rtol=0, equal_nan=True)
    return got


def test_random_geometry_matches_avg_pool2d(device):
    rng = random.Random(0)
    for case in range(150 if device.type == "cpu" and not INTERPRETING else 8):
        size = [rng.randint(1, 50) for _ in range(2)]
        kernel = [rng.randint(1, rng.choice([side, 2 * side])) for side in size]
        padding = [rng.randint(max(0, (k - side + 1) // 2), k // 2) for k, side in zip(kernel, size)]
        stride = [rng.choice([1, 1, 2, 7, 60]) for _ in range(2)]
        x = noise(2, rng.choice([1, 3]), *size, dtype=torch.float32, channels_last=case % 2, seed=case)
        assert_matches(x.to(device), kernel, stride, padding, include=rng.random() < 0.5)


def test_a_long_kernel(device):
    assert_matches(
        noise(1, 1, 120, 130, dtype=torch.float32).to(device), (100, 71), 1, (50, 3), include=False
    )


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.uint8, 255), (torch.uint16, 65535), (torch.int16, 32767)]
)
def test_integers_give_float32_on_their_own_scale(device, dtype, scale):
    assert (
        assert_matches(noise(2, 3, 12, 14, dtype=dtype).to(device), 5, 2, 1, scale=scale).dtype
        == torch.float32
    )


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float64, 1e-8), (torch.float16, 1e3), (torch.bfloat16, 1e4)]
)
def test_floats_keep_their_type(device, dtype, scale):
    assert assert_matches(noise(1, 2, 12, 14, dtype=dtype).to(device), 5, scale=scale).dtype == dtype


def test_shapes_and_layouts_are_kept(device):
    x = noise(2, 3, 12, 14, dtype=torch.float32).to(device)
    assert assert_matches(x, 3).is_contiguous(memory_format=torch.channels_last)
    assert assert_matches(x.contiguous(), 3).is_contiguous()
    assert_matches(x[0], 3)
    assert_matches(x[:, 1:, ::2].mT, 3)
    assert sk.box_mean(x[0, 0], 3).shape == (10, 12)
    assert sk.box_mean(x[:0], 3).shape == (0, 3, 10, 12)
    assert [item.shape for item in sk.box_mean([x[0], x[1, :, :5]], 3)] == [(3, 10, 12), (3, 3, 12)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on infinity minus infinity
def test_a_bad_value_spoils_only_the_windows_that_hold_it(device):
    x = noise(1, 1, 40, 40, dtype=torch.float32)
    x[0, 0, 5, 6], x[0, 0, 20, 21], x[0, 0, 22, 22] = torch.nan, torch.inf, -torch.inf
    assert assert_matches(x.to(device), 5, 1, 2).isnan().sum() == 25 + 12
    x[0, 0, 0, 0] = -3e38
    got = sk.box_mean(x.to(device), 5, 1, 2).cpu()
    torch.testing.assert_close(got[..., 3:, :], avg_pool2d(x, 5, 1, 2)[..., 3:, :], equal_nan=True)
    torch.testing.assert_close(got[..., 3:], avg_pool2d(x, 5, 1, 2)[..., 3:], equal_nan=True)


@pytest.mark.skipif(INTERPRETING, reason="too large to interpret")
def test_no_error_builds_up_across_a_large_image(device):
    x = noise(1, 1, 2000, 2000, dtype=torch.float32).to(device)
    assert_matches(x, 3, 1, 1)
    sampled = sk.box_mean(x, 200, 1, 100)[..., ::97, ::97].cpu().double()
    torch.testing.assert_close(sampled, avg_pool2d(x.cpu().double(), 200, 97, 100), atol=1e-6, rtol=0)


@pytest.mark.parametrize("include", [True, False])
def test_gradients_match_avg_pool2d(device, include):
    x = noise(2, 2, 11, 13, dtype=torch.float32, channels_last=False).to(device).requires_grad_()
    outputs = [
        pool(x, (4, 5), (2, 1), (2, 1), count_include_pad=include) for pool in (sk.box_mean, avg_pool2d)
    ]
    weights = torch.rand_like(outputs[0])
    torch.testing.assert_close(*(torch.autograd.grad(out, x, weights)[0] for out in outputs))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((noise(1, 8, 8), 11, 1, 1), "kernel of 11 is larger than the image's side of 8"),
        ((noise(1, 8, 8), 3, 1, 2), "more than half"),
        ((noise(1, 8, 8), 0), "kernel_size must be"),
        ((noise(1, 8, 8), 2.5), "kernel_size must be"),
        ((noise(1, 8, 8), 3, 0), "stride must be"),
        ((noise(1, 8, 8), 3, 1, -1), "padding must be"),
        ((noise(8), 3), r"shape \(8,\)"),
        ((noise(1, 0, 8), 2, 1, 1), r"shape \(1, 0, 8\)"),
        ((noise(8, 8).numpy(), 3), "ndarray"),
    ],
)
def test_bad_input_is_refused(args, message):
    with pytest.raises(sk.ShardkitError, match=message):
        sk.box_mean(*args)


@pytest.mark.gpu
def test_it_waits_for_nothing_on_the_gpu():
    x = noise(2, 3, 300, 300).cuda()
    expected = sk.box_mean(x, 31, 1, 15)
    with no_waiting():
        got = sk.box_mean(x, 31, 1, 15)
    assert torch.equal(got, expected)
