"""A transform gives what ImageFolder and DataLoader would give it: the named cases."""

import contextlib
import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageDraw, ImageOps
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import functional as TF
from torchvision.transforms import v2

import shardkit as sk
from tests.transforms.oracle import (
    Files,
    Seed,
    Seeded,
    assert_as_imagefolder,
    assert_identical,
    expected,
    loaded,
    picture,
    write_files,
    write_mixed,
)
from tools.bench.transforms import TRANSFORMS

MEAN, STD = [0.49, 0.46, 0.41], [0.27, 0.26, 0.28]
Mode = T.InterpolationMode


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_mixed(tmp_path_factory.mktemp("mixed"))


@pytest.fixture(scope="module")
def real(tmp_path_factory, shared):
    root = tmp_path_factory.mktemp("real")
    (root / "folder" / "a").mkdir(parents=True)
    paths = sorted((shared / "photos").rglob("*.jpg"))
    for number, path in enumerate(paths[:: len(paths) // 6][:6]):
        shutil.copyfile(path, root / "folder" / "a" / f"{number}.jpg")
    sk.write(root / "folder", root / "shards", workers=0)
    return Files(root / "folder", root / "shards")


def to_floats():
    return [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


def censor(image):
    if not isinstance(image, Image.Image):
        return image
    ImageDraw.Draw(image).ellipse((10, 10, 60, 40), fill="white")
    return image


def equalize_if_possible(image):
    with contextlib.suppress(Exception):
        image = ImageOps.equalize(image)
    return image


def lay_down(image):
    rows, columns = np.shape(image)[:2]
    return image.transpose(Image.Transpose.ROTATE_270) if rows > columns else image


def write_through_access(image):
    pixels = image.load()
    pixels[3, 4] = pixels[40, 50]
    return image


def normalize_for_effect(image):
    tensor = TF.to_tensor(image)
    T.Normalize(MEAN, STD, inplace=True)(tensor)
    return tensor


class NotInstalled:
    def __getattr__(self, name):
        raise ImportError(f"{name} needs a package that is not installed")


accelerator, ACCELERATED = NotInstalled(), False


def flip_somehow(image):
    return accelerator.flip(image) if ACCELERATED else ImageOps.flip(image)


HABITS = {
    "a step guarded by isinstance": [censor, T.ToTensor()],
    "a step guarded by its exact type": [lambda x: ImageOps.flip(x) if type(x) is Image.Image else x],
    "a step that swallows errors": [equalize_if_possible, T.ToTensor()],
    "a branch for upright images": [lay_down, T.Resize((30, 40)), T.ToTensor()],
    "a write through pixel access": [write_through_access, T.ToTensor()],
    "a Normalize called for its effect": [normalize_for_effect],
    "the placeholder of a missing package": [flip_somehow, T.ToTensor()],
    "an array of floats": [lambda x: np.array(x, np.float32) / 127.5 - 1],
    "an array of bytes": [T.CenterCrop(40), np.array],
    "an array of one plane": [lambda x: np.array(x)[..., 1]],
    "a channels-last tensor": [lambda x: torch.tensor(np.fliplr(x).copy())],
    "ToTensor of int32": [lambda x: np.array(x, np.int32) * 3, T.ToTensor()],
    "ToTensor of float64": [lambda x: np.array(x) / 255, T.ToTensor()],
    "a fill keyed by Pillow's class": [
        v2.RandomRotation((30, 30), fill={Image.Image: (250, 200, 10), "others": 0}),
        v2.ToImage(),
    ],
    "a fill keyed by the tensor's class": [
        v2.Pad(5, fill={tv_tensors.Image: 200, "others": 30}),
        v2.ToImage(),
    ],
    "a ToDtype that passes Pillow by": [v2.ToDtype(torch.float32, scale=True), v2.ToImage()],
    "a ToDtype before ToTensor": [v2.ToDtype(torch.float32), ImageOps.mirror, T.ToTensor()],
    "ten crops": [T.TenCrop(48), lambda crops: torch.stack([TF.to_tensor(crop) for crop in crops])],
    "five crops left as Pillow images": [T.FiveCrop(48)],
    "views beside numbers": [lambda x: {"views": (x, TF.to_tensor(x)), "width": x.width, "ratio": 0.5}],
    "box_mean": [T.ToTensor(), partial(sk.box_mean, kernel_size=5, padding=2)],
}


@pytest.mark.parametrize("compose", [T.Compose, v2.Compose], ids=["classic", "v2"])
@pytest.mark.parametrize("name", HABITS)
def test_an_ordinary_habit_gives_imagefolders_bits(files, name, compose):
    assert_as_imagefolder(files, compose(HABITS[name]))


def test_a_step_reads_an_arrays_columns_as_columns(tmp_path):
    def dark_side_right(image):
        return ImageOps.mirror(image) if np.asarray(image)[:, :6].max() == 0 else image

    dark_left, dark_top = picture(0, 40, 50), picture(1, 40, 50)
    dark_left.paste(0, (0, 0, 10, 40))
    dark_top.paste(0, (0, 0, 50, 10))
    scans = write_files(tmp_path, {"0.png": (dark_left, {}), "1.png": (dark_top, {})})
    assert_as_imagefolder(scans, dark_side_right, batch_size=2)
    assert loaded(scans, dark_side_right)[0][..., -10:].max() == 0


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_no_transform_gives_the_decoded_bytes(files, mode):
    assert_as_imagefolder(files, None, mode)


def recipe(name, seed):
    made = TRANSFORMS[name]()
    if isinstance(made, T.Compose | v2.Compose):
        return type(made)([Seed(seed), *made.transforms])
    return Seeded(made, seed)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["jitter", "randaug", "timm", "dino", "cifar"])
def test_a_recipe_gives_imagefolders_bits_on_real_photos(real, name, seed):
    assert_as_imagefolder(real, recipe(name, seed), batch_size=6)


def test_simclr_differs_on_real_photos_in_the_ties_of_its_blur_alone(real):
    [got], [want] = (side(real, recipe("simclr", 0), batch_size=6) for side in (loaded, expected))
    assert [(view.dtype, view.shape) for view in got] == [(view.dtype, view.shape) for view in want]
    off = (torch.stack(got) - torch.stack(want)).abs()
    assert (off > 0).double().mean() <= 1e-3
    assert off.max() < 1.5 / 255 / 0.224  # one level, after the recipe's Normalize


def test_a_recipe_gives_imagefolders_bits_in_a_worker(real):
    assert_as_imagefolder(real, recipe("jitter", 0), batch_size=6, num_workers=1)


@pytest.mark.parametrize("tensors", ["pt", "np"])
@pytest.mark.parametrize("name", ["ViTImageProcessor", "CLIPImageProcessor", "ConvNextImageProcessor"])
def test_a_hugging_face_processor_gives_imagefolders_bits(files, name, tensors):
    processor = getattr(pytest.importorskip("transformers"), name)()

    def pixel_values(image):
        values = processor(image, return_tensors="pt")["pixel_values"][0]
        return values if tensors == "pt" else values.numpy()

    assert_as_imagefolder(files, pixel_values, batch_size=4)


def albumentations(*last):
    """Its steps draw nothing, since the loader seeds a pipeline in its own way."""
    return A.Compose([A.Resize(60, 70), A.CenterCrop(48, 56), A.HorizontalFlip(p=1), A.InvertImg(p=1), *last])


@pytest.mark.parametrize("last", [[], [A.Normalize()], [A.Normalize(), ToTensorV2()]], ids=len)
def test_albumentations_in_its_wrapper_gives_imagefolders_bits(files, last):
    pipeline = albumentations(*last)
    assert_as_imagefolder(files, lambda image: pipeline(image=np.array(image))["image"], batch_size=4)


@pytest.mark.parametrize("last", [[], [A.Normalize()], [A.Normalize(), ToTensorV2()]], ids=len)
def test_a_bare_albumentations_pipeline_ends_with_channels_first(files, last):
    pipeline = albumentations(*last)

    def by_hand(image):
        result = pipeline(image=np.array(image))["image"]
        return result if torch.is_tensor(result) else result.transpose(2, 0, 1)

    assert_identical(loaded(files, pipeline, batch_size=4), expected(files, by_hand, batch_size=4))


def test_a_bare_albumentations_pipeline_hands_its_array_to_the_next_step(files):
    pipeline, after = albumentations(), [lambda array: array[:, :20].copy(), T.ToTensor()]
    by_hand = T.Compose([ImageOps.flip, lambda image: pipeline(image=np.array(image))["image"], *after])
    assert_identical(loaded(files, T.Compose([ImageOps.flip, pipeline, *after])), expected(files, by_hand))


LEADING = {
    "resize": lambda lib: [lib.Resize((64, 48))],
    "enlarge": lambda lib: [lib.Resize((200, 230), Mode.BICUBIC)],
    "resize much more down than across": lambda lib: [lib.Resize((20, 100))],
    "resize by nearest": lambda lib: [lib.Resize(57, Mode.NEAREST)],
    "resize with no antialiasing": lambda lib: [lib.Resize(50, antialias=False)],
    "resize and crop": lambda lib: [lib.Resize(72), lib.CenterCrop(64)],
    "crop and resize": lambda lib: [lib.CenterCrop((75, 91)), lib.Resize(40, Mode.BICUBIC)],
    "resize twice": lambda lib: [lib.Resize(90), lib.Resize((33, 47))],
    "crop beyond the image": lambda lib: [lib.CenterCrop(141)],
    "pad and resize": lambda lib: [lib.Pad((1, 9, 4, 0), fill=77), lib.Resize((60, 60))],
    "crop and reflect": lambda lib: [lib.CenterCrop(33), lib.Pad(4, padding_mode="reflect")],
    "flip and crop": lambda lib: [lib.RandomHorizontalFlip(1), lib.CenterCrop(50), lib.RandomVerticalFlip(1)],
    "flip and resize": lambda lib: [lib.RandomHorizontalFlip(1), lib.Resize((45, 51))],
}
ORDERS = {
    "classic": lambda steps, mean, std: T.Compose([*steps(T), T.ToTensor(), T.Normalize(mean, std)]),
    "classic on floats": lambda steps, mean, std: T.Compose(
        [T.ToTensor(), *steps(T), T.Normalize(mean, std)]
    ),
    "left as Pillow": lambda steps, mean, std: v2.Compose(steps(v2)),
    "before ToImage": lambda steps, mean, std: v2.Compose(
        [*steps(v2), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)]
    ),
    "after ToImage": lambda steps, mean, std: v2.Compose(
        [v2.ToImage(), *steps(v2), v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)]
    ),
    "in half floats": lambda steps, mean, std: v2.Compose(
        [*steps(v2), v2.ToImage(), v2.ToDtype(torch.float16, scale=True), v2.Normalize(mean, std)]
    ),
}


@pytest.mark.filterwarnings("ignore:Anti-alias option is always applied")
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", LEADING)
def test_leading_steps_that_draw_nothing_give_imagefolders_bits(files, name, order):
    for mode in ("RGB", "L"):
        assert_as_imagefolder(files, ORDERS[order](LEADING[name], MEAN[: len(mode)], STD[: len(mode)]), mode)


@pytest.mark.parametrize("first", [[], [Seed(0)]], ids=["leading", "behind a step"])
def test_the_readmes_conversion_needs_no_toimage(files, first):
    crop = [v2.RandomResizedCrop(64), v2.RandomHorizontalFlip()] if first else [v2.Resize((64, 64))]
    got = loaded(files, v2.Compose([*first, *crop, *to_floats()]), batch_size=4)
    assert_identical(
        got, expected(files, v2.Compose([*first, *crop, v2.ToImage(), *to_floats()]), batch_size=4)
    )


def test_the_readmes_transform_runs_as_it_is(files):
    crop = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    [got] = loaded(files, v2.Compose([*crop, *to_floats()]), batch_size=4, seed=1)
    [pixels] = loaded(files, v2.Compose(crop), batch_size=4, seed=1)
    assert pixels.shape == (4, 3, 224, 224) and pixels.dtype == torch.uint8
    assert_identical(got, v2.Compose(to_floats())(pixels))


def test_a_real_pillow_image_becomes_its_tensor_at_todtype_too(files):
    def through_numpy(image):
        return Image.fromarray(np.array(image)[::2])

    got = loaded(files, v2.Compose([through_numpy, *to_floats()]))
    assert_identical(got, expected(files, v2.Compose([through_numpy, v2.ToImage(), *to_floats()])))


class Counted:
    def __init__(self, step):
        self.step, self.sizes = step, []

    def __call__(self, image):
        self.sizes.append(image.size)
        return self.step(image)


@pytest.mark.parametrize("step", [ImageOps.mirror, np.array, censor, T.RandomResizedCrop(32)])
def test_the_users_own_transform_runs_once_a_sample(files, step):
    counted = Counted(step)
    assert len(loaded(files, T.Compose([counted, T.ToTensor()]))) == 4
    assert sorted(counted.sizes) == [(101, 109), (112, 160), (150, 120), (187, 131)]
    assert counted.step is step


def test_a_step_that_fails_is_not_tried_again(files):
    counted = Counted(lambda image: 1 / 0)
    with pytest.raises(Exception, match="division by zero"):
        loaded(files, counted, batch_size=4)
    assert len(counted.sizes) == len(set(counted.sizes))


def test_printing_a_loader_leaves_no_trace_in_the_transform_or_the_generators(files):
    inner = T.Compose([T.RandomResizedCrop(32), T.ColorJitter(0.4)])
    counted = Counted(inner)
    transform = T.Compose([counted, T.ToTensor()])
    steps = [*transform.transforms, *inner.transforms]
    with sk.WebLoader(files.shards, 2, transform=transform, num_workers=0) as loader:
        state = torch.get_rng_state()
        assert "Counted" in str(loader)
        assert torch.equal(torch.get_rng_state(), state)
        assert vars(counted) == {"step": inner, "sizes": []}
        assert [*transform.transforms, *inner.transforms] == steps


BYSTANDER = """
import hashlib, json, pickle, sys
import numpy as np, torch
from PIL import Image, ImageChops, ImageEnhance, ImageFilter, ImageOps
from torchvision import transforms as T
from torchvision.transforms import v2

torch.set_num_threads(1)

def steps():
    yield from (ImageOps.mirror, ImageOps.equalize, ImageOps.autocontrast, ImageOps.invert, ImageChops.invert)
    yield from (lambda x: ImageOps.expand(x, 3, "red"), lambda x: ImageOps.solarize(image=x, threshold=9))
    for kind in (ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Brightness, ImageEnhance.Sharpness):
        yield lambda x: kind(x).enhance(1.4)
    yield lambda x: Image.blend(x, x.filter(ImageFilter.GaussianBlur(2)).rotate(9), 0.3)
    yield lambda x: Image.merge("RGB", x.split()[::-1]).resize((20, 30))
    yield lambda x: pickle.loads(pickle.dumps(ImageOps.posterize))(x, 3)
    yield from (T.ToTensor(), T.PILToTensor(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True))
    for lib in (T, v2):
        yield lib.Normalize([0.5], [0.5])
        yield lib.Compose([T.ToTensor(), lib.Normalize([0.5], [0.5]), lib.RandomErasing(1)])
        for step in (lib.RandomResizedCrop(24), lib.ColorJitter(0.4, 0.4, 0.4, 0.1), lib.Grayscale(3),
                     lib.GaussianBlur(5), lib.RandAugment(6), lib.RandomRotation(20)):
            yield from (step, lib.Compose([T.PILToTensor(), step]))
    yield v2.Pad(2, fill={Image.Image: 200, "others": 0})

def results():
    found = []
    for step in steps():
        torch.manual_seed(0)
        try:
            result = step(Image.open(sys.argv[1]).convert("RGB"))
            found.append([str(type(result)), hashlib.sha256(np.asarray(result).tobytes()).hexdigest()])
        except TypeError as error:
            found.append(str(error))
    return found

def inside(image):
    during.append(results() if len(during) == 3 else None)  # at the last image
    return image

during, before = [], results()
import shardkit as sk
sk.WebLoader
imported = results()
transform = v2.Compose([inside, v2.RandomResizedCrop(32), v2.RandAugment(), v2.ToDtype(torch.float32, scale=True)])
with sk.WebLoader(sys.argv[2], 4, transform=transform, num_workers=0) as loader:
    list(loader)
print(json.dumps([before, imported, during[-1], results()]))
"""


def test_other_images_in_the_process_get_the_results_that_they_got_before(files):
    command = [sys.executable, "-c", BYSTANDER, files.folder / "a" / "3.png", files.shards]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(sk.__file__).parents[1])
    assert done.returncode == 0, done.stderr
    before, imported, inside_a_step, after = json.loads(done.stdout.splitlines()[-1])
    assert sum(isinstance(result, list) for result in before) > 40
    assert imported == before
    # Inside a transform, these three steps make any Pillow image its tensor: ToDtype, and the two Normalizes.
    assert [at for at, pair in enumerate(zip(inside_a_step, before, strict=True)) if pair[0] != pair[1]] == [
        17,
        18,
        32,
    ]
    assert after == before


def test_an_image_that_a_step_keeps_has_its_pixels_after_the_loader_is_closed(files):
    def keep(kept, image):
        kept.append(image.crop((5, 5, 60, 70)))
        return image.resize((8, 8))

    ours, theirs = [], []
    loaded(files, partial(keep, ours))
    expected(files, partial(keep, theirs))
    assert sorted(image.tobytes() for image in ours) == sorted(image.tobytes() for image in theirs)


FINISHED = {
    "classic": [T.CenterCrop(40), T.ToTensor(), T.Normalize(MEAN, STD)],
    "v2": [v2.Resize((30, 40)), v2.ToImage(), *to_floats()],
    "an array": [lambda image: np.array(image, np.float32)],
}


@pytest.mark.parametrize("name", FINISHED)
def test_sample_transform_gets_the_result_of_the_whole_transform(files, name):
    def halve(sample):
        return {**sample, "image": sample["image"] / 2 + 1}

    got = loaded(files, T.Compose(FINISHED[name]), sample_transform=halve)
    assert_identical(got, expected(files, T.Compose([*FINISHED[name], lambda image: image / 2 + 1])))


@pytest.mark.parametrize("fields", [("filename", "seen"), ("filename", "seen", "index")], ids=len)
def test_sample_transform_gets_the_samples_index(files, fields):
    def note(sample):
        return {**sample, "seen": int(sample["index"])}

    data = sk.Dataset(files.shards)
    options = {"shuffle": True, "fields": fields, "sample_transform": note, "num_workers": 0}
    with sk.WebLoader(files.shards, 4, transform=T.CenterCrop(8), **options) as loader:
        [(names, seen, *index)] = loader
    assert [data[at]["filename"] for at in seen.tolist()] == list(names)
    assert all(torch.equal(each, seen) for each in index)


FOR_TENSORS = {
    "a method": lambda image: image.float() / 255,
    "arithmetic": lambda image: image / 255,
    "a slice": lambda image: image[:, :20],
    "the shape": lambda image: TF.center_crop(image, min(image.shape[1:])),
    "a function of torch": lambda image: torch.flip(image, [2]),
}


@pytest.mark.parametrize("name", FOR_TENSORS)
def test_a_step_written_for_tensors_is_told_to_put_toimage_first(files, name):
    with pytest.raises(sk.ShardkitError, match=r"v2\.ToImage\(\)"):
        loaded(files, v2.Compose([v2.CenterCrop(50), FOR_TENSORS[name]]))
    assert_as_imagefolder(files, v2.Compose([v2.CenterCrop(50), v2.ToImage(), FOR_TENSORS[name]]))
