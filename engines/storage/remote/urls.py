"""From a URL to its `Location`, or to the reason why it cannot work."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from engines.errors import ConfigError
from engines.storage.location import Location
from engines.storage.remote.any_fsspec import FsspecClient, FsspecLocation
from engines.storage.remote.credentials import public_url
from engines.storage.remote.requests import Address
from engines.storage.remote.s3 import S3Location
from engines.storage.remote.s3_client import S3Client
from engines.storage.remote.server import Server

_S3 = ("s3", "s3a")
_INSTALL = {
    **dict.fromkeys(_S3, "'zero-ckpt[s3]'"),
    **dict.fromkeys(("gs", "gcs"), "'fsspec[gcs]'"),
    **dict.fromkeys(("az", "abfs"), "'fsspec[abfs]'"),
    **dict.fromkeys(("sftp", "ssh"), "'fsspec[sftp]'"),
    **{name: f"'fsspec[{name}]'" for name in ("hdfs", "oci", "smb", "http")},
}
_CACHES = ("blockcache", "cached", "filecache", "simplecache")


def open_url(url: str, storage_options: Mapping[str, Any] | None = None) -> Location:
    url = re.sub(r"^[\w+.-]+(?=://)", lambda scheme: scheme[0].lower(), url)
    shown, options = public_url(url), dict(storage_options or {})
    protocols = [link.partition("://")[0] for link in shown.split("::") if re.match(r"\w+(://|$)", link)]
    protocols = protocols or [shown.partition("://")[0]]
    for protocol in protocols:
        _check_driver(protocol, shown)
    folder = re.sub(r"(?<=[^:/])/+$", "", shown)
    if len(protocols) == 1 and protocols[0] in _S3:
        s3 = Server(url, _s3_login(url, shown) | options, name="s3", make_client=S3Client)
        _ = s3.client  # Bad options are refused now, and not in the first save.
        return S3Location(s3, Address(shown.partition("://")[2].rstrip("/"), folder))
    host = url if "::" in url else re.sub(r"(://[^/]*)[^@?]*$", r"\1", url)
    server = Server(url, options, name=host, make_client=FsspecClient, in_this_process="memory" in protocols)
    return FsspecLocation(server, Address(server.client.path_of(url), folder))


def _check_driver(protocol: str, shown: str) -> None:
    import difflib

    import fsspec

    if protocol in _CACHES:
        raise ConfigError(
            f"{shown} goes through a cache, which would hide other ranks' files and later saves. "
            f"Leave out {protocol}::."
        )
    try:
        fsspec.get_filesystem_class(protocol)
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
