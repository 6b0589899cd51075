"""Keeps credentials out of the URLs and messages that people see."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, unquote

HIDDEN = "***"

# A secret key may hold a slash, so with a password the user part runs to the last `@` of the URL.
_USER = re.compile(r"(?<=://)(?:[^/@:]*:(?!\d+/).*|[^/]*)@")
_QUERY = re.compile(r"\?[^/]*=.*")
# In these URLs the part before `@` names a container.
_CONTAINER = re.compile(r"(abfss?|wasbs?|az|oci)://[^/:@]*@")
_HARMLESS = re.compile(r"region(_name)?|endpoint(_url)?|host|protocol|.*_style|signature_version|mode")


def public_url(url: str) -> str:
    """`url` without its user, password and query. A plain path is returned as it is."""
    if "://" not in url:
        return url
    return "::".join(
        _QUERY.sub("", link if _CONTAINER.match(link) else _USER.sub("", link))
        for link in re.split(r"::(?=[\w+]+://)", url)
    )


def secrets_in(url: str, options: Mapping[str, object]) -> list[str]:
    """Every string that may be a credential, longest first. Unknown options are taken to be secret."""
    found = {*_url_secrets(url), *_option_secrets("", options)}
    found |= {form for secret in found for form in (unquote(secret), quote(secret, safe=""))}
    return sorted(filter(None, found), key=len, reverse=True)


def scrub(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        # A short one is hidden only where it stands alone, or no message would stay readable.
        pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(pattern, HIDDEN, text)
    # Keys from the environment are unknown here, but show up in signed requests under these names.
    return re.sub(
        r"(?i)\b((?:credential|signature|sig|token|accesskeyid|accountkey|upload_id)=)[^\s&,'\"]+",
        rf"\1{HIDDEN}",
        text,
    )


def _url_secrets(url: str) -> Iterator[str]:
    for link in re.split(r"::(?=[\w+]+://)", url):
        if not _CONTAINER.match(link) and (user := _USER.search(link)):
            yield from user[0][:-1].split(":", 1)
        if "://" in link and (query := _QUERY.search(link)):
            yield from (pair.partition("=")[2] for pair in query[0].split("&"))


def _option_secrets(key: str, value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _option_secrets(str(name), item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _option_secrets(key, item)
    elif isinstance(value, str):
        yield from _url_secrets(value) if _HARMLESS.fullmatch(key) else (value,)
