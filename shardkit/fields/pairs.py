"""A pair is a further image of a sample. Its sides are a whole multiple of the image's."""

from typing import NamedTuple

from shardkit.images.view import Moves, Padding, UpsideDown, View, Warp


class Paired(NamedTuple):
    """A pair as a record holds it."""

    image: memoryview | bytes  # still encoded
    seek: memoryview | bytes = b""  # empty where there is no seek index


def multiple_of(pair: tuple[int, ...], image: tuple[int, ...]) -> int:
    """How many times as high and as wide as its image a pair is, or 0 if that is no one whole number."""
    times = pair[0] // image[0]
    return times if (times * image[0], times * image[1]) == (pair[0], pair[1]) else 0


def size_fault(name: str, pair: tuple[int, ...], image: tuple[int, ...]) -> str:
    fix = "Make the smaller one the image" if multiple_of(image, pair) else "Crop or resize one of them"
    return (
        f'its pair "{name}" is {pair[0]}x{pair[1]}, which is no whole multiple of the image\'s '
        f"{image[0]}x{image[1]}. {fix}"
    )


def scaled(moves: Moves, times: int) -> Moves:
    """The matching moves for an image that is this many times as large."""
    if times == 1:
        return moves
    larger: Moves = []
    for move in moves:
        if isinstance(move, Padding):
            larger.append(Padding._make((*(times * side for side in move[:4]), move.border)))
        elif isinstance(move, UpsideDown):
            larger.append(UpsideDown(times * move.out_height, times * move.out_width))
        elif isinstance(move, Warp):
            factors = (1, 1, times, 1, 1, times, 1 / times, 1 / times)
            matrix = tuple(number * factor for number, factor in zip(move.matrix, factors))
            larger.append(Warp(times * move.out_height, times * move.out_width, matrix))
        else:
            larger.append(View._make(value if type(value) is bool else times * value for value in move))
    return larger
