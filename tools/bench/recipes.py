"""The training recipes: what each one reads, and what every contender's batches must look like."""

from dataclasses import dataclass
from typing import Any, Literal

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class View:
    """One view of an image. All but `side` is for the peers that cannot run the recipe's own transform."""

    side: int
    area: tuple[float, float] = (0.08, 1.0)
    blur: float = 0  # a probability
    solarize: float = 0  # a probability


@dataclass(frozen=True)
class Recipe:
    title: str
    data: Literal["photos", "cifar", "coco"] = "photos"
    batch: int = 32
    views: tuple[View, ...] = (View(224),)  # none where images keep sizes of their own
    jitter: tuple[float, float, float, float] = (0.4, 0.4, 0.4, 0.1)
    bicubic: bool = False
    needs_pillow: bool = False
    masks: bool = False
    shorter_side: int | None = None

    @property
    def raw(self) -> bool:
        return self.data == "cifar"

    @property
    def target_keys(self) -> tuple[str, ...]:
        """What a COCO recipe gives of each image's objects."""
        return ("boxes", "labels", "masks") if self.masks else ("boxes", "labels")

    def check(self, images: Any, targets: Any) -> int:
        """The number of samples in a batch. Raises if the batch is not what the recipe gives."""
        count = len(targets)
        if not 0 < count <= self.batch:
            raise RuntimeError(f"a batch has {count} targets, where it holds up to {self.batch}")
        if self.views:
            views = images if len(self.views) > 1 else [images]
            _expect("a batch", views, [(count, 3, view.side, view.side) for view in self.views])
        else:
            _expect("a batch", images, [(3, *image.shape[-2:]) for image in images][:count])
            for image, target in zip(images, targets, strict=True):
                self._check_objects(tuple(image.shape[-2:]), target)
        return count

    def check_scale(self, images: Any) -> None:
        """Raises unless a batch is normalised. It reads every value, so it is for one batch off the clock."""
        parts = list(images)
        low, high = min(float(part.min()) for part in parts), max(float(part.max()) for part in parts)
        if not -10 < low < 0 or not high < 10:
            raise RuntimeError(f"a batch runs from {low:.3g} to {high:.3g}, so it is not normalised")

    def _check_objects(self, size: tuple[int, ...], target: dict[str, Any]) -> None:
        objects = len(target["labels"])
        if self.shorter_side not in (None, min(size)):
            raise RuntimeError(
                f"an image has size {size}, and its shorter side should be {self.shorter_side}"
            )
        _expect("an image's boxes", [target["boxes"]], [(objects, 4)])
        if self.masks:
            _expect("an image's masks", [target["masks"]], [(objects, *size)], "torch.uint8")


def _expect(what: str, tensors: Any, shapes: list[tuple[int, ...]], dtype: str = "torch.float32") -> None:
    found = [(tuple(tensor.shape), str(tensor.dtype)) for tensor in tensors]
    wanted = [(shape, dtype) for shape in shapes]
    if found != wanted:
        raise RuntimeError(f"{what}: expected {wanted}, got {found}")


RECIPES = {
    "jitter": Recipe("crop, flip and ColorJitter", needs_pillow=True),
    "randaug": Recipe("crop, flip, RandAugment and RandomErasing"),
    "timm": Recipe("create_transform, with RandAugment and erasing", bicubic=True, needs_pillow=True),
    "simclr": Recipe("two views with jitter, grey and blur", views=(View(224, blur=0.5),) * 2),
    "dino": Recipe(
        "ten views with jitter, grey, blur and solarize",
        views=(
            View(224, (0.4, 1.0), blur=1.0),
            View(224, (0.4, 1.0), blur=0.1, solarize=0.2),
            *[View(96, (0.05, 0.4), blur=0.5)] * 8,
        ),
        jitter=(0.4, 0.4, 0.2, 0.1),
        bicubic=True,
        needs_pillow=True,
    ),
    "cifar": Recipe("32x32 stored raw, padded crop and flip", "cifar", batch=256, views=(View(32),)),
    "masks": Recipe("COCO with masks, Resize(800)", "coco", batch=8, views=(), masks=True, shorter_side=800),
    "ssd": Recipe("COCO, torchvision's SSD preset", "coco", batch=8, views=()),
}
