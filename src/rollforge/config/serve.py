"""The settings of the `serve` commands."""

import copy
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, IPvAnyNetwork, model_validator

from rollforge.config.base import (
    Count,
    JsonObject,
    NonNegative,
    PathString,
    Positive,
    Settings,
    define_setting,
    ensure_list,
)
from rollforge.config.forwarded_env import ForwardedEnvSettings
from rollforge.config.rollout import EnvSettings, PromptSettings, RolloutSettings, SamplingSettings, TaskSettings
from rollforge.config.train import TrainSettings
from rollforge.config.vllm_limits import check_vllm_temperature
from rollforge.utils.network import validate_cluster_address, validate_endpoint_url, validate_url

TOKEN_VARIABLE = "ROLLFORGE_TOKEN"
MAX_BODY_BYTES = 16 << 20
READ_TIMEOUT_SECONDS = 60  # for a request body
# For a connection that has sent no complete request header. It exceeds the keep-alive timeout of clients and proxies.
IDLE_TIMEOUT_SECONDS = 120


class ServerSettings(Settings):
    """The network, access and shutdown settings that all HTTP servers share."""

    host: str = define_setting(
        "127.0.0.1",
        f"The address to listen on. A non-loopback address needs a token in {TOKEN_VARIABLE}, or allow_network.",
    )
    port: int = define_setting(8000, "The port to listen on. 0 selects a free port.", ge=0, le=65535)
    allow_network: Annotated[list[IPvAnyNetwork], BeforeValidator(ensure_list)] = define_setting(
        [], "Clients in this network, such as 10.0.0.0/24, need no token. Repeat the flag for several."
    )
    allow_host: Annotated[list[str], BeforeValidator(ensure_list)] = define_setting(
        [],
        "An additional host name that clients without a token may use for this server. Repeat the flag for several.",
    )
    tls_cert: PathString | None = define_setting(None, "A PEM certificate chain, to serve HTTPS.")
    tls_key: PathString | None = define_setting(None, "The private key of tls_cert, unless it is in the same file.")
    max_requests: Count = define_setting(
        16_384, "Maximum number of concurrent requests. Further requests get HTTP 429."
    )
    drain_seconds: Positive = define_setting(
        30.0, "Seconds to wait after SIGTERM for in-flight episodes and requests to finish."
    )


class ServeEnvSettings(ForwardedEnvSettings, ServerSettings, EnvSettings, TaskSettings):
    """The settings of `serve env`."""

    workers: Count = define_setting(
        1, "Number of server processes, which listen on consecutive ports starting at port.", le=256
    )
    env_workers: int = define_setting(
        0, "Number of Ray actors that run the sessions. At 0, they run in the server's process.", ge=0, le=4096
    )
    cluster: Annotated[str | None, AfterValidator(validate_cluster_address)] = define_setting(
        None, "A running Ray cluster for env_workers, as HOST:PORT or auto. Default: a private local Ray instance."
    )
    max_sessions: Count = define_setting(
        10_000, "Maximum number of open sessions per process. Further sessions get HTTP 429."
    )
    session_seconds: Positive = define_setting(
        3600.0, "Idle timeout of a session in seconds, after which it is closed."
    )
    base_url: Annotated[str | None, AfterValidator(validate_endpoint_url)] = define_setting(
        None, "An OpenAI-compatible endpoint. With base_url and model, /run runs complete episodes."
    )
    model: str | None = define_setting(None, "The served model name at base_url.")
    api: Literal["chat", "responses"] = define_setting(
        "chat", "The endpoint's API: chat (Chat Completions) or responses."
    )
    max_new_tokens: Count = define_setting(
        1024, "Maximum number of tokens in a completion in /run, unless the row sets a limit."
    )
    extra_body: JsonObject = define_setting(
        {}, 'Extra fields for requests to base_url, such as {"return_token_ids": true}.'
    )

    @model_validator(mode="after")
    def _validate_endpoint_and_workers(self) -> Self:
        if (self.base_url is None) != (self.model is None):
            raise ValueError("give base_url and model together")
        if self.cluster and not self.env_workers:
            raise ValueError("cluster needs env_workers, the number of actors to run there")
        if self.env_workers and self.workers > 1 and not self.cluster:
            raise ValueError("on one machine, give workers or env_workers, not both")
        if self.port + self.workers > 65536:
            raise ValueError("the workers' ports would exceed 65535")
        return self


def _copy_setting(settings_class: type[Settings], name: str) -> Any:
    """Return a copy of the field `name` of `settings_class`, with its default, description and validators."""
    return copy.copy(settings_class.model_fields[name])


class ServeModelSettings(SamplingSettings, ServerSettings):
    """The settings of `serve model`."""

    model: PathString = define_setting(
        ..., "A Hugging Face Hub id, a model directory or a run directory; with base_url, the served model name."
    )
    name: Annotated[str, Field(min_length=1)] | None = define_setting(
        None, "The model name that is served to clients. Default: model."
    )
    max_new_tokens: Count = define_setting(
        1024, "Maximum number of tokens in a completion, unless the request sets a limit."
    )
    temperature: NonNegative = define_setting(1.0, "The sampling temperature for requests that set none. 0 is greedy.")
    system_prompt: str | None = define_setting(None, "A system message for the requests that have none.")
    chat_template: str | None = _copy_setting(PromptSettings, "chat_template")
    chat_template_kwargs: dict[str, Any] = _copy_setting(PromptSettings, "chat_template_kwargs")
    processor_kwargs: dict[str, Any] = _copy_setting(PromptSettings, "processor_kwargs")
    device: str = _copy_setting(RolloutSettings, "device")
    precision: Literal["auto", "float32", "bfloat16"] = define_setting(
        "auto", "auto is bfloat16 on a GPU that supports it, and otherwise float32."
    )
    cache_gib: Positive | None = _copy_setting(RolloutSettings, "cache_gib")
    sampler: Literal["builtin", "vllm"] = _copy_setting(TrainSettings, "sampler")
    vllm_url: Annotated[str | None, AfterValidator(validate_url)] = define_setting(
        None, "A running vLLM server that serves this model. Default: a server is started."
    )
    vllm_path: PathString = _copy_setting(TrainSettings, "vllm_path")
    vllm_args: dict[str, Any] = _copy_setting(TrainSettings, "vllm_args")
    base_url: Annotated[str | None, AfterValidator(validate_endpoint_url)] = define_setting(
        None, "Proxy requests to this Chat Completions endpoint, such as http://localhost:8080/v1."
    )
    api_key_env: str | None = _copy_setting(EnvSettings, "api_key_env")
    request_timeout: Positive = define_setting(600.0, "Timeout in seconds for each request to base_url.")
    extra_body: JsonObject = define_setting(
        {}, 'Extra fields for requests to base_url, such as {"return_token_ids": true}.'
    )

    @model_validator(mode="after")
    def _validate_sampler_settings(self) -> Self:
        proxy_settings = {
            "model",
            "base_url",
            "api_key_env",
            "request_timeout",
            "extra_body",
            *ServerSettings.model_fields,
        }
        if self.base_url and (unused := self.model_fields_set - proxy_settings):
            raise ValueError(f"{min(unused)} has no effect with base_url, since a proxy only forwards requests")
        if self.extra_body and not self.base_url:
            raise ValueError("extra_body needs base_url")
        if (self.vllm_url or self.vllm_args) and self.sampler != "vllm":
            raise ValueError("vllm_url and vllm_args need --sampler vllm")
        if self.sampler == "vllm":
            check_vllm_temperature("temperature", self.temperature)
        if self.vllm_url and self.vllm_args:
            raise ValueError("vllm_args is for a server that is started here, and vllm_url names a running one")
        return self
