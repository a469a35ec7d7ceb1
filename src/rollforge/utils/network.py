"""Validates URLs and network addresses in settings."""

import ipaddress
import re
from urllib.parse import urlsplit


def validate_url(url: str | None) -> str | None:
    """Return an HTTP(S) `url` with no trailing slash. Raise ValueError for another scheme, credentials or a query."""
    if url is None:
        return None
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("it should start with http:// or https://")
    if "@" in parts.netloc or parts.query:
        raise ValueError("it is recorded in the run, so it may contain no password or query; use api_key_env")
    return url.rstrip("/")


def validate_endpoint_url(url: str | None) -> str | None:
    """Return a model endpoint's URL with no trailing slash. The only query allowed is Azure's `api-version`."""
    if url is None:
        return None
    base_url, separator, query = url.partition("?")
    if separator and not re.fullmatch(r"api-version=[\w.-]+", query):
        raise ValueError("it is recorded in the run, so its only query parameter may be api-version; use api_key_env")
    return f"{validate_url(base_url)}{separator}{query}"


def validate_cluster_address(address: str | None) -> str | None:
    """Return a Ray cluster's `address`. Raise ValueError unless it is None, "auto" or HOST:PORT."""
    if address is not None and not re.fullmatch(r"auto|(\[[\w:]+\]|[\w.-]+):\d{1,5}", address):
        raise ValueError("it should be auto, or the head's HOST:PORT, such as 10.0.0.1:6379, with no ray:// or http://")
    return address


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
