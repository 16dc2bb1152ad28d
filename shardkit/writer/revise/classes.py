"""Gives the annotations' labels the dataset's numbers. New classes come last, so that no number changes."""

import re

from shardkit.errors import ShardkitError, some
from shardkit.sources.files.text import shown
from shardkit.sources.sample import Source
from shardkit.sources.values.classes import are_numbers, class_name

_WIDEST_GAP = 1000  # A number that lies further past the last class is a name, and not a place.


class GrowingClasses:
    def __init__(self, dataset: Source, wanted: list[str] | None) -> None:
        """`wanted` is the list of --classes."""
        self.names, self._dataset, self._wanted = list(dataset.classes), dataset, wanted or []
        self._places: dict[str, list[int]] = {}
        for at, name in enumerate(self.names):
            self._places.setdefault(class_name(name), []).append(at)

    def number(self, name: str) -> int:
        known, count = self._dataset.classes, len(self.names)
        if len(places := self._places.get(class_name(name), [])) > 1:
            raise ShardkitError(
                f"The dataset's classes {places} are all called {shown(name)}. Give the number."
            )
        if places:
            return places[0]
        if known and name not in self._wanted:
            if are_numbers([name]) and not are_numbers(known):
                return self._at(int(name))
            if alike := next((own for own in known if _plain(own) == _plain(name)), None):
                raise ShardkitError(
                    f"The annotations have the class {shown(name)}, and the dataset has {shown(alike)}. Spell "
                    "them alike, or list both in --classes."
                )
        keeps_value = known and are_numbers([name]) and self.names == list(map(str, range(count)))
        between = range(count, int(name)) if keeps_value and int(name) < count + _WIDEST_GAP else ()
        for added in (*map(str, between), name):
            self._places[class_name(added)] = [len(self.names)]
            self.names.append(added)
        return len(self.names) - 1

    def _at(self, number: int) -> int:
        """Among classes that have names, a number is a place in --classes, or else in the dataset's list."""
        names, ids = self._wanted or self._dataset.classes, self._dataset.category_ids
        has_other_ids = any(ids.get(name) not in (at, None) for at, name in enumerate(names))
        if not self._wanted and (has_other_ids or any(are_numbers([name]) for name in names)):
            raise ShardkitError(
                f"The label {number} could be a class's number, or an id or a name that the source had. Give "
                "the classes' names, or pass --classes with the list that the numbers count through."
            )
        if not 0 <= number < len(names):
            raise ShardkitError(
                f"The label {number} is no class: {some(names)} are numbered from 0 to {len(names) - 1}. Give "
                "a new class by its name."
            )
        return number if names == self._dataset.classes else self.number(names[number])


def _plain(name: str) -> str:
    return re.sub(r"[\s_]", "", name.casefold())
