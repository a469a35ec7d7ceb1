"""The settings of a language model's episodes: tasks, prompts, environments and sampling."""

import os
import re
from collections.abc import Callable
from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from rollforge.config.base import (
    Count,
    JsonObject,
    LocalFile,
    MutableOnResume,
    NonNegative,
    PathString,
    Positive,
    Settings,
    coerce_path,
    define_setting,
    ensure_list,
    parse_json_object,
)
from rollforge.config.job import JobSettings, SeedSettings
from rollforge.config.python_rows import coerce_task_rows
from rollforge.utils.secrets import register_secret

TaskRows = Annotated[PathString | list[dict[str, Any]] | None, BeforeValidator(coerce_task_rows)]
WeightSchedule = Annotated[dict[Annotated[int, Field(ge=0)], NonNegative], Field(min_length=1)]


def _validate_weight(weight: object) -> object:
    """Validate `weight` as the one type that it resembles, since a union would report an error for each type."""
    if weight is None:
        return None
    weight_type = WeightSchedule if isinstance(weight, dict) else Positive
    try:
        return TypeAdapter(weight_type, config={"allow_inf_nan": False}).validate_python(weight)
    except ValidationError:
        raise ValueError("it should be a number greater than 0, or weights by step, such as {1: 3, 100: 0}") from None


def _validate_api_key_variable(name: str | None) -> str | None:
    """Require that the environment variable `name` is set, and register its value as a secret."""
    if name is not None:
        if not os.environ.get(name, "").strip():
            raise ValueError("it should be the name of an environment variable that is set")
        register_secret(os.environ[name])
    return name


class TaskSettings(Settings):
    """The settings that convert a data set row to chat messages."""

    columns: Annotated[dict[str, str], BeforeValidator(parse_json_object)] = define_setting(
        {},
        'Maps fields to columns, such as {"prompt": "question"}. A dotted path selects a nested value, and "" ignores '
        "the field.",
    )
    system_prompt: str | None = define_setting(None, "A system message for the tasks that have none.")
    prompt_template: str | None = define_setting(
        None, "A template for the last user message. {prompt} and any other {field} are replaced by the row's values."
    )


class PromptSettings(TaskSettings):
    """The settings that convert chat messages to token ids."""

    model: Annotated[PathString, LocalFile] = define_setting(
        ..., "A Hugging Face Hub id, optionally with @REVISION, or the directory of a model, an adapter or a run."
    )
    chat_template: Annotated[str | None, LocalFile, BeforeValidator(coerce_path)] = define_setting(
        None, "A Jinja file or string that overrides the model's chat template."
    )
    chat_template_kwargs: JsonObject = define_setting(
        {}, 'Variables for the chat template, such as {"enable_thinking": false}.'
    )
    processor_kwargs: JsonObject = define_setting(
        {}, 'Options for a vision-language model\'s image processor, such as {"do_image_splitting": false}.'
    )
    template_date: date | None = define_setting(
        None, "The current date for the chat template. Default: the run's start date."
    )
    max_prompt_tokens: Count | None = define_setting(
        None,
        "Longer prompts are skipped and counted. Default: the longest prompt that leaves context for a completion.",
    )


class EnvEntry(Settings):
    """One environment of a mixture. Its string form is ENVIRONMENT or ENVIRONMENT=WEIGHT.

    `weight` is a number, or a schedule that maps steps to weights.
    """

    env: PathString | Callable[..., Any]
    weight: Annotated[Positive | WeightSchedule | None, PlainValidator(_validate_weight)] = None
    tasks: TaskRows = None
    args: JsonObject = Field({})
    name: str | None = None

    def to_short_form(self) -> object:
        """Return `env` if no other field is set, and otherwise None."""
        has_options = self.args or any(option is not None for option in (self.weight, self.tasks, self.name))
        return None if has_options else self.env

    @model_validator(mode="before")
    @classmethod
    def _parse_short_form(cls, value: object) -> object:
        if isinstance(value, str) and (match := re.fullmatch(r"(.+)=([\d.]+)", value)):
            return {"env": match[1], "weight": match[2]}
        return value if isinstance(value, dict | cls) else {"env": value}


class EnvSettings(SeedSettings):
    """The settings that select the environments and limit an episode's turns and time."""

    env: Annotated[list[EnvEntry], Field(min_length=1), BeforeValidator(ensure_list), LocalFile] = define_setting(
        ...,
        "A built-in or installed environment; a class or reward function as file.py:name or package.module:name; "
        "nemo_gym:SERVER; or a server's http:// URL. Repeat the flag for a mixture, with weights as NAME=2.",
    )
    env_args: JsonObject = define_setting(
        {}, 'Arguments for the environment, such as {"grading_mode": "lenient_boxed"}.'
    )
    max_turns: Count = define_setting(
        10, "Maximum number of model turns in an episode. At the limit, the episode ends and is scored."
    )
    env_timeout: Annotated[Positive, MutableOnResume] = define_setting(
        600.0, "Timeout in seconds for the total time of an episode's tools and reward. The episode fails after it."
    )
    retries: Annotated[int, MutableOnResume] = define_setting(
        2, "Maximum number of retries of an episode whose environment raised an exception.", ge=0
    )
    api_key_env: Annotated[str | None, MutableOnResume, AfterValidator(_validate_api_key_variable)] = define_setting(
        None, "The environment variable with the endpoint's API key. Default: OPENAI_API_KEY, for OpenAI only."
    )
    request_timeout: Annotated[Positive, MutableOnResume] = define_setting(
        600.0, "Timeout in seconds for a request to an endpoint, after which the request is retried."
    )


class SamplingSettings(Settings):
    """The settings that limit a completion and truncate its distribution."""

    max_new_tokens: Count = define_setting(
        256, "Maximum number of tokens in a completion. Longer completions are truncated."
    )
    max_thinking_tokens: Count | None = define_setting(
        None, "If a completion is still reasoning after this many tokens, close its reasoning so that it answers."
    )
    top_p: Annotated[Positive, Field(le=1)] = define_setting(
        1.0, "Sample from the fewest most likely tokens whose probabilities sum to this. It applies after top_k."
    )
    top_k: int = define_setting(0, "Sample from this many most likely tokens. 0 keeps all.", ge=0)
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(ensure_list)] = define_setting(
        [], "A stop string, which ends a completion like the model's stop tokens. Repeat the flag for several."
    )

    @property
    def is_truncated(self) -> bool:
        """Whether top_p or top_k excludes any token."""
        return self.top_p < 1 or self.top_k > 0

    @model_validator(mode="after")
    def _validate_thinking_limit(self) -> Self:
        if self.max_thinking_tokens and self.max_thinking_tokens >= self.max_new_tokens:
            raise ValueError(
                f"max_thinking_tokens is {self.max_thinking_tokens}, but should be less than max_new_tokens, which is "
                f"{self.max_new_tokens} and includes the reasoning"
            )
        return self


class RolloutSettings(SamplingSettings, JobSettings, EnvSettings, PromptSettings):
    """The rollout settings that training and evaluation share."""

    tasks: Annotated[TaskRows, LocalFile, MutableOnResume] = define_setting(
        None,
        "A JSONL, JSON, CSV or Parquet file, hf:NAME[:CONFIG]:SPLIT, or a directory of Harbor tasks. Default: the "
        "environment's tasks.",
    )
    precision: Annotated[Literal["auto", "float32", "bfloat16"], MutableOnResume] = define_setting(
        "auto", "auto is bfloat16 on a GPU that supports it, and otherwise float32. Trained weights are always float32."
    )
    cache_gib: Annotated[Positive | None, MutableOnResume] = define_setting(
        None, "Maximum size of the sampler's KV cache in GiB. Default: 2 on a CPU, up to 80% of free memory on CUDA."
    )
    serve_port: Annotated[int | None, MutableOnResume] = define_setting(
        None,
        "Serve the policy on this port during the run, as `serve model` does. 0 selects a free port.",
        ge=0,
        le=65535,
    )
    serve_args: Annotated[JsonObject, MutableOnResume] = define_setting(
        {}, 'host, allow_network, tls_cert, tls_key and max_requests for serve_port, such as {"host": "0.0.0.0"}.'
    )

    @property
    def cache_bytes(self) -> int | None:
        """`cache_gib` in bytes, or None if it is not set."""
        return int(self.cache_gib * 2**30) if self.cache_gib else None
