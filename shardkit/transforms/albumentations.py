"""Seeds Albumentations pipelines for each sample, wherever they are called, and hands them its annotations."""

import copy
import functools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from shardkit.errors import OptionError
from shardkit.fields.objects import keep_objects
from shardkit.transforms import keypoints
from shardkit.transforms.recording import Function, Trail, active, running, size_of, trail_of
from shardkit.transforms.work import Work, as_array, channels_first, to_tensor

_BOX_LIMITS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")
_TARGETS = {"bboxes", "mask", "masks", "keypoints"}


def rows() -> Iterator[tuple[Any, str, Function]]:
    """For the table of hooks."""
    import albumentations

    kinds = [albumentations.BaseCompose, albumentations.BasicTransform]
    for kind in kinds:
        kinds += kind.__subclasses__()
    for kind in dict.fromkeys(kinds):
        for name in ("__call__", "set_random_seed", "set_random_state"):
            if name in vars(kind):
                yield kind, name, _calling if name == "__call__" else _noting_seeds


def _noting_seeds(real: Function) -> Function:
    """A step that seeds its own pipeline gets the draws that it asked for."""

    @functools.wraps(real)
    def hook(pipeline: Any, *args: Any, **kwargs: Any) -> None:
        seeding, active.seeding = active.seeding, None
        try:
            real(pipeline, *args, **kwargs)
        finally:
            active.seeding = seeding
        if seeding and any(value is not None for value in (*args, *kwargs.values())):
            seeding[1].append(pipeline)

    return hook


def _calling(real: Function) -> Function:
    @functools.wraps(real)
    def hook(pipeline: Any, *args: Any, **data: Any) -> Any:
        if (seeding := active.seeding) is None:
            return real(pipeline, *args, **data)
        bare = len(args) == 1 and not data  # It stands in the transform by itself.
        image = args[0] if bare else data.get("image")
        takes_them = (run := active.run) and run.start and run.hand_over and _TARGETS.isdisjoint(data)
        trail = _trail_of_array(image) if takes_them and (bare or not args) else None
        if bare:
            args, data = (), {"image": as_array(image)}
        active.seeding = None
        try:
            _seed(pipeline, *seeding)
            if run and run.hand_over and trail:
                outputs = run.hand_over(pipeline, trail, data)
            else:
                with running(None):
                    # One that was made for boxes refuses to run without them.
                    plain = bare and getattr(pipeline, "processors", None)
                    outputs = _composed(pipeline, None)(**data) if plain else real(pipeline, *args, **data)
        finally:
            active.seeding = seeding
        return outputs["image"] if bare else outputs

    return hook


def _trail_of_array(image: Any) -> Trail | None:
    run = active.run
    assert run is not None
    trail = trail_of(image)
    if trail is None and run.shown and np.array_equal(np.squeeze(image), np.squeeze(run.shown[0])):
        trail = run.shown[1]
    return trail if trail and trail[0] is run.start else None


def _seed(pipeline: Any, seed: int, seeded: list[Any]) -> None:
    """Its own generators would start alike in every worker and epoch. Older versions use the global ones."""
    if hasattr(pipeline, "set_random_state") and not any(pipeline is other for other in seeded):
        seeded.append(pipeline)
        pipeline.set_random_state(
            np.random.default_rng([seed, len(seeded)]), random.Random(seed + len(seeded))
        )


def with_annotations(
    pipeline: Any, data: dict[str, Any], work: Work, per_object: Sequence[str], pairs: Sequence[str]
) -> dict[str, Any]:
    """Run a copy of the pipeline on `data` and on the sample's annotations, and return what it makes of `data`."""
    import albumentations

    sample, size = work.sample, size_of(data["image"])
    boxes = sample["boxes"].numpy().copy() if "boxes" in sample else np.zeros((0, 4), np.float32)
    inputs = {"bboxes": np.column_stack([boxes, np.arange(len(boxes), dtype=np.float32)])}
    inputs |= {name: sample[name].numpy() for name in ("mask", "masks") if len(sample.get(name, ()))}
    own = getattr(getattr(pipeline, "processors", {}).get("bboxes"), "params", None)
    limits = {name: getattr(own, name) for name in _BOX_LIMITS if hasattr(own, name)}
    composed = _composed(pipeline, albumentations.BboxParams("pascal_voc", **limits))
    keys = {name: f"pair{at}" for at, name in enumerate(pairs)}
    for name, key in keys.items():
        if size_of(sample[name]) != size:
            raise OptionError(
                f'the pair "{name}" is not of its image\'s size, which Albumentations needs. Use v2 steps'
            )
        inputs[key] = as_array(sample[name])
        usual = "mask" if getattr(sample[name], "ndim", 3) == 2 else "image"
        composed.add_targets({key: pipeline._additional_targets.get(name, usual)})
    for step in _leaves(composed) if "keypoints" in sample else ():
        if isinstance(step, albumentations.DualTransform):
            step.apply_with_params = functools.partial(_with_keypoints, work, step.apply_with_params)
    outputs: dict[str, Any] = composed(**data, **inputs)
    moved = {key: outputs.pop(key) for key in inputs}
    for name, key in keys.items():
        pair = to_tensor(moved[key]) if getattr(sample[name], "ndim", 3) == 2 else moved[key]
        as_mask = isinstance(outputs["image"], torch.Tensor) and size_of(pair) != size_of(outputs["image"])
        sample[name] = channels_first(pair.numpy()) if as_mask else pair  # ToTensorV2 leaves a mask's axes.
    if "mask" in inputs:
        sample["mask"] = to_tensor(moved["mask"])
    if "masks" in inputs:
        sample["masks"] = torch.stack([to_tensor(mask) for mask in moved["masks"]])
    elif "masks" in sample:
        sample["masks"] = sample["masks"].new_empty((0, *size_of(outputs["image"])))
    if "boxes" in sample:
        left = np.asarray(moved["bboxes"], np.float32).reshape(-1, 5)
        numbers, kept = left[:, 4].astype(int), np.zeros(len(boxes), bool)
        boxes[numbers], kept[numbers] = left[:, :4], True
        sample["boxes"] = torch.from_numpy(boxes)
        keep_objects(sample, per_object, kept)
    return outputs


def _with_keypoints(work: Work, apply: Any, params: Any, **data: Any) -> Any:
    """Step by step, since a pipeline would neither swap sides nor hide a point that a border brings back."""
    xy = keypoints.with_probes(work, size_of(data["image"]))
    # Its own columns for depth, angle and scale come first. The number shows which points a distortion lost.
    data = apply(params, **data, keypoints=np.column_stack((xy, np.zeros((len(xy), 3)), range(len(xy)))))
    found, moved = np.asarray(data.pop("keypoints")).reshape(-1, 6), np.full_like(xy, np.nan)
    if len(set(found[:, 5])) < len(found):
        raise OptionError("it repeats keypoints, as padding by reflection does. Pad with a constant")
    moved[found[:, 5].astype(int)] = found[:, :2]
    keypoints.take_back(work, moved, size_of(data["image"]))
    return data


def _composed(pipeline: Any, box_params: Any) -> Any:
    """A pipeline with the same steps and generators, for these boxes. The user's own is not changed."""
    import albumentations

    own = _copied(pipeline)
    if isinstance(own, albumentations.ReplayCompose):
        composed = albumentations.ReplayCompose(own.transforms, box_params, p=own.p, save_key=own.save_key)
    elif isinstance(own, albumentations.Compose):
        composed = albumentations.Compose(own.transforms, box_params, p=own.p)
        composed.save_applied_params = getattr(own, "save_applied_params", False)
    else:
        composed = albumentations.Compose([own], box_params)
    composed.add_targets(own._additional_targets)
    if hasattr(own, "py_random"):
        composed.set_random_state(own.random_generator, own.py_random)
    return composed


def _copied(step: Any) -> Any:
    """Deep enough for what composing changes. A step may also hold many reference images."""
    own = copy.copy(step)
    vars(own).update({name: value.copy() for name, value in vars(step).items() if type(value) in (dict, set)})
    if hasattr(step, "transforms"):
        own.transforms = [_copied(child) for child in step.transforms]
    return own


def _leaves(step: Any) -> list[Any]:
    return (
        [leaf for child in step.transforms for leaf in _leaves(child)]
        if hasattr(step, "transforms")
        else [step]
    )
