"""Validation of the Host header, which protects loopback servers against DNS rebinding."""

import re

_LOCAL_OR_NUMERIC_HOST = re.compile(r"(localhost|[0-9]+(\.[0-9]+){3}|\[[0-9a-f:.]+\])(:[0-9]+)?", re.IGNORECASE)


def is_local_or_numeric(host: str) -> bool:
    """Return whether `host` is localhost or an IP address, with an optional port.

    Any other hostname is open to DNS rebinding, which would let a web page read the responses.
    """
    return _LOCAL_OR_NUMERIC_HOST.fullmatch(host) is not None
