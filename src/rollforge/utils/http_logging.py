"""The logger for aiohttp servers. The default one logs a malformed request's bytes, including any credential."""

import logging

from aiohttp.http import HttpProcessingError


def get_http_logger() -> logging.Logger:
    """Return the `logger` for an AppRunner. For a malformed request, it logs only the type of the error."""
    logger = logging.getLogger("rollforge.http")
    logger.addFilter(_remove_request_bytes)
    return logger


def _remove_request_bytes(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError):
        record.msg = f"Rejected a malformed HTTP request ({type(error).__name__})."
        record.args = ()
        record.exc_info = None
    return True
