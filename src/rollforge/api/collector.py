"""`rollforge.Collector`, which collects episodes for an external trainer that supplies the generation function."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self

from rollforge.chat.length_filter import filter_tasks_by_length, format_too_long_warning
from rollforge.chat.loading import load_renderer
from rollforge.config.rollout import RolloutSettings
from rollforge.envs.mixture import EnvMixture
from rollforge.errors import InputError
from rollforge.recipes.loader import resolve_settings
from rollforge.rollout.batch import collect_episodes
from rollforge.rollout.metrics import require_scored_episode
from rollforge.rollout.runner import EpisodeRunner
from rollforge.rollout.token_policy import TokenPolicy
from rollforge.types import CompletionOutput, Episode, SampleRequest, Split, Task
from rollforge.utils.aio import open_event_loop
from rollforge.utils.log import log_warning
from rollforge.utils.seeds import derive_seed

# (prompt token ids, max_new_tokens) -> the token ids and log-probabilities of each completion
type Generate = Callable[[list[list[int]], int], Sequence[tuple[Sequence[int], Sequence[float]]]]


class Collector:
    """Runs Rollforge's environments for another training framework, which only has to generate tokens.

    Use it as a context manager, or call `close` when finished.

    Args:
        **overrides: The environment, task and prompt settings of `train`. `env` and `model` are required. Only the
            tokenizer of `model` is loaded.

    Attributes:
        stop_ids: The token ids that end a completion. The `generate` function should stop at them.

    Raises:
        InputError: A setting is invalid, or is one of `stop`, `top_p`, `top_k` and `max_thinking_tokens`.
    """

    def __init__(self, **overrides: Any) -> None:
        settings = resolve_settings(RolloutSettings, None, overrides)
        if settings.stop:
            raise InputError("stop is not for a Collector, whose completions end at its stop_ids.")
        if settings.is_truncated or settings.max_thinking_tokens:
            raise InputError("top_p, top_k and max_thinking_tokens are not for a Collector, whose generate samples.")
        self._settings = settings
        self._mixture = EnvMixture(settings)
        self._renderer = load_renderer(settings)
        self._runner = EpisodeRunner(self._mixture.environments, settings.max_turns, settings.retries)
        self.stop_ids = sorted(self._renderer.stop_ids)
        self._batch_count = 0
        self._exit_stack = ExitStack()
        self._run_coroutine = self._exit_stack.enter_context(open_event_loop())

    def tasks(self, split: Split = "train") -> list[Task]:
        """Load the tasks of the `tasks` setting, or the environment's tasks if that is not set.

        Args:
            split: The split of the environment's tasks to load, "train" or "held_out".

        Returns:
            The tasks, without those whose prompts are longer than `max_prompt_tokens`.

        Raises:
            InputError: The tasks cannot be read, or a row is invalid.
        """
        settings = self._settings
        tasks = list(self._mixture.load_tasks(settings.tasks, split, settings))
        filtered = filter_tasks_by_length(tasks, self._renderer, settings.max_prompt_tokens)
        if warning := format_too_long_warning(filtered):
            log_warning(warning, quiet=settings.quiet)
        return filtered.accepted

    def collect(self, tasks: Sequence[Task], generate: Generate) -> list[Episode]:
        """Run and score one episode for each task.

        Args:
            tasks: Tasks from the `tasks` method. Repeat a task to sample a group of episodes for it.
            generate: Called once per turn as `generate(prompt_ids, max_new_tokens)`, with the prompt of every
                unfinished episode. It returns a `(token_ids, logprobs)` pair of equal, nonzero length for each prompt.
                Tokens after the first of `stop_ids` are discarded as padding.

        Returns:
            The episodes, in the order of `tasks`. An episode that failed has an `error`, and its `reward` is None.

        Raises:
            InputError: `generate` returned the wrong number of completions or log-probabilities.
            RollforgeError: Every episode failed.
        """
        self._batch_count += 1
        policy = TokenPolicy.from_settings(_BatchingSampler(generate), self._renderer, self._settings, temperature=1.0)
        seed = derive_seed(self._settings.seed, self._batch_count)
        episodes: list[Episode] = self._run_coroutine(
            collect_episodes(self._runner, policy, tasks, 1, self._batch_count, seed, merges_equal_tasks=True)
        )
        if episodes:
            require_scored_episode(episodes, "of this batch")
        return episodes

    def close(self) -> None:
        """Close the event loop and its resources, such as connections to environment servers."""
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _BatchingSampler:
    """A sampler that passes all requests of one event loop iteration to `generate` as a batch."""

    def __init__(self, generate: Generate) -> None:
        self._generate = generate
        self._pending_requests: list[SampleRequest] = []
        self._batch_task: asyncio.Task[list[CompletionOutput]] | None = None

    async def sample_completion(self, request: SampleRequest) -> CompletionOutput:
        """Add `request` to the next batch, and return its completion."""
        if request.images:
            raise InputError("A prompt has an image, but `generate` receives only token ids. Use rollforge.Trainer.")
        index = len(self._pending_requests)
        self._pending_requests.append(request)
        if not (index and self._batch_task):
            self._batch_task = asyncio.create_task(self._generate_batch())
        return (await self._batch_task)[index]

    async def _generate_batch(self) -> list[CompletionOutput]:
        """Call `generate` on all pending requests, and return their completions in order."""
        requests = self._pending_requests
        self._pending_requests = []
        max_new_tokens = max(request.sampling.max_new_tokens for request in requests)
        completions = self._generate([list(request.prompt_ids) for request in requests], max_new_tokens)
        if len(completions) != len(requests) or any(not 0 < len(ids) == len(logprobs) for ids, logprobs in completions):
            raise InputError(
                "generate should return one completion for each prompt: token ids, and as many log-probabilities."
            )
        return [
            _build_completion_output(request, *completion)
            for request, completion in zip(requests, completions, strict=True)
        ]


def _build_completion_output(request: SampleRequest, ids: Sequence[int], logprobs: Sequence[float]) -> CompletionOutput:
    """Convert one result of `generate`, dropping the padding after the first stop token."""
    token_ids = [int(token_id) for token_id in ids[: request.sampling.max_new_tokens]]
    stop_ids = request.sampling.stop_ids
    stop_index = next((index for index, token_id in enumerate(token_ids) if token_id in stop_ids), None)
    length = len(token_ids) if stop_index is None else stop_index + 1
    return CompletionOutput(
        token_ids=token_ids[:length],
        logprobs=[float(logprob) for logprob in logprobs[:length]],
        stop_reason="length" if stop_index is None else "stop",
        weights_version=0,
    )
