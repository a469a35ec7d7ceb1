"""Adapts requests to a model's capabilities, which are inferred from its endpoint's error responses."""

from collections.abc import Collection
from dataclasses import dataclass, field

from rollforge.errors import InputError
from rollforge.openai_api.provider_errors import ProviderError
from rollforge.openai_api.response_parser import Json
from rollforge.utils.log import log_warning

TOKEN_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_ALTERNATIVE_LIMIT_FIELD = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_OPTIONAL_PARAMETERS = ("temperature", "seed", "stop")
_OPTIONAL_MESSAGE_FIELDS = ("reasoning_content", "reasoning")  # some providers return these but reject them as input


@dataclass
class ModelCapabilities:
    """The detected capabilities of one model at one endpoint, shared by all requests to that model."""

    unsupported_fields: set[str] = field(default_factory=set)
    max_output_tokens: int | None = None
    fixed_temperature: float = 1.0  # applies if temperature is unsupported
    supports_prefill: bool = False
    reported_notices: set[str] = field(default_factory=set)


class AdaptiveRequest:
    """A request whose payload is rebuilt after each avoidable provider error. `required_fields` never change.

    With `requires_temperature`, InputError is raised if the model's fixed temperature is not the requested one.
    """

    def __init__(
        self,
        request: Json,
        required_fields: Collection[str],
        capabilities: ModelCapabilities,
        requires_temperature: bool,
        requires_token_limit: bool = False,
    ) -> None:
        self._requires_token_limit = requires_token_limit
        self._request = dict(request)
        self._requires_temperature = requires_temperature
        self._capabilities = capabilities
        self._adaptable_fields = request.keys() - set(required_fields)
        self._limit_field = next((name for name in TOKEN_LIMIT_FIELDS if name in self._adaptable_fields), None)
        self._is_fitted_to_context = False
        self.ignored_settings: set[str] = set()  # settings that affect results but are not applied
        self.payload = self._build_payload()

    def adapt_to_error(self, error: ProviderError) -> bool:
        """Rebuild `payload` so that it avoids `error`. Return False if no change can."""
        if error.is_context_overflow:
            self._fit_limit_to_context(error)
        elif max_output_tokens := error.parse_max_output_tokens():
            self._capabilities.max_output_tokens = max_output_tokens
        else:
            rejected_fields = set(filter(error.is_unsupported, self._list_optional_fields()))
            self._capabilities.unsupported_fields |= rejected_fields
            if "temperature" in rejected_fields:
                self._capabilities.fixed_temperature = error.parse_fixed_temperature()
        previous_payload = self.payload
        self.payload = self._build_payload()
        return self.payload != previous_payload

    def _list_optional_fields(self) -> list[str]:
        parameters = self._adaptable_fields.intersection([*_OPTIONAL_PARAMETERS, *_ALTERNATIVE_LIMIT_FIELD])
        messages = self.payload.get("messages", ())
        message_fields = [name for name in _OPTIONAL_MESSAGE_FIELDS if any(name in message for message in messages)]
        return [*(parameters & self.payload.keys()), *message_fields]

    def _fit_limit_to_context(self, error: ProviderError) -> None:
        """Lower the token limit to the context length minus the prompt length, as for a local model."""
        if self._limit_field not in self._request or not error.mentions_output_tokens:
            return
        remaining_tokens = None if self._is_fitted_to_context else error.parse_remaining_context()
        self._is_fitted_to_context = True
        if remaining_tokens is None or remaining_tokens >= self._request[self._limit_field]:
            if not self._requires_token_limit:
                del self._request[self._limit_field]  # the server's default is the rest of the context
        elif remaining_tokens > 0:
            self._request[self._limit_field] = remaining_tokens

    def _build_payload(self) -> Json:
        payload = dict(self._request)
        unsupported = self._capabilities.unsupported_fields
        max_output_tokens = self._capabilities.max_output_tokens
        if self._limit_field and max_output_tokens and payload.get(self._limit_field, 0) > max_output_tokens:
            payload[self._limit_field] = max_output_tokens
            self._report_ignored_setting(
                "max_new_tokens", f"writes at most {max_output_tokens} tokens, so max_new_tokens is lowered"
            )
        for name in unsupported & self._adaptable_fields & payload.keys():
            value = payload.pop(name)
            if name in _ALTERNATIVE_LIMIT_FIELD:
                payload[_ALTERNATIVE_LIMIT_FIELD[name]] = value
            elif name == "seed" or (name == "temperature" and value != self._capabilities.fixed_temperature):
                if name == "temperature" and self._requires_temperature:
                    raise InputError(
                        f"The endpoint's model {self._request.get('model')} does not support temperature={value:g}. "
                        "Omit --temperature to sample at the model's default."
                    )
                self._report_ignored_setting(name, f"does not support {name}, so the model's default applies")
        if "messages" in payload and (removed := unsupported.intersection(_OPTIONAL_MESSAGE_FIELDS)):
            payload["messages"] = [
                {key: value for key, value in message.items() if key not in removed} for message in payload["messages"]
            ]
        return payload

    def _report_ignored_setting(self, setting_name: str, notice: str) -> None:
        """Add `setting_name` to `ignored_settings`, and print `notice` once per model."""
        self.ignored_settings.add(setting_name)
        if notice not in self._capabilities.reported_notices:
            self._capabilities.reported_notices.add(notice)
            log_warning(f"The endpoint's model {self._request.get('model')} {notice}.")
