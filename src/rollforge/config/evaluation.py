"""The settings of `eval` for a language model, and of `score`, `env check` and `env play`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from rollforge.config.base import (
    Count,
    JsonObject,
    MutableOnResume,
    NonNegative,
    PathString,
    define_setting,
)
from rollforge.config.rollout import EnvSettings, RolloutSettings, TaskRows, TaskSettings
from rollforge.utils.network import validate_endpoint_url


class EvalSettings(RolloutSettings):
    """The settings of `eval` for a local language model or an endpoint."""

    command = "eval"

    samples: Annotated[Count, MutableOnResume] = define_setting(1, "Number of episodes per task.")
    limit: Annotated[Count | None, MutableOnResume] = define_setting(
        None, "Evaluate only the first N tasks of each source."
    )
    max_new_tokens: Count = define_setting(
        1024, "Maximum number of tokens in a completion. Longer completions are truncated."
    )
    temperature: NonNegative = define_setting(1.0, "The sampling temperature. 0 is greedy.")
    concurrency: Annotated[Count | None, MutableOnResume] = define_setting(
        None, "Maximum number of concurrent episodes. Default: 32 for an endpoint, 256 for a local model."
    )
    base_url: Annotated[str | None, MutableOnResume, AfterValidator(validate_endpoint_url)] = define_setting(
        None, "An OpenAI-compatible endpoint, such as http://localhost:8000/v1. model is then the served model name."
    )
    api: Literal["chat", "responses", "messages"] = define_setting(
        "chat", "The endpoint's API: chat (Chat Completions), responses or messages (Anthropic's)."
    )
    extra_body: JsonObject = define_setting(
        {}, 'Extra fields for every request body, such as {"reasoning_effort": "low"}. A null removes a field.'
    )

    @model_validator(mode="after")
    def _validate_endpoint_settings(self) -> Self:
        for name in ("chat_template", "max_prompt_tokens", "processor_kwargs"):
            if self.base_url and getattr(self, name) not in (None, {}):
                raise ValueError(f"{name} needs a local model, since an endpoint does its own tokenization")
        if self.base_url and self.max_thinking_tokens:
            raise ValueError("max_thinking_tokens needs a local model. Give an endpoint's own field in extra_body")
        if not self.base_url and (self.extra_body or self.api != "chat"):
            raise ValueError("extra_body and api are for an endpoint, and need base_url")
        if self.api == "responses" and self.stop:
            raise ValueError("the Responses API has no stop strings")
        return self


class ScoreSettings(EnvSettings):
    """The settings of `score`, which computes new rewards for stored episodes."""

    out: PathString | None = define_setting(
        None, "A new run directory for the scored episodes. Default: they are not saved."
    )
    concurrency: Count = define_setting(32, "Maximum number of concurrent episodes.")
    quiet: bool = define_setting(False, "Suppress progress output.")


class CheckSettings(EnvSettings, TaskSettings):
    """The settings of `env check` and `env play`."""

    tasks: TaskRows = define_setting(None, "A file or directory of tasks. Default: the environment's tasks.")
    task: str | None = define_setting(None, "The id of a single task to run. Default: the first tasks.")
    limit: Count | None = define_setting(None, "Number of tasks to check. Default: 5, or all terminal tasks.")
