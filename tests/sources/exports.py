"""Small datasets on disk, and short ways to look at what is read from them."""

import functools
import io
import json

import numpy as np
from PIL import Image

HEIGHT, WIDTH = 48, 64


@functools.cache
def _encoded(kind):
    data = io.BytesIO()
    Image.new("RGB", (WIDTH, HEIGHT), (90, 140, 60)).save(data, kind)
    return data.getvalue()


def make(root, images="", files=None):
    """`images` are paths, as a list or with spaces between. Of `files`, arrays become PNGs, and dicts JSON."""
    names = images.split() if isinstance(images, str) else images
    pictures = {name: _encoded("PNG" if name.endswith(".png") else "JPEG") for name in names}
    for name, content in (pictures | (files or {})).items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            content = Image.fromarray(content)
        if isinstance(content, Image.Image):
            content.save(path)
        else:
            content = content if isinstance(content, str | bytes) else json.dumps(content)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def column(source, name, split=""):
    """A field by file name, with classes as their names."""
    assert source.problems == []
    found = {sample.filename: sample.values[name] for sample in source.splits[split]}
    if name == "label":
        return {file: source.classes[label] for file, label in found.items()}
    if name == "labels":
        return {file: [source.classes[label] for label in labels] for file, labels in found.items()}
    return found


def names(source):
    return {split: [sample.filename for sample in samples] for split, samples in source.splits.items()}


def notes(source):
    return "\n".join(source.notes)


def problems(source):
    return [f"{where}: {cause}" for where, cause in source.problems]


def coco(files, categories=("cat", "dog"), **annotation):
    """One object of the last category on each file."""
    return {
        "images": [{"id": i, "file_name": f, "height": HEIGHT, "width": WIDTH} for i, f in enumerate(files)],
        "categories": [{"id": 3 * i + 1, "name": name} for i, name in enumerate(categories)],
        "annotations": [
            {"id": 100 + i, "image_id": i, "category_id": 3 * len(categories) - 2, "bbox": [1, 2, 10, 20]}
            | annotation
            for i in range(len(files))
        ],
    }


def voc(*objects, filename="old.jpg"):
    parts = [
        f"<object><name>{name}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax>"
        f"<ymax>{y2}</ymax></bndbox></object>"
        for name, x1, y1, x2, y2 in objects
    ]
    return f"<annotation><filename>{filename}</filename>{''.join(parts)}</annotation>"


def ids(*values, dtype=np.uint8):
    """A mask of upright stripes."""
    return np.resize(np.array(values, dtype), (HEIGHT, WIDTH))
