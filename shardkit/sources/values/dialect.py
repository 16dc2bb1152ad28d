"""The switches by which one set of rules reads every source of records."""

from typing import NamedTuple


class Dialect(NamedTuple):
    """The defaults are those of JSON files. To change a source's switch changes the shards that it gives."""

    text_cells: bool = False  # every value is text, as in CSV, and may spell a number
    whole_numbers_are_floats: bool = False  # they load as float32, if it holds them all
    decimal: str = ""  # the decimal mark, where the file shows it
    numbers_may_be_missing: bool = False  # a column with gaps is then a list with None in it, not a fault
    converts_as_python: bool = False  # text and floats are whatever str() and float() give
    label_numbers_keep_values: bool = False  # whatever the gaps between them, and "10" is a name
    float_labels_are_numbers: bool = False  # a label of 2.0 or True makes an ordinary field, not a class
    allows_impossible_boxes: bool = False  # the writer then clips or drops them, and counts them
    adds_size_to_corner: bool = False  # cxcywh gives x2 as x1 + w, not cx + w / 2, which rounds otherwise


CSV = Dialect(text_cells=True, whole_numbers_are_floats=True)
DATA_FRAME = Dialect(whole_numbers_are_floats=True)
JSON = Dialect()
LABELLING_TOOL = Dialect(numbers_may_be_missing=True)  # COCO, Pascal VOC, YOLO and LabelMe
PYTHON = Dialect(
    converts_as_python=True,
    label_numbers_keep_values=True,
    float_labels_are_numbers=True,
    allows_impossible_boxes=True,
    adds_size_to_corner=True,
)
