"""Local disks and object stores behind one interface, `Folder`, which `open_folder` returns."""

import os
from collections.abc import Mapping
from typing import Any

from shardkit.errors import OptionError, ShardkitError
from shardkit.storage.folder import Folder
from shardkit.storage.local import LocalFolder
from shardkit.storage.urls import REMOTE_SCHEMES, local_path, redact


def open_folder(location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> Folder:
    """The folder at a path or URL. Nothing is read yet, but a remote one looks up its credentials."""
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise OptionError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    if (path := local_path(location)) is not None:
        return LocalFolder(path)
    url = str(location)
    if url.partition("://")[0].lower() not in REMOTE_SCHEMES:
        raise OptionError(
            f"Cannot open {redact(url)}: a URL starts with s3://, gs://, az://, https:// or file://."
        )
    try:
        from shardkit.storage.remote.folder import RemoteFolder

        return RemoteFolder(url, storage_options or {})
    except ModuleNotFoundError as error:
        if error.name not in ("obstore", "boto3", "botocore"):
            raise
        raise ShardkitError(f'{redact(url)} needs {error.name}. Run: pip install "shardkit[s3]"') from None
