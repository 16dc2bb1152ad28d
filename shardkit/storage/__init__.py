"""Disks, object stores and web servers behind one interface, `Folder`, which `open_folder` returns."""

import os
from collections.abc import Mapping
from typing import Any

from shardkit.errors import OptionError, ShardkitError
from shardkit.storage.folder import Folder
from shardkit.storage.local import LocalFolder
from shardkit.storage.options import options_for
from shardkit.storage.urls import REMOTE_SCHEMES, is_web, local_path, redact, scheme_of


def open_folder(location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> Folder:
    """The folder at a path or URL. Nothing is read yet, but a remote one looks up its credentials."""
    scheme = scheme_of(location)
    options = options_for(scheme, storage_options)
    if (path := local_path(location)) is not None:
        return LocalFolder(path)
    url = str(location)
    if scheme not in REMOTE_SCHEMES:
        raise OptionError(
            f"Cannot open {redact(url)}: a URL starts with s3://, gs://, az://, hf://, https:// or file://."
        )
    try:
        if scheme == "hf":
            from shardkit.storage.remote.hub import HubFolder

            return HubFolder(url, options)
        if is_web(url):
            from shardkit.storage.remote.web import WebFolder

            return WebFolder(url, options)
        from shardkit.storage.remote.folder import RemoteFolder

        return RemoteFolder(url, options)
    except ImportError as error:  # The package is missing, or too old.
        package = str(error.name).partition(".")[0]
        if package not in ("obstore", "boto3", "botocore", "requests", "urllib3", "huggingface_hub"):
            raise
        install = f'pip install "shardkit[{"hub" if scheme == "hf" else "s3"}]"'
        raise ShardkitError(f"{redact(url)} needs a recent {package}. Run: {install}") from None
