"""From a URL to its `Location`, or to the reason why it cannot work."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import inspect
import pkgutil
import re
import runpy
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from engines.errors import ConfigError
from engines.storage.location import Location
from engines.storage.remote.any_fsspec import FsspecClient, FsspecLocation
from engines.storage.remote.azure import AzureClient
from engines.storage.remote.blobs import BlobClient, BlobLocation
from engines.storage.remote.credentials import public_url
from engines.storage.remote.gcs import GcsClient
from engines.storage.remote.requests import Address
from engines.storage.remote.s3 import S3Location
from engines.storage.remote.s3_client import S3Client
from engines.storage.remote.server import Server

_S3 = ("s3", "s3a")
_INSTALL = {
    **dict.fromkeys(_S3, "'zero-ckpt[s3]'"),
    **dict.fromkeys(("gs", "gcs"), "'zero-ckpt[gcs]'"),
    **dict.fromkeys(("az", "abfs", "abfss"), "'zero-ckpt[azure]'"),
    **dict.fromkeys(("sftp", "ssh"), "'fsspec[sftp]'"),
    **{name: f"'fsspec[{name}]'" for name in ("hdfs", "oci", "smb", "http")},
}
_CLIENTS: dict[str, type[BlobClient]] = {"gcsfs": GcsClient, "adlfs": AzureClient}
"""By the package of the fsspec driver that they take their settings from."""
_CACHES = ("blockcache", "cached", "filecache", "simplecache")


def open_url(url: str, storage_options: Mapping[str, Any] | None = None) -> Location:
    url = re.sub(r"^[\w+.-]+(?=://)", lambda scheme: scheme[0].lower(), url)
    shown, options = public_url(url), dict(storage_options or {})
    protocols = [link.partition("://")[0] for link in shown.split("::") if re.match(r"\w+(://|$)", link)]
    protocols = protocols or [shown.partition("://")[0]]
    drivers = {protocol: _driver(protocol, shown) for protocol in protocols}
    folder = re.sub(r"(?<=[^:/])/+$", "", shown)
    if len(protocols) == 1 and protocols[0] in _S3:
        s3 = Server(url, _s3_login(url, shown) | options, name="s3", make_client=S3Client)
        _ = s3.client  # Bad options are refused now, and not in the first save.
        return S3Location(s3, Address(shown.partition("://")[2].rstrip("/"), folder))
    host = url if "::" in url else re.sub(r"(://[^/]*)[^@?]*$", r"\1", url)
    if len(protocols) == 1 and (client := _CLIENTS.get(drivers[protocols[0]].__module__.partition(".")[0])):
        blobs: Server[BlobClient] = Server(url, options, name=host, make_client=client)
        return BlobLocation(blobs, Address(blobs.client.path_of(url, shown), folder))
    only_here = functools.partial(_why_only_here, drivers)
    server = Server(url, options, name=host, make_client=FsspecClient, only_here=only_here)
    return FsspecLocation(server, Address(server.client.path_of(url), folder))


def _why_only_here(drivers: Mapping[str, type]) -> str | None:
    if "memory" in drivers:
        return "it exists in this process only. Choose an engine without a writer process, or a real folder."
    for protocol, driver in drivers.items():
        if not _is_installed(protocol, driver):
            return (
                f"its fsspec driver, {driver.__qualname__}, was registered in this process only. Install it "
                f'with an entry point named {protocol} in the group "fsspec.specs", or choose an engine '
                "without a writer process, such as pinned."
            )
    return None


@functools.cache
def _is_installed(protocol: str, driver: type) -> bool:
    """Whether a new process would get this driver for the protocol."""
    from fsspec import get_filesystem_class

    named = [entry.value for entry in importlib.metadata.entry_points(group="fsspec.specs", name=protocol)]
    # Registering changes fsspec's table in place, so the one that it ships is read anew.
    shipped = runpy.run_path(inspect.getfile(get_filesystem_class))["known_implementations"]
    named = named or ([shipped[protocol]["class"]] if protocol in shipped else [])
    with contextlib.suppress(ImportError):
        return any(pkgutil.resolve_name(name) is driver for name in named)
    return False


def _driver(protocol: str, shown: str) -> type:
    import difflib

    import fsspec

    if protocol in _CACHES:
        raise ConfigError(
            f"{shown} goes through a cache, which would hide other ranks' files and later saves. "
            f"Leave out {protocol}::."
        )
    try:
        driver: type = fsspec.get_filesystem_class(protocol)
        if protocol in _S3:
            import s3fs  # noqa: F401
    except ImportError as error:
        advice = f"pip install {_INSTALL[protocol]}" if protocol in _INSTALL else str(error)
        raise ConfigError(
            f"{shown} needs the fsspec driver for {protocol}, which is missing: {advice}"
        ) from error
    except ValueError:
        close = difflib.get_close_matches(protocol, fsspec.available_protocols(), 1)
        advice = f"Did you mean {close[0]}://?" if close else "Install the package that provides it."
        raise ConfigError(
            f"{shown} has the protocol {protocol}, which fsspec does not know. {advice}"
        ) from None
    return driver


def _s3_login(url: str, shown: str) -> dict[str, str]:
    """The options for `s3://KEY:SECRET@bucket`, a form that s3fs would take for a bucket's name."""
    rest = shown.partition("://")[2]
    if not rest.partition("/")[0] or not url.endswith(rest):
        raise ConfigError(f"{shown} must have the form s3://BUCKET/PREFIX. Settings go in storage_options.")
    user = url.partition("://")[2].removesuffix(rest).removesuffix("@")
    key, _, secret = user.partition(":")
    if user and not secret:
        raise ConfigError(f"{shown} was given with a user and no secret. Put both in storage_options.")
    return {"key": unquote(key), "secret": unquote(secret)} if user else {}
