"""Reads a caption from a text file named after each image."""

from shardkit.errors import counted, some
from shardkit.sources.collected import Collected
from shardkit.sources.files.text import Fault, lines_of, read_text


def attach_captions(collected: Collected, files: list[str]) -> None:
    """Give the images that are already collected their `caption`. One with no file gets None."""
    by_image = {annotation.image: annotation for annotation in collected.annotations}
    for file in files:
        with collected.reading(file):
            if annotation := by_image.get(collected.matcher.find_beside(file)):
                if annotation.file:
                    raise Fault(f"{annotation.file} describes {annotation.image} too. Remove one.")
                annotation.file = file
                with collected.checking(annotation):
                    annotation.extra["caption"] = "\n".join(lines_of(read_text(file))).strip()
    if bare := [image for image, annotation in by_image.items() if not annotation.file]:
        collected.note(f"{counted(len(bare), 'image')} with no caption: {some(bare)}")
    collected.description += f", with {collected.describe_files(files, 'caption')}"
