"""Runs Albumentations pipelines with the loader's seed, and on the sample's annotations and pairs."""

import copy
import functools
import random
from typing import Any

import numpy as np
import torch
from PIL import Image

from shardkit.errors import OptionError
from shardkit.fields.objects import keep_objects, settle_objects
from shardkit.transforms import keypoints
from shardkit.transforms.forms import Form, Work, as_tensors, in_form, pixels_of, size_of, to_tensor
from shardkit.transforms.steps import Step

_BOX_LIMITS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")


def is_albumentations(value: Any) -> bool:
    bases = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__)
    return any(
        base in (("albumentations", "BaseCompose"), ("albumentations", "BasicTransform")) for base in bases
    )


def reseed(pipeline: Any) -> None:
    """It has generators of its own, which would otherwise start alike in every worker and every epoch."""
    if hasattr(pipeline, "set_random_state"):  # Older versions draw from the global generators.
        seed = random.getrandbits(64)
        pipeline.set_random_state(np.random.default_rng(seed), random.Random(seed))


class Albumentations(Step):
    """A pipeline that stands in the transform by itself, or is called by a user's class."""

    def run(self, work: Work) -> None:
        image = in_form(work.image, Form.TENSOR) if work.free else work.image
        if isinstance(image, torch.Tensor):
            image = np.ascontiguousarray(pixels_of(image))
        work.image, work.free = np.array(image) if isinstance(image, Image.Image) else image, False
        if self._annotations.within(work):
            self._with_annotations(work)
        else:
            reseed(self._for_images)
            work.image = self._for_images(image=work.image)["image"]

    def _with_annotations(self, work: Work) -> None:
        sample, per_object = work.sample, self._annotations.per_object
        settle_objects(sample, per_object, *size_of(work.image))
        boxes = sample.get("boxes", np.zeros((0, 4), np.float32))
        inputs = {"bboxes": np.column_stack([boxes, np.arange(len(boxes), dtype=np.float32)])}
        inputs |= {name: sample[name].numpy() for name in ("mask", "masks") if len(sample.get(name, ()))}
        pairs = {name: f"pair{at}" for at, name in enumerate(self._annotations.pairs)}
        for name, key in pairs.items():
            inputs[key] = _pair(name, sample[name], size_of(work.image))
        if pairs and not self._for_annotations.additional_targets:
            kinds = {key: "mask" if inputs[key].ndim == 2 else "image" for key in pairs.values()}
            self._for_annotations.add_targets(kinds)
        reseed(self._for_annotations)
        self._work = work
        try:
            outputs = self._for_annotations(image=work.image, **inputs)
        finally:
            del self._work
        work.image = outputs["image"]
        sample.update(
            {
                name: (to_tensor if inputs[key].ndim == 2 else as_tensors)(outputs[key])
                for name, key in pairs.items()
            }
        )
        if "mask" in inputs:
            sample["mask"] = to_tensor(outputs["mask"])
        if "masks" in inputs:
            sample["masks"] = torch.stack([to_tensor(mask) for mask in outputs["masks"]])
        elif "masks" in sample:
            sample["masks"] = sample["masks"].new_empty((0, *size_of(work.image)))
        if "boxes" in sample:
            moved = np.asarray(outputs["bboxes"], np.float32).reshape(-1, 5)
            numbers, kept = moved[:, 4].astype(int), np.zeros(len(boxes), bool)
            boxes[numbers], kept[numbers] = moved[:, :4], True
            sample["boxes"] = torch.from_numpy(boxes)
            keep_objects(sample, per_object, kept)

    @functools.cached_property
    def _for_images(self) -> Any:
        """A pipeline that was made for boxes refuses to run without them."""
        return self._composed(None) if getattr(self._step, "processors", None) else self._step

    @functools.cached_property
    def _for_annotations(self) -> Any:
        import albumentations

        own = getattr(getattr(self._step, "processors", {}).get("bboxes"), "params", None)
        limits = {name: getattr(own, name) for name in _BOX_LIMITS if hasattr(own, name)}
        pipeline = self._composed(albumentations.BboxParams("pascal_voc", **limits))
        for step in _leaves(pipeline) if "keypoints" in self._annotations.moved else ():
            if isinstance(step, albumentations.DualTransform):
                step.apply_with_params = functools.partial(self._with_keypoints, step.apply_with_params)
        return pipeline

    def _with_keypoints(self, apply: Any, params: Any, **data: Any) -> Any:
        """Step by step, since a pipeline would neither swap sides nor hide a point that a border brings back."""
        xy = keypoints.with_probes(self._work, size_of(data["image"]))
        # Its own columns for depth, angle and scale come first. The number shows which points a distortion lost.
        data = apply(params, **data, keypoints=np.column_stack((xy, np.zeros((len(xy), 3)), range(len(xy)))))
        found, moved = np.asarray(data.pop("keypoints")).reshape(-1, 6), np.full_like(xy, np.nan)
        if len(set(found[:, 5])) < len(found):
            raise OptionError("it repeats keypoints, as padding by reflection does. Pad with a constant")
        moved[found[:, 5].astype(int)] = found[:, :2]
        keypoints.take_back(self._work, moved, size_of(data["image"]), self._annotations.flip)
        return data

    def _composed(self, box_params: Any) -> Any:
        import albumentations

        step = copy.deepcopy(self._step)
        steps, chance = (
            (step.transforms, step.p) if isinstance(step, albumentations.Compose) else ([step], 1.0)
        )
        return albumentations.Compose(steps, bbox_params=box_params, p=chance)


def _leaves(step: Any) -> list[Any]:
    inner = getattr(step, "transforms", None)
    return (
        [step] if inner is None else list(dict.fromkeys(leaf for child in inner for leaf in _leaves(child)))
    )


def _pair(name: str, pair: torch.Tensor, size: tuple[int, int]) -> Any:
    if size_of(pair) != size:
        raise OptionError(
            f'the pair "{name}" is not of its image\'s size, which Albumentations needs. Use v2 steps'
        )
    return np.ascontiguousarray(pair.permute(1, 2, 0) if pair.ndim == 3 else pair)
