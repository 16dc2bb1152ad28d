"""Keypoints stay on their pixels, and left and right swap in a mirror image."""

import random

import albumentations as A
import numpy as np
import pytest
import torch
from torchvision import transforms as classic
from torchvision import tv_tensors
from torchvision.models.detection import keypointrcnn_resnet50_fpn
from torchvision.transforms import v2

import shardkit as sk
from tests.transforms.test_annotations import rows
from tests.transforms.test_pairs import AlbumentationsHolder, Holder
from tests.transforms.test_pixels import random_steps, replay

if not hasattr(v2, "SanitizeKeyPoints"):
    pytest.skip("this torchvision cannot move keypoints", allow_module_level=True)

NAMES, SWAPPED = ["nose", "left_eye", "right_eye"], [0, 2, 1]


def face(number):
    """Three dots that run clockwise, each in its own channel, so that the pixels say where a point is."""
    rng = random.Random(number)
    height, width = rng.randint(70, 100), rng.randint(70, 100)
    x, y = rng.randint(20, width - 20), rng.randint(20, height - 20)
    image, points = np.zeros((height, width, 3), np.uint8), [[x, y + 12], [x - 12, y - 9], [x + 12, y - 9]]
    for channel, (x, y) in enumerate(points):
        image[y - 2 : y + 3, x - 2 : x + 3, channel] = 255
    count = bool(number % 8)  # Some images have no object.
    return {
        "image": image * count,
        "boxes": [[0, 0, width, height]] * count,
        "keypoints": [[[*point, 1 + at % 2] for at, point in enumerate(points)]] * count,
    }


@pytest.fixture(scope="module")
def faces(tmp_path_factory):
    dest = tmp_path_factory.mktemp("faces") / "data"
    sk.write(map(face, range(24)), dest, keypoints=NAMES)
    return dest


@pytest.mark.parametrize("seed", range(30))
def test_the_decoder_moves_keypoints_as_v2_does(faces, seed):
    steps = random_steps(random.Random(seed))
    for position, row in enumerate(rows(faces, transform=steps)):
        assert row["keypoints"].shape == (len(row["boxes"]), 3, 3)
        if not len(row["boxes"]):
            continue
        source = face(int(row["filename"]))
        given = torch.tensor(source["keypoints"][0], dtype=torch.float32)
        points, seen = tv_tensors.KeyPoints(given[:, :2], canvas_size=source["image"].shape[:2]), given[:, 2]
        for count in range(1, len(steps) + 1):
            moved = replay(steps[:count], points, position)
            seen = seen * ((moved > -1) & (moved < torch.tensor(moved.canvas_size[::-1]))).all(1)
        expected = torch.cat((moved.data, seen[:, None]), 1)
        expected = expected if is_clockwise(expected) else expected[SWAPPED]
        found = row["keypoints"][0]
        pads = any(isinstance(step, v2.CenterCrop) for step in steps)  # There v2's points can be a pixel off.
        for ours, theirs in zip(found, expected):
            if ours[2]:
                torch.testing.assert_close(ours, theirs, atol=3 if pads else 1e-3, rtol=0)
            else:  # Within a pixel of an edge, the order of a crop and a mirror decides.
                edge = torch.minimum(theirs[:2], torch.tensor(moved.canvas_size[::-1]) - theirs[:2]).min()
                assert not ours.any() and (pads or not theirs[2] or edge < 1)


def is_clockwise(points):
    (ax, ay), (bx, by) = points[1:, :2] - points[0, :2]
    return bool(ax * by > ay * bx)


def check_dots(data, **options):
    """Returns how many faces were whole, and how many of those were mirrored."""
    whole = mirrored = 0
    for row in rows(data, **options):
        assert row["keypoints"].shape == (len(row["boxes"]), 3, 3)
        image = row["image"].float() / (1 if row["image"].is_floating_point() else 255)
        for points in row["keypoints"]:
            channels = []
            for x, y, flag in points.tolist():
                assert 0 <= x < image.shape[2] and 0 <= y < image.shape[1]
                if flag:
                    level, channel = image[:, int(y), int(x)].max(0)
                    assert level > 0.2 and flag == 1 + channel % 2
                    channels.append(int(channel))
                else:
                    assert (x, y) == (0, 0)
            if len(channels) == 3:
                assert is_clockwise(points) and channels in ([0, 1, 2], SWAPPED)
                whole, mirrored = whole + 1, mirrored + (channels == SWAPPED)
    return whole, mirrored


class OwnMirror(v2.Transform):
    def make_params(self, inputs):
        return {"mirrors": torch.rand(1) < 0.5}

    def transform(self, value, params):
        return v2.functional.horizontal_flip(value) if params["mirrors"] else value


FLIPS = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]
PATHS = {
    "decoder": {"transform": [FLIPS[0], v2.RandomCrop(64, 6), FLIPS[1], v2.Resize(80), FLIPS[0]]},
    "worker": {"transform": [v2.RandomRotation(60), *FLIPS, v2.RandomResizedCrop(90, (0.6, 1))]},
    "warps": {"transform": [v2.RandomPerspective(0.2), v2.RandomAffine(20, (0.1, 0.1), shear=9), *FLIPS]},
    "elastic": {"transform": [v2.ElasticTransform(15.0), FLIPS[0]]},
    "containers": {"transform": v2.RandomOrder([v2.RandomApply(FLIPS, 0.9), v2.RandomChoice(FLIPS)])},
    "classic": {
        "transform": [classic.RandomRotation(30), classic.RandomHorizontalFlip(), classic.ToTensor()]
    },
    "a class": {"transform": Holder(v2.RandomCrop(64), *FLIPS)},
    "a subclass": {"transform": OwnMirror()},
    "albumentations": {
        "transform": A.Compose(
            [
                A.RandomCrop(64, 64),
                A.OneOf([A.D4(), A.Transpose(), A.HorizontalFlip()], p=0.7),
                A.Affine(rotate=(-30, 30)),
            ]
        )
    },
    "a distortion": {"transform": A.Compose([A.GridDistortion(p=1), A.HorizontalFlip()])},
    "albumentations in a class": {
        "transform": [AlbumentationsHolder(A.VerticalFlip(), A.RandomRotate90()), v2.ToImage()]
    },
    "augment": {"augment": sk.Augment(crop=60, flip=0.5)},
    "all": {"transform": [FLIPS[0], v2.RandomRotation(9), FLIPS[0]], "augment": sk.Augment(flip=0.5)},
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.filterwarnings("error")
def test_keypoints_stay_on_their_pixels_and_swap_in_a_mirror(faces, path):
    whole, mirrored = check_dots(faces, **PATHS[path])
    assert 0 < mirrored < whole


@pytest.mark.parametrize(
    "steps",
    [
        [v2.CenterCrop(30), v2.Pad(40)],
        [v2.RandomGrayscale(0), v2.CenterCrop(30), v2.Pad(40)],
        A.Compose([A.CenterCrop(30, 30), A.Pad(40)]),
    ],
)
def test_a_border_does_not_bring_back_a_point_that_was_cut_off(faces, steps):
    assert check_dots(faces, transform=steps)[0] < 10


def test_real_keypoints_train_a_keypoint_detector(shared, dest):
    sk.write(shared / "annotated/coco-keypoints", dest, keypoints=True)
    steps = [v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32, scale=True)]
    with sk.WebLoader(dest, 4, fields=("image", "target"), transform=steps, num_workers=1) as loader:
        images, targets = next(iter(loader))
    names = sk.Dataset(dest).keypoint_names
    twins = [
        names.index(n.replace("left", "right") if "left" in n else n.replace("right", "left")) for n in names
    ]
    for sample, target in zip(sk.Dataset(dest), targets, strict=True):
        stored = sample["keypoints"][:, twins]
        mirrored = v2.functional.horizontal_flip(
            tv_tensors.KeyPoints(stored[..., :2], canvas_size=sample["image"].shape[1:])
        )
        assert torch.equal(
            target["keypoints"], torch.cat((mirrored * (stored[..., 2:] > 0), stored[..., 2:]), 2)
        )
    small = {"min_size": 64, "max_size": 64, "box_batch_size_per_image": 4}
    with torch.no_grad():
        assert keypointrcnn_resnet50_fpn(weights_backbone=None, **small)(images[:1], targets[:1])[
            "loss_keypoint"
        ].isfinite()


class BoxesOnly(v2.Transform):
    def transform(self, value, params):
        return value if isinstance(value, tv_tensors.KeyPoints) else v2.functional.resize(value, [50, 50])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": v2.SanitizeKeyPoints()}, "Take SanitizeKeyPoints out"),
        ({"transform": v2.Pad(4, padding_mode="reflect")}, "Pad failed .*not supported"),
        ({"transform": A.PadIfNeeded(200, 200, border_mode=4)}, "PadIfNeeded failed .*repeats keypoints"),
    ],
)
def test_a_step_that_cannot_move_them_is_refused(faces, options, message):
    with pytest.raises(sk.ShardkitError, match=message):
        list(rows(faces, **options))


def test_keypoints_follow_a_v2_step_that_passes_them_by(faces):
    assert check_dots(faces, transform=BoxesOnly())[0] == 21


@pytest.mark.parametrize("path", ["decoder", "worker", "albumentations", "augment"])
def test_a_mirror_warns_where_the_sides_are_not_known(dest, path):
    sk.write(map(face, range(8)), dest, keypoints=True)
    with pytest.warns(UserWarning, match="which keypoints are left and right"):
        list(rows(dest, **PATHS[path]))
