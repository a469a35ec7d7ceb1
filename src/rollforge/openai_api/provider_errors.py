"""Parses the error responses of OpenAI-compatible providers, and classifies their causes."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

import orjson

from rollforge.errors import EpisodeError

_RETRYABLE_CLIENT_STATUSES = (408, 409, 425, 429)
# For an error inside an HTTP 200 response whose `code` is a name. The first match applies.
_STATUS_BY_ERROR_NAME = {
    "insufficient_quota|billing": 402,
    "rate_limit|resource_exhausted": 429,
    "api_key|authentication": 401,
    "permission": 403,
    "model_not_found": 404,
    "invalid|unsupported|policy|filter|context|mismatch|bad_?request": 400,
}
_CONTEXT_OVERFLOW = re.compile(
    r"context.(length|window|size|limit)|(prompt|input) (is )?too long|input token count|range of input length"
    r"|maximum (prompt|model|allowed input) length|model token limit|reduce the length of the messages"
    r"|`inputs` tokens \+ `max_new_tokens`",
    re.IGNORECASE,
)
_MODERATION = re.compile(
    r"moderation|flagged|guardrail|content.?(policy|filter)|policy.violation|usage guidelines", re.IGNORECASE
)
# Groq, Ollama, llama.cpp and `rollforge serve model` return an error when they reject what the model sampled.
_INVALID_OUTPUT = re.compile(
    r"tool_use_failed|(json_validate|output_parse|output_validation)_failed|error parsing tool call"
    r"|failed to parse (tool call arguments|input at pos)",
    re.IGNORECASE,
)
_QUOTA = re.compile(r"insufficient.(quota|credit|balance)|credit balance|billing.hard.limit", re.IGNORECASE)
_INVALID_SETTING = re.compile(
    r"model[^\"]{0,80}(not found|not exist|is unknown|is invalid)|(invalid|unknown|valid).model|api.key"
    r"|unsupported.(parameter|value)|cannot find field|unrecognized request argument|deprecated for this model",
    re.IGNORECASE,
)
_UNSUPPORTED = re.compile(
    r"unsupported|(not|n't) (support|allowed|permitted)|deprecated|unrecognized|unknown (name|parameter|field)"
    r"|extra_forbidden|only (be set to )?1(\.0)?\b(?!\.\d)|only [\d.]+ is allowed|please remove",
    re.IGNORECASE,
)
_FIXED_VALUE = re.compile(r"only (\d+(?:\.\d+)?) is allowed")
_TOKEN_LIMIT = re.compile(r"max_(completion_|output_|new_)?tokens")
_OUTPUT_TOKENS = re.compile(rf"{_TOKEN_LIMIT.pattern}|completion|output", re.IGNORECASE)
# As OpenAI, DeepSeek, Anthropic, Groq and vLLM state the largest token limit.
_MAX_OUTPUT_TOKENS = re.compile(
    r"(?:supports at most |\[1, ?|\d > (?=\d+, which is the maximum)|less than or equal to `?"
    r"|cannot be greater than [a-z_=]+=)(\d+)"
)
_CONTEXT_TOKENS = re.compile(r"(?:context length (?:is|of)|`max_new_tokens` must be <=|\d \+ \d+ >) (\d+)")
_PROMPT_TOKENS = re.compile(
    r"(?:\(|has |contains |Given: |limit: )(\d+) "
    r"(?:in the messages|in your prompt|input tokens|`inputs` tokens|\+ \d+ >)"
)
_PER_TASK_PARAMETER = re.compile(r"messages|input|prompt|tool|function")
_DESCRIPTIVE_KEYS = ("message", "msg", "detail", "code", "type", "status", "loc", "error", "metadata", "raw")


class BadRequestError(EpisodeError):
    """The endpoint rejected the content of one request."""


class ContentFilterError(BadRequestError):
    """The endpoint's content policy blocked a request or its response."""


class InvalidOutputError(BadRequestError):
    """The endpoint rejected the model's output, such as a tool call that it cannot parse."""


@dataclass(frozen=True)
class ProviderError:
    """An error response. `description` excludes the fields in which providers echo the request."""

    status: int
    description: str
    parameter: str | None = None

    @property
    def is_invalid_output(self) -> bool:
        """Whether the model's output is the cause. Test this first, since `description` may quote that output."""
        return bool(_INVALID_OUTPUT.search(self.description))

    @property
    def is_moderation(self) -> bool:
        """Whether the provider's content policy blocked the request."""
        return self.status in (400, 403) and bool(_MODERATION.search(self.description))

    @property
    def is_context_overflow(self) -> bool:
        """Whether the request exceeds the model's context length."""
        return not self.is_retryable and bool(_CONTEXT_OVERFLOW.search(self.description))

    @property
    def mentions_output_tokens(self) -> bool:
        """Whether `description` refers to the token limit or the completion."""
        return bool(_OUTPUT_TOKENS.search(self.description))

    @property
    def is_invalid_token_limit(self) -> bool:
        """Whether the provider rejected the request's token limit."""
        return self.status in (400, 422) and bool(_TOKEN_LIMIT.search(self.parameter or self.description))

    @property
    def is_quota_exhausted(self) -> bool:
        """Whether the account has no credit left."""
        return self.status == 402 or (self.status < 500 and bool(_QUOTA.search(self.description)))

    @property
    def is_retryable(self) -> bool:
        """Whether `status` indicates a transient error."""
        return self.status >= 500 or self.status in _RETRYABLE_CLIENT_STATUSES

    @property
    def is_invalid_setting(self) -> bool:
        """Whether the cause is the URL, the model or a parameter, so that every other request would fail too."""
        if self.status < 400 or self.status in (404, 405):
            return True
        if self.parameter and not _PER_TASK_PARAMETER.match(self.parameter):
            return True
        return bool(_INVALID_SETTING.search(self.description))

    def parse_max_output_tokens(self) -> int | None:
        """Return the model's largest token limit, if the error states it."""
        match = _MAX_OUTPUT_TOKENS.search(self.description) if self.is_invalid_token_limit else None
        return int(match[1]) if match else None

    def parse_remaining_context(self) -> int | None:
        """Return the context length minus the prompt length, if the error states both."""
        context = _CONTEXT_TOKENS.search(self.description)
        prompt = _PROMPT_TOKENS.search(self.description)
        return int(context[1]) - int(prompt[1]) if context and prompt else None

    def parse_fixed_temperature(self) -> float:
        """Return the only temperature that the model supports. It is 1 unless the error states another."""
        match = _FIXED_VALUE.search(self.description)
        return float(match[1]) if match else 1.0

    def is_unsupported(self, name: str) -> bool:
        """Return whether the model does not support the request field `name`. An out-of-range value returns False."""
        if self.status not in (400, 422) or not _UNSUPPORTED.search(self.description):
            return False
        return bool(re.search(rf"\b{name}\b", self.parameter or self.description))


def parse_error(status: int, body: Any) -> ProviderError | None:
    """Return the error in a decoded response, or None on success. Under HTTP 200, the body supplies the status."""
    if isinstance(body, list) and body:  # Gemini wraps its error in an array
        body = body[0]
    error = _find_error(body)
    if status == 200 and not error:
        return None
    error = error or body
    fields = error if isinstance(error, dict) else {}
    if status == 200:
        status = _get_embedded_status(fields)
    parameter = fields.get("param")
    return ProviderError(status, _describe_error(error), parameter if isinstance(parameter, str) else None)


def _find_error(body: Any) -> Any:
    match body:
        case {"error": error} if error:
            return error
        case {"choices": [{"error": error}, *_]}:
            return error
        case {"object": "error"}:
            return body
    return None


def _get_embedded_status(error: Mapping[str, Any]) -> int:
    codes = [str(error.get(key)) for key in ("code", "status", "type")]
    for code in codes:
        if re.fullmatch(r"[45]\d\d", code):
            return int(code)
    for pattern, status in _STATUS_BY_ERROR_NAME.items():
        if re.search(pattern, " ".join(codes), re.IGNORECASE):
            return status
    return 502


def _describe_error(error: Any) -> str:
    if isinstance(error, list):
        return " ".join(map(_describe_error, error))
    if not isinstance(error, dict):
        return str(error)
    parts = [_describe_error(error[key]) for key in _DESCRIPTIVE_KEYS if error.get(key)]
    if "flagged_input" in error:  # OpenRouter's moderation metadata
        parts.append("flagged")
    return " ".join(parts)


def decode_error_body(content: bytes) -> Any:
    """Return the body's JSON value, or its text if it is not JSON."""
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        return content.decode(errors="replace")


def parse_retry_delay(headers: Mapping[str, str], content: bytes) -> float:
    """Return the seconds to wait from `retry-after-ms`, `Retry-After` or Gemini's `retryDelay`, or else 0."""
    for name, units_per_second in (("retry-after-ms", 1000), ("Retry-After", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(delay := float(headers[name])):
                return max(0.0, delay / units_per_second)
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["Retry-After"]).timestamp() - time.time())
    match = re.search(rb'"retryDelay":\s*"(\d+(?:\.\d+)?)s"', content)
    return float(match[1]) if match else 0.0
