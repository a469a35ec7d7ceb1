"""POSTs JSON to a model endpoint. Transient errors are retried, and permanent errors stop the run.

The API key is sent only to that endpoint.
"""

import os
import re
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import orjson

from rollforge.errors import EpisodeError, InputError, RecoverableError
from rollforge.openai_api.capabilities import AdaptiveRequest, ModelCapabilities
from rollforge.openai_api.provider_errors import (
    BadRequestError,
    ContentFilterError,
    InvalidOutputError,
    ProviderError,
    decode_error_body,
    parse_error,
    parse_retry_delay,
)
from rollforge.utils.aio import get_loop_resource
from rollforge.utils.network import is_loopback
from rollforge.utils.retries import call_with_retries, compute_backoff
from rollforge.utils.secrets import redact_secrets

MAX_ATTEMPTS = 12
_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 10.0
_MAX_RESPONSE_BYTES = 64 << 20
_MAX_INITIAL_CONNECT_ATTEMPTS = 4  # for a server that has never responded
_MAX_CONSECUTIVE_FAILURES = 32  # calls that exhausted their retries
_OPENAI_HOST = "api.openai.com"
_KEY_VARIABLES_BY_HOST = {_OPENAI_HOST: "OPENAI_API_KEY", "api.anthropic.com": "ANTHROPIC_API_KEY"}
_ANTHROPIC_VERSION = "2023-06-01"
_AZURE_DOMAINS = (".azure.com", ".azure.us", ".azure.cn", ".azure-api.net")


class ContextOverflowError(EpisodeError):
    """The messages exceed the model's context length."""


class QuotaError(InputError, RecoverableError):
    """The account has no credit left. The run saves its progress and stops."""


class _AttemptError(Exception):
    """A retryable failure. `retry_delay` is the delay in seconds that the server requested."""

    def __init__(
        self, cause: str, retry_delay: float = 0.0, is_adapted: bool = False, is_unreachable: bool = False
    ) -> None:
        super().__init__(cause)
        self.retry_delay = retry_delay
        self.is_adapted = is_adapted  # the request was changed to avoid this error
        self.is_unreachable = is_unreachable  # the connection failed, and the server has never responded


def read_api_key(base_url: str, variable: str | None) -> str | None:
    """Return the key in the environment variable `variable`. Only OpenAI's and Anthropic's hosts have a default."""
    if variable is None:
        default_variable = _KEY_VARIABLES_BY_HOST.get(urlsplit(base_url).hostname or "")
        return read_header_variable(default_variable) or None if default_variable else None
    if not (key := read_header_variable(variable)):
        # Echo `variable` only if it looks like a variable name, in case the user passed the key itself.
        name_suffix = f" ({variable})" if re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable) else ""
        raise InputError(f"api_key_env{name_suffix} should name an environment variable that is set and holds the key.")
    return key


def read_header_variable(variable: str) -> str:
    """Return a credential from the environment, or "". Raise InputError if it is not a valid header value."""
    value = os.environ.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"{variable} should be one line of ASCII, since it is sent in a header.")
    return value


def is_openai(base_url: str) -> bool:
    """Return whether `base_url` points to OpenAI's API host."""
    return urlsplit(base_url).hostname == _OPENAI_HOST


def _is_azure_url(base_url: str) -> bool:
    parts = urlsplit(base_url)
    return (parts.hostname or "").endswith(_AZURE_DOMAINS) or "api-version=" in parts.query


def get_token_limit_field(base_url: str) -> str:
    """Return the name of the Chat Completions token limit field for `base_url`.

    OpenAI's reasoning models reject `max_tokens`, and many other servers ignore `max_completion_tokens`.
    """
    return "max_completion_tokens" if is_openai(base_url) or _is_azure_url(base_url) else "max_tokens"


def _build_auth_headers(base_url: str, key: str | None) -> dict[str, str]:
    """Return the auth headers for `key`. Azure expects an API key in `api-key`, and an Entra JWT as a bearer token."""
    if not key:
        return {}
    if _is_azure_url(base_url) and not key.startswith("eyJ"):
        return {"Authorization": f"Bearer {key}", "api-key": key}
    return {"Authorization": f"Bearer {key}"}


class Endpoint:
    """An HTTP session for one endpoint. Create it on the running event loop.

    A call, including its retries, takes at most `3 * timeout + 60` seconds.
    """

    @classmethod
    def get_shared_instance(cls, base_url: str, key: str | None, timeout: float) -> "Endpoint":
        """Return the running event loop's shared instance for these arguments, so that connections are reused."""
        return get_loop_resource((base_url, key, timeout), lambda: cls(base_url, key, timeout))

    def __init__(self, base_url: str, key: str | None, timeout: float) -> None:
        self.base_url = base_url
        self._key = key
        self._timeout = timeout
        self.capabilities: defaultdict[str, ModelCapabilities] = defaultdict(ModelCapabilities)  # by model name
        self._has_responded = False
        self._consecutive_failures = 0
        parts = urlsplit(base_url)
        bypasses_proxy = is_loopback(parts.hostname or "") or proxy_bypass(parts.hostname or "")
        self._proxy = None if bypasses_proxy else getproxies().get(parts.scheme)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=30),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Content-Type": "application/json"} | _build_auth_headers(base_url, key),
        )

    async def close(self) -> None:
        """Close the HTTP session."""
        await self._session.close()

    def open_request(self, path: str, body: bytes) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """POST `body` to `path` once, and return the response's context manager without checking its status."""
        headers = None
        if path.endswith("/messages"):
            headers = {"anthropic-version": _ANTHROPIC_VERSION} | ({"x-api-key": self._key} if self._key else {})
        return self._session.post(
            self._build_url(path), data=body, headers=headers, allow_redirects=False, proxy=self._proxy
        )

    def _build_url(self, path: str) -> str:
        prefix, separator, query = self.base_url.partition("?")
        return f"{prefix}{path}{separator}{query}"

    async def post_json(self, path: str, request: AdaptiveRequest) -> Any:
        """POST `request` with retries and return the response's JSON. An adapted request is resent without backoff."""
        attempt_count = 0

        def get_delay(error: _AttemptError, attempt_number: int) -> float:
            nonlocal attempt_count
            attempt_count = attempt_number
            if error.is_unreachable and attempt_number >= _MAX_INITIAL_CONNECT_ATTEMPTS:
                raise InputError(f"{self.base_url} cannot be reached ({error}). Check base_url.") from None
            if error.is_adapted:
                return 0.0
            return error.retry_delay + compute_backoff(attempt_number, _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)

        post_once = partial(self._send_attempt, path, request)
        try:
            return await call_with_retries(post_once, _AttemptError, get_delay, MAX_ATTEMPTS, 2 * self._timeout + 60)
        except _AttemptError as error:
            cause = str(error)
        url = self._build_url(path)
        self._consecutive_failures += 1
        if self._consecutive_failures >= _MAX_CONSECUTIVE_FAILURES:
            raise RecoverableError(
                f"{url} has stopped answering ({cause}). When it is available, rerun the same command."
            )
        raise EpisodeError(f"{url} failed in all {attempt_count} attempts. Last error: {cause}", retry=False)

    async def _send_attempt(self, path: str, request: AdaptiveRequest) -> Any:
        """POST `request` and return the response's JSON. Raise _AttemptError if another attempt may succeed."""
        try:
            async with self.open_request(path, orjson.dumps(request.payload)) as response:
                content = await read_response_body(response)
            self._has_responded = True
            decoded = orjson.loads(content) if response.status == 200 else decode_error_body(content)
        except (aiohttp.ClientError, TimeoutError, orjson.JSONDecodeError) as error:
            cause = self.redact_text(f"{type(error).__name__}: {error}")
            is_unreachable = isinstance(error, aiohttp.ClientConnectorError) and not self._has_responded
            raise _AttemptError(cause, is_unreachable=is_unreachable) from None
        if not (provider_error := parse_error(response.status, decoded)):
            self._consecutive_failures = 0
            return decoded
        cause = f"HTTP {provider_error.status}: {self.redact_text(content.decode(errors='replace').strip())[:500]}"
        if provider_error.is_invalid_output:  # sampling again until it is valid would bias the score
            raise InvalidOutputError(cause, retry=False)
        if provider_error.status in (400, 422) and request.adapt_to_error(provider_error):
            raise _AttemptError(cause, is_adapted=True)
        _raise_permanent_error(provider_error, self._build_url(path), cause)
        raise _AttemptError(cause, parse_retry_delay(response.headers, content))

    def redact_text(self, text: str) -> str:
        """Return `text` without this endpoint's API key or any other secret."""
        return redact_key(text, self._key)


def redact_key(text: str, key: str | None) -> str:
    """Return a server's error text without `key`, which it may echo, or any other secret."""
    if key:
        text = text.replace(key.removeprefix("Bearer "), "[key]")
    return redact_secrets(text)


def _raise_permanent_error(error: ProviderError, url: str, cause: str) -> None:
    """Unless `error` is retryable, raise EpisodeError if it affects one request, or InputError if it affects all."""
    if error.is_moderation:
        raise ContentFilterError(f"{url} blocked the request by its content policy ({cause})", retry=False)
    if error.is_quota_exhausted:
        raise QuotaError(f"The account at {url} has no credit left ({cause}). Add credit, then repeat the command.")
    if error.is_retryable:
        return
    if error.status in (401, 403):
        raise InputError(f"{url} refused the key ({cause}). Name the key's variable with --api-key-env.")
    if error.is_context_overflow:
        raise ContextOverflowError(f"{url} returned {cause}", retry=False)
    if error.is_invalid_token_limit:
        raise InputError(f"{url} refused the token limit ({cause}). Change --max-new-tokens.")
    if error.is_invalid_setting:
        raise InputError(
            f"{url} returned {cause}. Check the model's name, the sampling settings and extra_body, and that base_url "
            "ends in a path such as /v1."
        )
    raise BadRequestError(f"{url} returned {cause}", retry=False)


async def read_response_body(response: aiohttp.ClientResponse) -> bytes:
    """Return the response body. Raise EpisodeError above `_MAX_RESPONSE_BYTES`."""
    return b"".join([chunk async for chunk in _iter_body_chunks(response)])


async def _iter_body_chunks(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    total_bytes = 0
    while chunk := await response.content.readany():
        if (total_bytes := total_bytes + len(chunk)) > _MAX_RESPONSE_BYTES:
            raise EpisodeError("The server's response is larger than the limit, 64 MiB.", retry=False)
        yield chunk


async def iter_sse_events(response: aiohttp.ClientResponse) -> AsyncGenerator[Any]:
    """Yield the JSON of each server-sent event.

    aiohttp's line reader is not used, because a prompt's token ids can exceed its line length limit.
    """
    partial_line = b""
    async for chunk in _iter_body_chunks(response):
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                yield orjson.loads(data)
