"""Pickles remote folders for the loader's own coordinator, which must read just as this process would.

An ordinary pickle of a folder holds no secret. This one does, so it goes only through memory to that child.
"""

import io
import os
import pickle
from collections.abc import Mapping
from typing import Any

import cloudpickle


class Opening:
    """How a remote folder was opened. It and its children share one connection, and so will their copies."""

    def __init__(self, kind: type, url: str, options: Mapping[str, Any]) -> None:
        self.kind, self.url, self.options, self.environment = kind, url, dict(options), dict(os.environ)
        self._folder: Any = None

    def folder(self) -> Any:
        if self._folder is None:
            now = dict(os.environ)
            _set_environment(self.environment)
            try:
                self._folder = self.kind(self.url, self.options)
            finally:
                _set_environment(now)
        return self._folder


class _Pickler(cloudpickle.Pickler):
    """An option may be a function of the script's, such as one that gives credentials."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(opening := getattr(value, "__dict__", {}).get("opening"), Opening):
            return _reopened, (opening, value.learned())
        return super().reducer_override(value)


def pickled_with_access(value: Any) -> bytes:
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def _reopened(opening: Opening, learned: dict[str, Any]) -> Any:
    return opening.folder().knowing(learned)


def _set_environment(variables: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)
