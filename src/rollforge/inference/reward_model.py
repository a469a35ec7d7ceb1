"""Scores conversations with a trained reward model, either from any reward function or as a built-in environment."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from rollforge.config.rollout import PromptSettings
from rollforge.data.conversations import Conversation
from rollforge.data.fields import Fields
from rollforge.data.messages import parse_messages, parse_row_tools
from rollforge.errors import InputError, RewardError
from rollforge.recipes.prompt_defaults import get_training_settings
from rollforge.runs.adapter_paths import is_reward_model
from rollforge.runs.model_paths import resolve_model_source, verify_run_weights
from rollforge.types import Message, Row, ToolSchema


class RewardModel:
    """A loaded reward model. Call it with a conversation to get a score."""

    def __init__(self, model: str, device: str) -> None:
        from rollforge.chat.loading import load_renderer
        from rollforge.chat.loss_mask import ConversationTokenizer
        from rollforge.distributed.device import Device
        from rollforge.models.loading import load_frozen_model
        from rollforge.models.vision.loading import enable_images

        processor_kwargs = get_training_settings(model).get("processor_kwargs", {})
        renderer = load_renderer(PromptSettings(model=model, processor_kwargs=processor_kwargs))
        source = resolve_model_source(model)
        if not is_reward_model(source):
            raise InputError(f"model '{model}' is not a reward model. Train one with --algo reward_model.")
        verify_run_weights(model)
        self._tokenizer = ConversationTokenizer(renderer)
        self._max_tokens = renderer.context_tokens
        self._model = load_frozen_model(source, Device.select(device), head_seed=0)
        enable_images(self._model, source, processor_kwargs)

    def __call__(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> float:
        """Return the score of a conversation.

        Args:
            messages: Chat messages, ending with the assistant message to score.
            tools: The schemas of the tools that were available in the conversation.

        Returns:
            The output of the scalar head at the last token. Higher is better.

        Raises:
            RewardError: The conversation is longer than the model's context.
        """
        from rollforge.models.head import SCALAR_REDUCER
        from rollforge.models.logprobs import compute_token_logprobs

        sequence = self._tokenizer.tokenize_for_scoring(
            Conversation("", parse_messages(list(messages), "messages"), 0, list(tools))
        )
        token_count = len(sequence.token_ids) - 1  # the last token is a placeholder target
        if self._max_tokens and token_count > self._max_tokens:
            raise RewardError(
                f"The conversation has {token_count} tokens, but the reward model's context is {self._max_tokens}.",
                retry=False,
            )
        return float(compute_token_logprobs(self._model, [sequence], reducer=SCALAR_REDUCER))


def load_reward_model(model: str | Path, device: str = "auto") -> RewardModel:
    """Load a reward model, such as one trained with `algo="reward_model"`.

    The result is cached, so repeated calls load the model only once unless its directory has changed.

    Args:
        model: A run directory, a model directory or a Hugging Face Hub name.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Returns:
        A callable that maps a list of chat messages, and optionally tool schemas, to a float score.

    Raises:
        InputError: `model` cannot be loaded or is not a sequence classifier, or `device` does not exist.
    """
    path = Path(model).expanduser()
    modified_time_ns = max(
        (candidate.stat().st_mtime_ns for candidate in (path, path / "model") if candidate.exists()), default=0
    )
    return _load_cached_reward_model(str(path.resolve() if modified_time_ns else model), device, modified_time_ns)


@cache
def _load_cached_reward_model(model: str, device: str, _modified_time_ns: int) -> RewardModel:
    """Load the model. `_modified_time_ns` only serves as part of the cache key."""
    return RewardModel(model, device)


class ScoredByModel:
    """The `reward_model` environment: it scores each conversation with the reward model `env_args["model"]`."""

    def __init__(self, task: Row, model: str | None = None, device: str = "auto") -> None:
        self.score = _load_from_env_args(model, device)
        self.tools = parse_row_tools(Fields(task), "the task")

    @staticmethod
    def prepare(row: Row, model: str | None = None, device: str = "auto") -> None:
        """Load the reward model, so that an invalid `model` is reported before sampling starts."""
        _load_from_env_args(model, device)

    def reward(self, reply: str, messages: list[Message]) -> float:
        """Return the reward model's score for `messages`."""
        return self.score(messages, self.tools)


def _load_from_env_args(model: Any, device: str) -> RewardModel:
    if not isinstance(model, str | Path):
        raise InputError("""reward_model needs a model, as in --env-args '{"model": "runs/reward_model"}'.""")
    return load_reward_model(model, device)
