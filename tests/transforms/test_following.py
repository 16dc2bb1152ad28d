"""Boxes, masks, keypoints and pairs follow any step's geometry, judged by where the pixels ended up."""

import random

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from timm.data.auto_augment import rand_augment_transform
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import functional as TF
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import shardkit as sk

SIZES = [(130, 158), (151, 127), (140, 140), (126, 169)]
DEPTH = 40_000
OBJECTS = ("boxes", "labels", "masks", "mask")
EVERYTHING = (*OBJECTS, "keypoints", "copy", "depth")
LARGER = ("double", "double_depth")
BILINEAR = Image.Resampling.BILINEAR

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def scene(number, eyes=True):
    """A red object on black, up and to the left of the middle, with a green left eye and a blue right one."""
    height, width = SIZES[number]
    left, top = width // 2 - 21, height // 2 - 17
    mask = np.zeros((height, width), np.uint8)
    mask[top : top + 19, left : left + 25] = 1
    image = mask[:, :, None] * np.array([200, 0, 0], np.uint8)
    points = [(left + 12, top + 9), (left + 19, top + 4), (left + 5, top + 4)]
    for channel, (x, y) in enumerate(points[1:] if eyes else [], 1):
        image[y - 2 : y + 3, x - 2 : x + 3, channel] = 200
    depth = mask * np.uint16(DEPTH)
    return {
        "image": image,
        "filename": f"{number}.png",
        "boxes": [[left, top, left + 25, top + 19]],
        "labels": [0],
        "masks": mask[None],
        "mask": mask,
        "keypoints": [[[x, y, 2] for x, y in points]],
        "copy": image,
        "depth": depth,
        "double": image.repeat(2, 0).repeat(2, 1),
        "double_depth": depth.repeat(2, 0).repeat(2, 1),
    }


def write(dest, eyes):
    options = {"classes": ["face"], "keypoints": ["nose", "left_eye", "right_eye"], "encoding": "png"}
    pairs = {name: name for name in ("copy", "depth", *LARGER)}
    sk.write([scene(n, eyes) for n in range(len(SIZES))], dest, pairs=pairs, workers=0, **options)
    return dest


@pytest.fixture(scope="module")
def faces(tmp_path_factory):
    return write(tmp_path_factory.mktemp("faces") / "shards", eyes=True)


@pytest.fixture(scope="module")
def patches(tmp_path_factory):
    """With no eyes, so that the object is the one thing with a colour, whatever a policy does to it."""
    return write(tmp_path_factory.mktemp("patches") / "shards", eyes=False)


def samples(data, transform, fields=EVERYTHING, **options):
    """In the order of the scenes' numbers."""
    fields = ("filename", "image", *fields)
    with sk.WebLoader(
        data, 1, transform=transform, fields=fields, num_workers=0, **{"seed": 0} | options
    ) as loader:
        found = [{name: value[0] for name, value in zip(fields, batch)} for batch in loader]
    assert len(found) == len(SIZES)
    return sorted(found, key=lambda sample: sample["filename"])


def bright(plane):
    return plane.float() > (plane.float().min() + plane.float().max()) / 2


def box_of(pixels):
    rows, columns = pixels.nonzero(as_tuple=True)
    assert len(rows), "the object is gone"
    return torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()


def centre_of(pixels):
    return pixels.nonzero().float().mean(0).flip(0)


def assert_near(what, got, want, slack):
    assert (got - want).abs().max() <= slack, f"{what}: at {got.tolist()}, and the pixels at {want.tolist()}"


def planes(sample):
    """Where each mask, and each pair of the image's size, says that the object is."""
    found = {name: sample[name] > 0 for name in ("mask", "depth") if name in sample}
    found |= {"masks": sample["masks"][0] > 0} if sample.get("masks", torch.empty(0)).numel() else {}
    return found | ({"copy": bright(sample["copy"][0])} if "copy" in sample else {})


def assert_followed(sample, slack):
    """`slack` is in pixels. With none, masks must match the pixels exactly."""
    red, green, blue = map(bright, sample["image"])
    if "boxes" in sample:
        assert sample["boxes"].shape == (1, 4)
        assert_near("boxes", sample["boxes"][0], box_of(red), slack + 1e-3)
    if "masks" in sample:
        assert sample["masks"].shape == (1, *red.shape)
    for name, plane in planes(sample).items():
        assert plane.shape == red.shape, name
        assert_near(name, box_of(plane), box_of(red), slack)
        assert (plane ^ red).sum() <= 0.15 * slack * red.sum(), name
    for name in {"depth", "double_depth"} & set(sample):
        assert sample[name].dtype == torch.int32 and sample[name].unique().tolist() == [0, DEPTH]
    for name in set(LARGER) & set(sample):
        plane = bright(sample[name][0] if name == "double" else sample[name])
        assert plane.shape == (2 * red.shape[0], 2 * red.shape[1]), name
        assert_near(name, box_of(plane) / 2, box_of(red), slack)
    if "keypoints" in sample:
        nose, left, right = map(centre_of, (red, green, blue))
        (ax, ay), (bx, by) = left - nose, right - nose
        mirrored = ax * by - ay * bx > 0
        want = torch.stack([nose, right, left] if mirrored else [nose, left, right])
        assert sample["keypoints"][0, :, 2].tolist() == [2, 2, 2]
        assert_near("keypoints", sample["keypoints"][0, :, :2], want, max(slack, 1.01))


def few():
    return random.randint(0, 9)


def near(value, by):
    return value + random.uniform(-by, by)


def resized(image):
    height, width = F.get_size(image)
    return [round(height * near(1.05, 0.2)), round(width * near(1.05, 0.2))]


def transposer(method):
    return lambda x: x.transpose(method)


class Jiggle:
    def __init__(self):
        self.steps = [T.Pad(6), v2.RandomHorizontalFlip()]

    def __call__(self, image):
        for step in self.steps:
            image = step(image)
        return image.crop((few(), few(), *image.size))


def letterbox(image):
    canvas = Image.new("RGB", (image.width + 30, image.height + 20))
    canvas.paste(image, (few(), few()))
    return canvas


# Each step draws from generators that the loader seeds, and is gentle enough to leave the object whole.
EXACT = {
    "crop": lambda x: x.crop((few(), few(), x.width - few(), x.height - few())),
    "crop outside": lambda x: x.crop((-few(), few(), x.width + few(), x.height + few())),
    "mirror": ImageOps.mirror,
    "flip": lambda x: ImageOps.flip(x),
    "mirror now and then": lambda x: TF.hflip(x) if random.random() < 0.5 else x,
    "mirror after a look": lambda x: ImageOps.mirror(x) if np.asarray(x).any() else x,
    **{method.name: transposer(method) for method in Image.Transpose},
    "quarter turn": lambda x: x.rotate(90, expand=True),
    "letterbox": letterbox,
    "expand": lambda x: ImageOps.expand(x, (few(), few(), few(), few())),
    "pad": lambda x: F.pad(x, [few(), few()]),
    "copy": lambda x: x.copy().convert("RGB"),
    "own class": Jiggle(),
    "classic crop": T.Compose([T.CenterCrop(128), T.RandomCrop(120, padding=2)]),
    "classic flips": T.RandomOrder([T.RandomHorizontalFlip(), T.RandomVerticalFlip()]),
    "classic pad": T.Pad((1, 8, 5, 0)),
}
RESIZES = {
    "resize": lambda x: x.resize(resized(x)[::-1]),
    "resize by nearest": lambda x: x.resize(resized(x)[::-1], Image.Resampling.NEAREST),
    "resize a box": lambda x: x.resize(x.size, BILINEAR, (few(), few(), x.width - few(), x.height - few())),
    "fit": lambda x: ImageOps.fit(x, (134, 130)),
    "functional resize": lambda x: TF.resize(x, resized(x)),
    "classic resized crop": T.RandomResizedCrop(130, (0.8, 1.0)),
}
WARPS = {
    "rotate": lambda x: x.rotate(near(0, 180), BILINEAR),
    "rotate and expand": lambda x: x.rotate(near(0, 180), expand=True),
    "rotate about a point": lambda x: x.rotate(near(0, 25), center=(55, 70), translate=(few(), -few())),
    "affine": lambda x: x.transform(
        (x.width + 9, x.height),
        Image.Transform.AFFINE,
        (near(1, 0.1), near(0, 0.2), -few(), 0.1, 0.9, -few()),
    ),
    "perspective": lambda x: x.transform(
        x.size, Image.Transform.PERSPECTIVE, (1, near(0, 0.1), 2, 0.05, 1, -6, near(0, 1e-3), 1e-3), BILINEAR
    ),
    "affine that mirrors": lambda x: x.transform(x.size, Image.Transform.AFFINE, (-1, 0.1, x.width, 0, 1, 3)),
    "functional rotate": lambda x: TF.rotate(x, near(0, 90)),
    "functional affine": lambda x: F.affine(x, near(0, 30), [few(), -few()], near(1, 0.1), [near(0, 9), 0]),
    "classic rotation": T.RandomRotation(60, expand=True),
    "classic affine": T.RandomAffine(30, (0.1, 0.1), (0.9, 1.1), 8),
    "classic perspective": T.RandomPerspective(0.2, 1),
}
EXACT_ON_TENSORS = {
    "hflip": lambda x: TF.hflip(x),
    "vflip": lambda x: F.vertical_flip(x),
    "method flip": lambda x: x.flip(-1),
    "torch.flip": lambda x: torch.flip(x, [1, 2]),
    "slice": lambda x: x[:, few() :, few() : -3],
    "slice by ellipsis": lambda x: x[..., few() : -few() - 1],
    "functional crop": lambda x: TF.crop(x, few(), few(), x.shape[1] - 10, x.shape[2] - 12),
    "centre crop": lambda x: F.center_crop(x, [118, 116]),
    "functional pad": lambda x: TF.pad(x, [few(), few(), few(), few()]),
    "classic flip": T.RandomHorizontalFlip(),
}
OTHERS_ON_TENSORS = {
    "resize": lambda x: F.resize(x, resized(x)),
    "resized crop": lambda x: TF.resized_crop(x, few(), few(), 115, 115, [126, 120]),
    "rotate": lambda x: F.rotate(x, near(0, 90), expand=True),
    "affine": lambda x: TF.affine(x, near(0, 30), [few(), few()], near(1, 0.1), [0.0, near(0, 9)]),
    "classic rotation": T.RandomRotation(45),
}
CONVERSIONS = {"ToTensor": T.ToTensor(), "PILToTensor": T.PILToTensor(), "ToImage": v2.ToImage()}
SLACK = 2.5


@pytest.mark.parametrize("name", EXACT)
def test_everything_follows_a_step_that_moves_whole_pixels_exactly(faces, name):
    for sample in samples(faces, T.Compose([EXACT[name], T.ToTensor()]), (*EVERYTHING, *LARGER), seed=0):
        assert_followed(sample, 0)
        assert torch.equal(sample["copy"], sample["image"])


@pytest.mark.parametrize("name", RESIZES)
def test_everything_follows_a_resize(faces, name):
    for sample in samples(faces, RESIZES[name], (*EVERYTHING, *LARGER), seed=0):
        assert_followed(sample, 1.5)
        assert torch.equal(sample["copy"], sample["image"])


@pytest.mark.parametrize("name", WARPS)
def test_everything_of_the_images_size_follows_a_warp(faces, name):
    for sample in samples(faces, WARPS[name], seed=0):
        assert_followed(sample, SLACK)


@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.parametrize("name", [*EXACT_ON_TENSORS, *OTHERS_ON_TENSORS])
def test_everything_follows_a_step_on_a_tensor(faces, name, conversion):
    step = (EXACT_ON_TENSORS | OTHERS_ON_TENSORS)[name]
    for sample in samples(faces, T.Compose([CONVERSIONS[conversion], step]), seed=0):
        assert_followed(sample, 0 if name in EXACT_ON_TENSORS else SLACK)


@pytest.mark.parametrize("seed", range(60))
def test_everything_follows_a_chain_of_steps(faces, seed):
    """A chain has one warp at most, since the box of a box that was turned twice is loose."""
    rng = random.Random(seed)
    names = [*rng.sample([*EXACT], 2), rng.choice([*RESIZES]), rng.choice([*WARPS])]
    names = rng.sample(names, rng.randint(2, 4))
    steps = [(EXACT | RESIZES | WARPS)[name] for name in names]
    if rng.random() < 0.5:
        names += [rng.choice([*CONVERSIONS]), rng.choice([*EXACT_ON_TENSORS])]
        steps += [CONVERSIONS[names[-2]], EXACT_ON_TENSORS[names[-1]]]
    chain = rng.choice([T.Compose, v2.Compose])(steps)
    hidden = rng.random() < 0.5
    print(f"Seed {seed}: {names}, {'behind a lambda' if hidden else 'in a Compose'}")
    for sample in samples(faces, (lambda x: chain(x)) if hidden else chain, seed=seed):
        assert_followed(sample, 3)


def test_a_users_mirror_swaps_left_and_right_at_torchvisions_positions(faces):
    for number, sample in enumerate(samples(faces, ImageOps.mirror, ["keypoints"])):
        nose, left, right = scene(number)["keypoints"][0]
        want = [[SIZES[number][1] - 1 - x, y, seen] for x, y, seen in (nose, right, left)]
        assert sample["keypoints"].tolist() == [want]


def test_an_object_that_a_users_crop_leaves_out_is_dropped(faces):
    for sample in samples(faces, lambda x: x.crop((95, 95, 120, 120)), (*OBJECTS, "keypoints")):
        assert [len(sample[name]) for name in ("boxes", "labels", "masks", "keypoints")] == [0, 0, 0, 0]
        assert not sample["mask"].any()


def test_what_a_crop_cut_off_does_not_come_back_with_a_border(faces):
    def cut_and_pad(image):
        return ImageOps.expand(image.crop((0, 0, image.width // 2 - 6, image.height)), 20)

    for sample in samples(faces, cut_and_pad, (*OBJECTS, "keypoints")):
        assert sample.pop("keypoints")[0, :, 2].tolist() == [2, 0, 2]
        assert_followed(sample, 0)


POLICIES = {
    "classic RandAugment": T.RandAugment(),
    "v2 RandAugment": v2.RandAugment(interpolation=T.InterpolationMode.BILINEAR),
    "v2 RandAugment on a tensor": v2.Compose([v2.ToImage(), v2.RandAugment()]),
    "classic TrivialAugmentWide": T.TrivialAugmentWide(),
    "v2 TrivialAugmentWide": v2.TrivialAugmentWide(),
    "classic AutoAugment": T.AutoAugment(T.AutoAugmentPolicy.SVHN),
    "v2 AutoAugment": v2.AutoAugment(),
    "timm": rand_augment_transform("rand-m7-p0.9-inc1", {"img_mean": (0, 0, 0), "translate_pct": 0.2}),
}


@pytest.mark.parametrize("name", POLICIES)
def test_annotations_follow_a_policy(patches, name):
    """A policy may hide the object or cut it off, and two warps make its box loose but keep it centred."""
    judged = moved = 0
    for seed in range(10):
        for number, sample in enumerate(samples(patches, POLICIES[name], seed=seed)):
            colour = (sample["image"][0].int() - sample["image"][1].int()).abs()
            pixels = bright(colour)
            if colour.max() < 20 or not 0.9 < pixels.sum() / (19 * 25) < 1.3:
                continue
            found, box, where = box_of(pixels), sample["boxes"][0], f"seed {seed}, image {number}"
            for field, plane in planes(sample).items():
                assert_near(f"{field} of {where}", centre_of(plane), centre_of(pixels), 1.5)
                assert (plane ^ pixels).sum() < 0.3 * pixels.sum(), f"{field} of {where}"
            assert_near(f"the nose of {where}", sample["keypoints"][0, 0, :2], centre_of(pixels), SLACK)
            assert_near(f"the box of {where}", box.view(2, 2).mean(0), found.view(2, 2).mean(0), SLACK)
            assert (box[:2] <= found[:2] + SLACK).all() and (box[2:] >= found[2:] - SLACK).all(), where
            judged += 1
            moved += not torch.equal(found, torch.tensor(scene(number)["boxes"][0]).float())
    assert judged >= 25 and moved >= 2


def through_numpy(image):
    return Image.fromarray(np.asarray(image) // 2 * 2)


def draw_a_dot(image):
    ImageDraw.Draw(image).point((0, 0), (9, 9, 9))
    return image


def paste_a_corner(image):
    image.paste((9, 9, 9), (0, 0, 5, 5))
    return image


class OverNoise:
    def __call__(self, image):
        canvas = Image.effect_noise(image.size, 30).convert("RGB")
        canvas.paste(image)
        return canvas


UNKNOWN = {
    "through_numpy": through_numpy,
    "draw_a_dot": draw_a_dot,
    "paste_a_corner": paste_a_corner,
    "OverNoise": OverNoise(),
}


@pytest.mark.parametrize("field", ["boxes", "masks", "mask", "keypoints", "copy", "depth"])
@pytest.mark.parametrize("name", UNKNOWN)
def test_a_step_of_unknown_geometry_is_refused_with_both_fixes(faces, name, field):
    with pytest.raises(sk.ShardkitError) as refusal:
        samples(faces, T.Compose([ImageOps.mirror, UNKNOWN[name], T.ToTensor()]), [field])
    assert [
        word for word in (name, "keeps_geometry", "sample_transform") if word not in str(refusal.value)
    ] == []


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_step_of_unknown_geometry_runs_if_no_annotation_is_asked_for(faces, name):
    for number, sample in enumerate(samples(faces, UNKNOWN[name], [])):
        want = UNKNOWN[name](Image.fromarray(scene(number)["image"]).copy())
        assert torch.equal(sample["image"], TF.pil_to_tensor(want))


@pytest.mark.parametrize("hidden", [False, True], ids=["in a Compose", "behind a lambda"])
@pytest.mark.parametrize("name", UNKNOWN)
def test_annotations_pass_a_step_that_keeps_geometry_and_follow_its_neighbours(faces, name, hidden):
    chain = T.Compose([ImageOps.mirror, sk.keeps_geometry(UNKNOWN[name]), EXACT["crop"], T.ToTensor()])
    for sample in samples(faces, (lambda x: chain(x)) if hidden else chain):
        assert_followed(sample, 0)


def test_keeps_geometry_calls_its_step_outside_a_loader_too():
    assert sk.keeps_geometry(draw_a_dot)(Image.new("RGB", (4, 3))).getpixel((0, 0)) == (9, 9, 9)


def test_a_step_that_claims_to_keep_geometry_and_changes_the_size_is_refused(faces):
    def trim(image):
        return Image.fromarray(np.asarray(image)[10:])

    with pytest.raises(sk.ShardkitError, match="trim"):
        samples(faces, sk.keeps_geometry(trim), ["boxes"])


def darken(images):
    return images // 2


@pytest.mark.parametrize("field", ["boxes", "mask", "keypoints"])
def test_a_function_as_augment_is_refused_until_it_keeps_geometry(faces, field):
    with pytest.raises(sk.ShardkitError) as refusal:
        samples(faces, v2.CenterCrop(90), [field], augment=darken)
    assert all(word in str(refusal.value) for word in ("darken", "keeps_geometry", "sample_transform"))
    for sample in samples(faces, v2.CenterCrop(90), [field], augment=sk.keeps_geometry(darken)):
        assert sample["image"].max() == 100
        assert_followed(sample, 0)


def test_an_augment_inside_a_compose_never_leaves_annotations_behind(faces):
    augment = v2.Compose([sk.Augment(flip=1.0), v2.Identity()])
    try:
        found = samples(faces, v2.CenterCrop(90), OBJECTS, augment=augment)
    except sk.ShardkitError as refusal:
        assert "keeps_geometry" in str(refusal)
    else:
        for sample in found:
            assert_followed(sample, 0)


COLOURS = {
    "enhance": lambda x: ImageEnhance.Brightness(x).enhance(0.6),
    "invert": ImageOps.invert,
    "point": lambda x: x.point(lambda level: level // 2),
    "blur": lambda x: x.filter(ImageFilter.GaussianBlur(2)),
    "functional": lambda x: TF.adjust_hue(x, 0.3),
}
TO_FLOATS = {
    "ToTensor": T.ToTensor(),
    "Normalize": lambda x: TF.normalize(TF.to_tensor(x), [0.1, 0.2, 0.3], [0.5, 0.4, 0.3]),
    "a division": lambda x: TF.pil_to_tensor(x).float() / 255,
    "ToDtype": lambda x: F.to_dtype(F.to_image(x), torch.float16, scale=True),
}


@pytest.mark.parametrize("conversion", TO_FLOATS)
@pytest.mark.parametrize("colour", COLOURS)
def test_a_pair_gets_a_users_geometry_and_conversion_but_not_the_colours(faces, colour, conversion):
    def step(image):
        return TO_FLOATS[conversion](COLOURS[colour](ImageOps.mirror(image)))

    for number, sample in enumerate(samples(faces, step, ["copy", "double", "depth"])):
        source = scene(number)
        torch.testing.assert_close(sample["image"], step(Image.fromarray(source["image"])), rtol=0, atol=0)
        for name in ("copy", "double"):
            want = TO_FLOATS[conversion](ImageOps.mirror(Image.fromarray(source[name])))
            torch.testing.assert_close(sample[name], want, rtol=0, atol=0)
        assert np.array_equal(sample["depth"], source["depth"][:, ::-1])


def test_a_pair_gets_a_conversion_that_is_a_step_of_its_own(faces):
    transform = v2.Compose([v2.ToImage(), v2.CenterCrop(64), lambda x: x.float() / 255])
    for sample in samples(faces, transform, ["copy"]):
        assert sample["copy"].dtype == torch.float32 and torch.equal(sample["copy"], sample["image"])


def test_a_lambda_that_names_masks_changes_them_and_nothing_else(faces):
    transform = [v2.Lambda(lambda mask: mask * 3, tv_tensors.Mask), v2.RandomHorizontalFlip(1)]
    for number, sample in enumerate(samples(faces, transform, (*OBJECTS, "keypoints", "copy"))):
        source = scene(number)
        assert np.array_equal(sample["mask"], source["mask"][:, ::-1] * 3)
        assert np.array_equal(sample["masks"], source["masks"][..., ::-1] * 3)
        assert np.array_equal(sample["image"].permute(1, 2, 0), source["image"][:, ::-1])
        assert_followed(sample, 0)


def test_a_lambda_that_names_boxes_leaves_them_in_its_own_scale(faces):
    transform = v2.Lambda(lambda boxes: boxes * 8, tv_tensors.BoundingBoxes)
    for number, sample in enumerate(samples(faces, transform, OBJECTS)):
        assert np.array_equal(sample["boxes"], np.array(scene(number)["boxes"]) * 8)


def test_what_a_lambda_does_not_name_follows_its_image(faces):
    transform = v2.Lambda(F.horizontal_flip, Image.Image, tv_tensors.Mask)
    for number, sample in enumerate(samples(faces, transform, (*OBJECTS, "keypoints", "copy"))):
        assert np.array_equal(sample["mask"], scene(number)["mask"][:, ::-1])
        assert_followed(sample, 0)


class InShares(v2.Transform):
    """Boxes as shares of the image's size, as DETR and its like take them."""

    def __init__(self, format):
        super().__init__()
        self.format = format

    def transform(self, value, params):
        if not isinstance(value, tv_tensors.BoundingBoxes):
            return value
        value = F.convert_bounding_box_format(value, new_format=self.format)
        return tv_tensors.wrap(value / torch.tensor(value.canvas_size[::-1] * 2), like=value)


@pytest.mark.parametrize("shares", [False, True], ids=["pixels", "shares"])
@pytest.mark.parametrize("format", ["XYXY", "XYWH", "CXCYWH"])
def test_boxes_stay_in_the_format_and_scale_that_a_v2_step_gives_them(faces, format, shares):
    last = InShares(tv_tensors.BoundingBoxFormat[format]) if shares else v2.ConvertBoundingBoxFormat(format)
    transform = v2.Compose([v2.ToImage(), v2.RandomVerticalFlip(1), last, v2.ToDtype(torch.float32, True)])
    for number, sample in enumerate(samples(faces, transform, ["boxes", "labels"])):
        boxes = torch.tensor(scene(number)["boxes"], dtype=torch.float32)
        boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=SIZES[number])
        _, want = transform(sample["image"], boxes)
        torch.testing.assert_close(sample["boxes"], want.data)
        assert sample["labels"].tolist() == [0]


def moves(compose=A.Compose, **options):
    return compose([A.HorizontalFlip(p=1), A.RandomCrop(120, 118), A.VerticalFlip(), ToTensorV2()], **options)


PIPELINE = moves()


def by_global(image):
    return PIPELINE(image=np.array(image))["image"]


def by_closure(pipeline):
    return lambda image: pipeline(image=np.array(image))["image"]


class ByAttribute:
    def __init__(self):
        self.pipeline = moves()

    def __call__(self, image):
        return self.pipeline(image=np.asarray(image))["image"]


WRAPPED = {
    "bare": moves(),
    "global": by_global,
    "closure": by_closure(moves()),
    "attribute": ByAttribute(),
    "between steps": T.Compose([ImageOps.flip, by_global, lambda x: x[:, 2:]]),
    "replay": moves(A.ReplayCompose),
    "replay in a closure": by_closure(moves(A.ReplayCompose)),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_an_albumentations_pipeline_moves_the_annotations_wherever_it_lives(faces, name):
    for sample in samples(faces, WRAPPED[name], seed=0):
        assert sample["image"].shape[-1] == 118
        assert_followed(sample, 0)


def test_images_that_albumentations_brings_to_one_size_are_stacked_beside_boxes(faces):
    transform = A.Compose([A.Resize(110, 150), ToTensorV2()])
    with sk.WebLoader(faces, 4, transform=transform, fields=("image", "boxes"), num_workers=0) as loader:
        [(images, boxes)] = loader
    assert torch.is_tensor(images) and images.shape == (4, 3, 110, 150)
    for image, box in zip(images, boxes, strict=True):
        assert_followed({"image": image, "boxes": box}, 1)


@pytest.mark.parametrize("kind", ["image", "mask"])
def test_a_pair_is_treated_as_additional_targets_says(faces, kind):
    pipeline = A.Compose([A.VerticalFlip(p=1), A.InvertImg(p=1)], additional_targets={"copy": kind})
    for number, sample in enumerate(samples(faces, pipeline, ["copy"])):
        flipped = torch.from_numpy(scene(number)["image"]).permute(2, 0, 1).flip(1)
        assert torch.equal(sample["image"], 255 - flipped)
        assert torch.equal(sample["copy"], 255 - flipped if kind == "image" else flipped)
