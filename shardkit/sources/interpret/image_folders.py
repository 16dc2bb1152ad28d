"""Lists the files of torchvision's ImageFolders, through any Subsets and ConcatDatasets around them."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class FolderFiles(NamedTuple):
    folders: list[Any]  # the ImageFolders
    files: list[tuple[Any, str, int]]  # each sample's ImageFolder, path and label

    @property
    def roots(self) -> list[Path]:
        return [Path(folder.root) for folder in self.folders]

    @property
    def agree(self) -> bool:
        return all(folder.classes == self.folders[0].classes for folder in self.folders)

    @property
    def classes(self) -> list[str]:
        """Each ImageFolder numbers its own classes, so folders that differ are joined by name."""
        lists = [folder.classes for folder in self.folders]
        return list(map(str, lists[0])) if self.agree else sorted(set().union(*lists))

    def rows(self) -> Iterator[dict[str, Any]]:
        top, agree = os.path.commonpath([os.path.abspath(root) for root in self.roots]), self.agree
        for folder, path, label in self.files:
            name = Path(os.path.relpath(path, top)).as_posix()
            yield {"image": path, "label": label if agree else folder.classes[label], "filename": name}


def files_of(source: Any) -> FolderFiles | None:
    """None unless the source gives its files' own pixels and labels, with no transform or loader of its own."""
    vision, data = sys.modules.get("torchvision.datasets.folder"), sys.modules.get("torch.utils.data")
    if vision is None or data is None:
        return None
    if type(source) is vision.ImageFolder:
        if source.loader is vision.default_loader and source.transform is source.target_transform is None:
            return FolderFiles([source], [(source, path, label) for path, label in source.samples])
    elif type(source) is data.Subset:
        if whole := files_of(source.dataset):
            return whole._replace(files=[whole.files[int(index)] for index in source.indices])
    elif type(source) is data.ConcatDataset:
        parts = [part for part in map(files_of, source.datasets) if part]
        if len(parts) == len(source.datasets):
            return FolderFiles([x for p in parts for x in p.folders], [x for p in parts for x in p.files])
    return None
