"""A policy that queries an OpenAI-compatible endpoint, for evaluation."""

from rollforge.chat.prefill import join_prefill
from rollforge.config.evaluation import EvalSettings
from rollforge.errors import RewardError
from rollforge.openai_api.client import ChatClient
from rollforge.openai_api.provider_errors import BadRequestError, InvalidOutputError
from rollforge.openai_api.transport import ContextOverflowError, read_api_key
from rollforge.rollout.policy import PolicyRequest
from rollforge.types import Message, SamplingParams, Turn
from rollforge.utils.seeds import derive_seed


class EndpointPolicy:
    """Generates turns with a `ChatClient`. The turns have text but no token ids, so they cannot be trained on."""

    def __init__(self, client: ChatClient, sends_seeds: bool = False) -> None:
        self._client = client
        self._sends_seeds = sends_seeds

    @property
    def ignored_settings(self) -> set[str]:
        """The sampling settings that were not applied, because the model does not support them."""
        return self._client.ignored_settings

    @classmethod
    def from_settings(cls, base_url: str, settings: EvalSettings, requires_temperature: bool) -> "EndpointPolicy":
        """Create the policy and its client for the endpoint at `base_url`."""
        template_options = (
            {"chat_template_kwargs": settings.chat_template_kwargs} if settings.chat_template_kwargs else {}
        )
        client = ChatClient(
            base_url,
            settings.model,
            read_api_key(base_url, settings.api_key_env),
            settings.request_timeout,
            SamplingParams(
                settings.max_new_tokens,
                settings.temperature,
                stop_strings=tuple(settings.stop),
                top_p=settings.top_p,
                top_k=settings.top_k,
            ),
            settings.api,
            template_options | settings.extra_body,
            requires_temperature=requires_temperature,
        )
        # Not by default: seeded requests are slower on vLLM, and can crash its CPU engine.
        return cls(client, sends_seeds="seed" in settings.model_fields_set)

    async def generate_turn(self, request: PolicyRequest) -> Turn | None:
        """Return the endpoint's completion, or None if a turn after the first exceeds the context length."""
        # One seed per turn, or a task's samples would be identical. Some providers take only 32-bit integers.
        seed = derive_seed(request.seed, len(request.previous_turns)) % 2**31 if self._sends_seeds else None
        try:
            return await self._client.generate_turn(
                join_prefill(request.messages, request.prefill_index),
                request.tools,
                request.overrides,
                seed=seed,
                earlier_turns=request.previous_turns,
                is_prefilled=request.prefill_index == len(request.messages) - 1,
            )
        except ContextOverflowError:
            if request.previous_turns:  # scored as truncated, as it would be on the built-in engine
                return None
            raise
        except InvalidOutputError as error:  # scored like a call that the built-in engine cannot parse
            return Turn({"role": "assistant", "content": "", "malformed_call": str(error)}, "stop")
        except BadRequestError as error:
            # Some servers reject a history that contains the model's invalid completion. Such an episode must count.
            if request.previous_turns and _is_invalid_completion(request.previous_turns[-1].message, request):
                raise RewardError(str(error), retry=False) from None
            raise


def _is_invalid_completion(message: Message, request: PolicyRequest) -> bool:
    """Return whether `message` is empty, or has a tool call that is malformed or names no tool of `request`."""
    tool_names = {tool["function"]["name"] for tool in request.tools}
    functions = [call["function"] for call in message.get("tool_calls", ())]
    if "malformed_call" in message or not (functions or message["content"].strip()):
        return True
    return any(isinstance(function["arguments"], str) or function["name"] not in tool_names for function in functions)
