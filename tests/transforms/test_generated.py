"""Generated pipelines give what ImageFolder and DataLoader give, bit for bit.

SHARDKIT_TEST_PIPELINES is the number of seeds. To run seed 1234 alone, set it above that, and name the case:
`test_generated.py::test_a_generated_pipeline_gives_imagefolders_bits[1234]`.
"""

import os

import pytest
import torch
from torchvision import transforms as T
from torchvision.transforms import v2

from tests.transforms.generated import pipeline
from tests.transforms.oracle import Seed, assert_as_imagefolder, expected, loaded, write_mixed

COUNT = int(os.environ.get("SHARDKIT_TEST_PIPELINES") or 400)
BILINEAR = T.InterpolationMode.BILINEAR


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_mixed(tmp_path_factory.mktemp("generated"))


def check(files, seed, **options):
    made = pipeline(seed)
    try:
        assert_as_imagefolder(files, made.build(), made.mode, **options)
    except Exception as error:
        error.add_note(f"Seed {seed}, in mode {made.mode}:\n{made.source}")
        raise


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_generated_pipeline_gives_imagefolders_bits(files, seed):
    check(files, seed)


def test_generated_pipelines_give_the_same_bits_in_a_worker(files):
    """Several are views of one transform, since a worker takes seconds to start."""
    made = [each.build() for each in map(pipeline, range(40)) if each.mode == "RGB"]
    assert_as_imagefolder(files, lambda image: [each(image.copy()) for each in made], num_workers=1)


def share_and_levels(files, steps):
    """The share of values that differ from ImageFolder's, and the largest difference."""
    transform = v2.Compose([Seed(0), *steps])
    pairs = list(zip(loaded(files, transform), expected(files, transform), strict=True))
    assert all(got.dtype == want.dtype == torch.uint8 and got.shape == want.shape for got, want in pairs)
    off = torch.cat([(got.int() - want.int()).abs().ravel() for got, want in pairs])
    return (off > 0).double().mean().item(), off.max().item()


SUMS = {
    "v2 blur of Pillow": [v2.GaussianBlur(23)],
    "classic blur of Pillow": [T.GaussianBlur(5)],
    "v2 blur": [v2.ToImage(), v2.GaussianBlur((9, 5))],
    "classic blur": [T.PILToTensor(), T.GaussianBlur(7)],
    "v2 sharpness": [v2.ToImage(), v2.RandomAdjustSharpness(1.7, 1)],
    "classic sharpness": [T.PILToTensor(), T.RandomAdjustSharpness(0.3, 1)],
}
WARPS = {
    "nearest rotation": v2.RandomRotation(40, expand=True),
    "bilinear rotation": v2.RandomRotation(40, BILINEAR, fill=90),
    "classic rotation": T.RandomRotation(40, BILINEAR),
    "affine": v2.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 10, BILINEAR),
    "perspective": v2.RandomPerspective(0.3, 1),
    "elastic": v2.ElasticTransform(20.0, 2.0),
    "RandAugment": v2.RandAugment(1, interpolation=BILINEAR),
    "TrivialAugmentWide": v2.TrivialAugmentWide(),
}


@pytest.mark.parametrize("name", SUMS)
def test_torchs_blur_and_sharpness_differ_by_a_level_in_ties_alone(files, name):
    share, levels = share_and_levels(files, SUMS[name])
    assert share <= 1e-3 and levels <= 1


@pytest.mark.parametrize("name", WARPS)
def test_torchs_warps_differ_in_ties_alone(files, name):
    share, _ = share_and_levels(files, [v2.ToImage(), WARPS[name]])
    assert share <= 1e-3


@pytest.mark.parametrize("library", [T, v2])
def test_augmix_differs_in_the_ties_of_its_nine_warps_at_most(files, library):
    """It makes a tensor of a Pillow image, and so its warps are torch's."""
    share, _ = share_and_levels(files, [library.AugMix()])
    assert share <= 9e-3
