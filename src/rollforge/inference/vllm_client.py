"""A client for one vLLM server. It sends token ids, and receives token ids and log-probs."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

import aiohttp
import orjson

from rollforge.config.vllm_limits import MAX_STOP_STRINGS
from rollforge.errors import EpisodeError, InputError, MissingWeightsError, RecoverableError, WorkerLostError
from rollforge.inference.sampler import Decode, SequenceState
from rollforge.inference.vllm_process import CHUNKED_PREFILL_FLAG, SLEEP_FLAG, LaunchConfig, VllmServer
from rollforge.openai_api.transport import iter_sse_events, read_api_key, redact_key
from rollforge.types import CompletionOutput, SampleRequest, SamplingParams
from rollforge.utils.aio import cancel_tasks, gather_or_cancel, wait_with_timeout
from rollforge.utils.retries import call_with_retries

NO_SEED = -1  # the server uses its global RNG
_STARTUP_TIMEOUT_SECONDS = 3600  # allows for downloading and compiling; an exit is detected immediately
_STARTUP_POLL_INTERVAL_SECONDS = 0.2
_MAX_CONSECUTIVE_RESTARTS = 3
_WEIGHT_ROUTES = (
    "/collective_rpc",
    "/init_weight_transfer_engine",
    "/start_weight_update",
    "/update_weights",
    "/finish_weight_update",
)
_HEALTH_TIMEOUT_SECONDS = 30
_ENGINE_STEP_TIMEOUT_SECONDS = 300


class VllmReplica:
    """One vLLM server. `source` is either a server to launch, and restart on failure, or a running server's URL."""

    def __init__(
        self, source: LaunchConfig | str, api_key_env: str | None, decode: Decode, temperatures: Sequence[float]
    ) -> None:
        self._source = source
        self._api_key = read_api_key(source, api_key_env) if isinstance(source, str) else None
        self._decode = decode
        self._temperatures = temperatures
        self._server = VllmServer(source) if isinstance(source, LaunchConfig) else None
        self._session: aiohttp.ClientSession | None = None
        self.version = 0
        self._is_trained = False
        self._needs_weights = False
        self._is_probe_deferred = False
        self.server_config: dict[str, Any] = {}  # of an external server, if it reports it
        self.weights_label: str | None = None  # the server's `weight_version`, if its release supports that
        # These two are set on connection. Processed log-probs reflect temperature, top_p and top_k.
        self.supports_seeds = False
        self.has_processed_logprobs = True
        self._connection_lock = asyncio.Lock()
        self._restart_count = 0
        self.generation = 0  # incremented by each successful restart

    @property
    def can_sleep(self) -> bool:
        """Whether this process launched the server, and it accepts /sleep. On a CPU, that frees no memory."""
        source = self._source
        return isinstance(source, LaunchConfig) and (source.device == "cpu" or bool(source.flags.get(SLEEP_FLAG)))

    def forget_weights(self) -> None:
        """Refuse to sample until `record_weights`, now and after every restart."""
        self._is_trained = True
        self._needs_weights = True
        self.weights_label = None

    def record_weights(self, version: int, label: str | None) -> None:
        """Declare that the server has the weights of `version`, and reports them as `label`."""
        self._needs_weights = False
        self.version = version
        self.weights_label = label

    async def start(self) -> int | None:
        """Connect to the server, keeping its current weights, and return its `max_model_len`."""
        await self.call_with_restarts(partial(asyncio.sleep, 0))
        return self._context_tokens

    async def sample_completion(self, request: SampleRequest) -> CompletionOutput:
        """Return the completion for `request`. Raise EpisodeError if the server rejects it."""
        (output,) = await self.sample_many([request])
        if isinstance(output, EpisodeError):
            raise output
        return output

    async def sample_many(self, requests: Sequence[SampleRequest]) -> list[CompletionOutput | EpisodeError]:
        """Send `requests` concurrently. Return a completion for each, or an EpisodeError if it was rejected."""

        async def sample_requests() -> list[CompletionOutput | EpisodeError]:
            if self._needs_weights:
                raise MissingWeightsError("vLLM has restarted, and no longer has this run's weights.")
            if self._is_probe_deferred:
                self._check_logprobs_mode(await self._detect_logprobs_mode())
                self._is_probe_deferred = False
            outputs = await gather_or_cancel(map(self._request_completion, requests))
            if not self._server:
                await self.verify_weights_version()
            return outputs

        samples: list[CompletionOutput | EpisodeError] = await self.call_with_restarts(sample_requests)
        self._restart_count = 0
        return samples

    async def close(self) -> None:
        """Close the HTTP session, and stop the server if this process launched it."""
        if self._session:
            await self._session.close()
        self._session = None
        if self._server:
            self._server.stop()

    async def call_with_restarts(self, operation: Any) -> Any:
        """Return `await operation()`. After a connection error or timeout, restart or reconnect, and retry."""
        while True:
            try:
                async with self._connection_lock:
                    generation = self.generation
                    if self._session is None:
                        await self._connect_to_server()
                return await self._call_with_health_checks(operation)
            except (aiohttp.ClientError, TimeoutError) as error:
                async with self._connection_lock:
                    while generation == self.generation:
                        error = await self._restart_replica(error)

    async def _call_with_health_checks(self, operation: Any) -> Any:
        """Return `await operation()`. It has no timeout, since generation may be long, but the health checks do."""
        tasks = [asyncio.create_task(operation())]
        try:
            while not (await asyncio.wait(tasks[:1], timeout=10))[0]:
                tasks[1:] = [asyncio.create_task(self.send_request("GET", "/health"))]
                await wait_with_timeout(tasks[1], _HEALTH_TIMEOUT_SECONDS)
                if self.weights_label:
                    tasks[1:] = [asyncio.create_task(self.verify_weights_version())]
                    await wait_with_timeout(tasks[1], _ENGINE_STEP_TIMEOUT_SECONDS)
            return tasks[0].result()
        finally:
            await cancel_tasks(tasks)

    async def verify_weights_version(self) -> None:
        """Raise ClientPayloadError if the server's weights changed, through a restart or another run's update."""
        if (label := self.weights_label) and (await self.send_request("GET", "/weight_info"))[
            "weight_version"
        ] != label:
            raise aiohttp.ClientPayloadError("the server no longer has this run's weights")

    async def _restart_replica(self, error: Exception) -> Any:
        """Restart or reconnect once after `error`. Return this attempt's connection error, or None on success."""
        self._restart_count += 1
        details = self._server.read_log_tail() if self._server else f"{type(error).__name__}: {error}"
        await self.close()
        if self._restart_count > _MAX_CONSECUTIVE_RESTARTS:
            if self._server:
                raise RecoverableError(f"vLLM has stopped answering. {details}")
            raise WorkerLostError(f"vLLM at {self._source} has stopped answering. {details}")
        if isinstance(self._source, LaunchConfig):
            self._server = VllmServer(self._source)
        else:
            await asyncio.sleep(2**self._restart_count / 2)
        if self._is_trained:  # a restarted server has its initial weights
            self.forget_weights()
        try:
            await self._connect_to_server()
        except (aiohttp.ClientError, TimeoutError) as retry_error:
            return retry_error
        self.generation += 1
        return None

    async def _connect_to_server(self) -> None:
        """Wait until the server is ready, then detect its model, its seed support and its log-probs mode."""
        connector = (
            aiohttp.UnixConnector(self._server.socket, limit=0) if self._server else aiohttp.TCPConnector(limit=0)
        )
        self._base_url = "http://vllm" if self._server else str(self._source).removesuffix("/v1")
        self._session = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(sock_connect=5),
            headers={"Authorization": f"Bearer {self._api_key}"} if self._api_key else {},
        )
        model_card = (await self._wait_for_model_list())["data"][0]
        self._model_name = model_card["id"]
        self._context_tokens: int | None = model_card.get("max_model_len")
        if isinstance(self._source, LaunchConfig):
            self.supports_seeds = self._source.device != "cpu" or self._source.flags.get(CHUNKED_PREFILL_FLAG) is False
            return
        try:
            # After an unhandled error, uvicorn drops the connection unannounced, so it must not be reused.
            info = await self.send_request("GET", "/server_info?config_format=json", headers={"Connection": "close"})
            config = self.server_config = info["vllm_config"]
        except InputError:  # a server that is only sampled from need not have this route
            if set(self._temperatures) - {0, 1}:
                raise
            self.supports_seeds = True  # its device is unknown
            self._check_logprobs_mode(await self._detect_logprobs_mode())
            return
        except aiohttp.ClientPayloadError:  # HTTP 500: the route lists packages, which can fail in a uv environment
            self.supports_seeds = False  # it may be on a CPU
            # A failed transfer leaves a server paused, and it cannot answer the probe until it has new weights.
            self._is_probe_deferred = self._is_trained and await self._is_server_paused()
            if not self._is_probe_deferred:
                self._check_logprobs_mode(await self._detect_logprobs_mode())
            return
        self.supports_seeds = (
            config["device_config"].get("device") != "cpu" or not config["scheduler_config"][CHUNKED_PREFILL_FLAG]
        )
        self._check_logprobs_mode(config["model_config"]["logprobs_mode"])

    async def _is_server_paused(self) -> bool:
        try:
            return bool((await self.send_request("GET", "/is_paused")).get("is_paused"))
        except InputError:  # an older release has no such route
            return False

    async def _wait_for_model_list(self) -> Any:
        """Return the body of `/v1/models`. Poll a launched server until it responds, exits or times out."""
        server = self._server
        timeout = aiohttp.ClientTimeout(total=_STARTUP_TIMEOUT_SECONDS if server else 5)
        list_models = partial(self.send_request, "GET", "/v1/models", timeout=timeout)
        if server is None:
            return await list_models()
        try:
            return await call_with_retries(
                list_models,
                aiohttp.ClientError,
                lambda *_: None if server.has_exited else _STARTUP_POLL_INTERVAL_SECONDS,
                timeout=_STARTUP_TIMEOUT_SECONDS,
            )
        except aiohttp.ClientError:
            raise RecoverableError(f"vLLM did not start.\n{server.read_log_tail()}") from None

    def _check_logprobs_mode(self, mode: str) -> None:
        """Raise InputError unless the server returns the log-probs of the distribution that the run samples from."""
        self.has_processed_logprobs = mode == "processed_logprobs"
        if mode.endswith("logits"):
            description = "returns logits instead of log-probs"
        elif not self.has_processed_logprobs and set(self._temperatures) - {0, 1}:
            description = "returns log-probs from before the temperature"
        else:
            return
        raise InputError(f"vLLM at {self._source} {description}. Start it with --logprobs-mode processed_logprobs.")

    def clear_prefix_cache(self) -> None:
        """Do nothing: vLLM's batches depend on timing, so its rounding is not reproducible in any case."""

    async def _detect_logprobs_mode(self) -> str:
        """Detect whether the server returns raw or processed log-probs, by sampling one token with top_k=1.

        That token's processed log-prob is 0, and its raw log-prob is lower.
        """
        request = SampleRequest((0,), SamplingParams(max_new_tokens=1, top_k=1), NO_SEED)
        if isinstance(sample := await self._request_completion(request), EpisodeError):
            raise InputError(str(sample))
        (logprob,) = sample.logprobs
        if abs(logprob) < 1e-5:
            return "processed_logprobs"
        return "logits" if logprob > 0 else "raw_logprobs"

    async def _request_completion(self, request: SampleRequest) -> CompletionOutput | EpisodeError:
        if request.images:
            raise InputError("A prompt has an image, but vLLM is sent only token ids. Use --sampler builtin.")
        sampling = request.sampling
        body = {
            "model": self._model_name,
            "prompt": request.prompt_ids,
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "seed": request.seed if self.supports_seeds and request.seed != NO_SEED else None,
            "stop": sampling.stop_strings[:MAX_STOP_STRINGS],
            "stop_token_ids": sorted(sampling.stop_ids),
            "ignore_eos": True,
            # All are explicit, because the checkpoint's generation config would otherwise supply defaults.
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": 0,
            "repetition_penalty": 1,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "skip_special_tokens": False,
            # `sequence` applies the other stop conditions to the stream, and closing the stream aborts the request.
            "stream": bool(request.on_tokens or sampling.max_thinking_tokens)
            or len(sampling.stop_strings) > MAX_STOP_STRINGS,
        }
        sequence = SequenceState(request, self._decode)  # applies the same stop conditions as the built-in engine

        def consume_response(response_body: Any) -> Any:
            """Append the tokens of a response or a stream chunk. Return the finish reason, if there is one."""
            (choice,) = response_body.get("choices") or [{"finish_reason": "error"}]
            logprobs = (choice.get("logprobs") or {}).get("token_logprobs") or ()
            for token_id, logprob in zip(choice.get("token_ids") or (), logprobs, strict=True):
                if not sequence.stop_reason:
                    sequence.append_token(token_id, logprob)
            return sequence.stop_reason or choice["finish_reason"]

        try:
            finish_reason = await self.send_request("POST", "/v1/completions", consume_response, json=body)
        except EpisodeError as error:
            return error
        if finish_reason not in ("stop", "length"):
            raise aiohttp.ClientPayloadError(f"a completion ended with finish_reason '{finish_reason}'")
        sequence.stop_reason = sequence.stop_reason or finish_reason
        return sequence.to_output(self.version)

    async def send_request(
        self, method: str, path: str, parse_body: Callable[[Any], Any] = lambda json: json, **options: Any
    ) -> Any:
        """Send an HTTP `method` request to `path`, and return `parse_body` applied to the JSON response.

        For a streaming response, `parse_body` is called on each event until it returns a result.
        """
        if self._session is None:
            raise aiohttp.ClientConnectionError("the server is being restarted")
        async with self._session.request(method, self._base_url + path, allow_redirects=False, **options) as response:
            if response.status == 200 and response.content_type == "text/event-stream":
                async with aclosing(iter_sse_events(response)) as events:
                    async for event in events:
                        if result := parse_body(event):
                            return result
                return None
            content = await response.read()
        if response.status == 200:
            return parse_body(orjson.loads(content)) if content else None
        detail = redact_key(content.decode(errors="replace"), self._api_key)[:500]
        cause = f"vLLM answered {path} with HTTP {response.status}: {detail}"
        if response.status == 400 and path == "/v1/completions":
            raise EpisodeError(cause, retry=False)
        if response.status >= 500 and path in _WEIGHT_ROUTES:
            await asyncio.sleep(1)
            await self.send_request("GET", "/health")  # if its engine has died, that is the cause
            if self._server:
                raise RecoverableError(f"{cause}\n{self._server.read_log_tail()}")
        if response.status < 500 or path in _WEIGHT_ROUTES:
            raise InputError(
                f"{cause} It must run this model with VLLM_SERVER_DEV_MODE=1 set, and have Rollforge's plugin or "
                "see the run directory at the same path. If it needs an API key, name its variable with --api-key-env."
            )
        raise aiohttp.ClientPayloadError(cause)
