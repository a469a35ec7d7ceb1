"""The data types that all packages share. Token ids are the source of truth, and text is derived from them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, repeat
from typing import Any, Literal

type Message = dict[str, Any]
type Row = dict[str, Any]
type Metrics = dict[str, float]
type ToolSchema = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}
Split = Literal["train", "held_out"]
StopReason = Literal["stop", "length", "turns"]


@dataclass(frozen=True, slots=True)
class Task:
    """One prompt, with the data set row and the tools that its episodes use."""

    id: str
    messages: list[Message]
    row: Row  # the fields that the environment receives
    origin: str  # the row's location for error messages, such as "tasks.jsonl, line 3"
    env: str = ""  # the name of the environment that it belongs to
    tools: list[ToolSchema] = field(default_factory=list)
    original: Row | None = None  # the row before the environment's `prepare` hook


@dataclass(frozen=True, slots=True)
class Score:
    """A reward with details. A reward function may return it instead of a float.

    Attributes:
        reward: The episode's scalar reward.
        answer: The extracted answer, normalized so that equal answers are equal strings. Majority voting uses it.
        parsed: False if no answer could be extracted from the completion.
        rewards: Named reward components, which are logged with the episode.
    """

    reward: float
    answer: str | None = None
    parsed: bool = True
    rewards: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """All parameters that control sampling. A checkpoint's generation config never supplies any of them."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    top_p: float = 1.0
    top_k: int = 0  # 0 disables top-k filtering
    max_thinking_tokens: int | None = None  # a completion that is still reasoning after this many tokens stops
    open_reasoning_tag: str = ""  # the tag with which the prompt has opened the reasoning, if it has

    @property
    def is_truncated(self) -> bool:
        """Whether top-k or top-p applies."""
        return bool(self.temperature and (self.top_k or self.top_p < 1))


@dataclass(frozen=True, slots=True)
class SamplingOverrides:
    """One request's overrides of a policy's sampling parameters. `max_new_tokens` cannot exceed the policy's limit."""

    max_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    max_thinking_tokens: int | None = None
    stop_strings: tuple[str, ...] = ()
    required_tool: str | None = None  # a tool's name, or "" for any tool
    single_tool_call: bool = False  # allow at most one tool call
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    # A streaming callback, called on any thread. Its argument is a function that returns the partial message.
    on_partial_message: Callable[[Callable[[], Message]], None] | None = None


@dataclass(frozen=True, slots=True)
class SampleRequest:
    """A request to a sampler for one completion of `prompt_ids`."""

    prompt_ids: tuple[int, ...]
    sampling: SamplingParams
    seed: int
    episode: int | None = None  # set if another turn may follow, so that the sampler retains the KV cache
    is_external: bool = False  # from an external client, so it must not change the run's batches
    # A streaming callback. A sampler in this process calls it with the token ids that it has sampled so far.
    on_tokens: Callable[[list[int]], None] | None = None
    images: tuple[str, ...] = ()  # as in `TokenSequence`
    record_start: int | None = None  # if set, the completion has `SamplerRecord`s from this position on


@dataclass(frozen=True, slots=True)
class SamplerRecord:
    """The sampler's discrete choices at the input positions [start, end), which the learner replays.

    Each other field holds the bytes of an array, and is empty if the sampler made no such choice. A position's kept set
    is the tokens that top-k and top-p left for the next one. `models/sampler_records.py` reads these arrays.
    """

    start: int
    end: int
    expert_ids: bytes = b""  # [positions, routers, experts_per_token]
    kept_counts: bytes = b""  # int32 [positions]
    kept_ids: bytes = b""  # int32: the concatenated kept sets, except those that are too large to list
    full_logprobs: bytes = b""  # float32 [positions]: the next token's log-prob over the full vocabulary


@dataclass(frozen=True, slots=True)
class CompletionOutput:
    """A completion's token ids exactly as sampled, including the stop token if one was sampled."""

    token_ids: list[int]
    logprobs: list[float]
    stop_reason: StopReason
    weights_version: int
    records: tuple[SamplerRecord, ...] = ()


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """Token ids with a loss mask, log-probabilities and weight versions, as lists of equal length.

    `trained` is the loss mask. `logprobs` are the sampler's, and `versions` are the update counts of its weights. Where
    `trained` is 0, the log-probability is 0 and the version is -1, except that a token that was forced into a
    completion has that completion's version.
    """

    token_ids: list[int]
    trained: list[int]
    logprobs: list[float]
    versions: list[int] = field(default_factory=list)
    images: list[str] = field(default_factory=list)  # the references of the images whose placeholders it has, in order
    # orjson skips a field that starts with an underscore, so this is never written to a run directory.
    _records: tuple[SamplerRecord, ...] = field(default=(), compare=False, repr=False)

    @property
    def records(self) -> tuple[SamplerRecord, ...]:
        """The sampler's records, in the order of their positions."""
        return self._records

    @classmethod
    def from_prompt(cls, token_ids: Sequence[int]) -> "TokenSequence":
        """Return a sequence of `token_ids` with a loss mask of zeros."""
        return cls([], [], []).append_context(token_ids)

    def append_context(self, token_ids: Sequence[int]) -> "TokenSequence":
        """Return a copy extended by `token_ids`, which the policy did not sample and the loss mask excludes."""
        count = len(token_ids)
        return self._append_tokens(token_ids, loss_mask=[0] * count, logprobs=[0.0] * count, versions=[-1] * count)

    def append_completion(self, completion: CompletionOutput) -> "TokenSequence":
        """Return a copy extended by the sampled tokens of `completion`, which the loss mask includes."""
        count = len(completion.token_ids)
        versions = [completion.weights_version] * count
        sequence = self._append_tokens(
            completion.token_ids, loss_mask=[1] * count, logprobs=completion.logprobs, versions=versions
        )
        return replace(sequence, _records=self._records + completion.records) if completion.records else sequence

    def append_forced_tokens(self, token_ids: Sequence[int]) -> "TokenSequence":
        """Return a copy extended by `token_ids`, which are part of the current completion but were not sampled."""
        count = len(token_ids)
        versions = [self.versions[-1]] * count
        return self._append_tokens(token_ids, loss_mask=[0] * count, logprobs=[0.0] * count, versions=versions)

    def mask_prefix(self, length: int) -> "TokenSequence":
        """Return a copy in which the first `length` tokens are context, which the loss mask excludes."""
        return replace(
            self,
            trained=[0] * length + self.trained[length:],
            logprobs=[0.0] * length + self.logprobs[length:],
            versions=[-1] * length + self.versions[length:],
        )

    def find_completion_spans(self) -> list[slice]:
        """Return the positions of each completion: a run of trained tokens, with any forced tokens among them."""
        versions = chain(self.versions, repeat(-1))  # a tokenized example has none
        is_in_completion = (
            bool(is_trained) or version >= 0 for is_trained, version in zip(self.trained, versions, strict=False)
        )
        spans = []
        start = 0
        for is_completion, run in groupby(is_in_completion):
            end = start + len(list(run))
            if is_completion:
                spans.append(slice(start, end))
            start = end
        return spans

    def _append_tokens(
        self, token_ids: Sequence[int], loss_mask: list[int], logprobs: list[float], versions: list[int]
    ) -> "TokenSequence":
        return replace(
            self,
            token_ids=[*self.token_ids, *token_ids],
            trained=self.trained + loss_mask,
            logprobs=self.logprobs + logprobs,
            versions=self.versions + versions,
        )


@dataclass(frozen=True, slots=True)
class Turn:
    """One assistant message of a policy. `sequence` includes the earlier turns, unless `forked` is true."""

    message: Message
    stop_reason: StopReason = "stop"
    prompt_tokens: int = 0
    sampled_tokens: int = 0
    sequence: TokenSequence | None = None
    forked: bool = False
    parent_turn_index: int | None = None  # the index of the parent turn, if an agent chose it
    stop_string: str | None = None  # the stop string that ended the completion, if that is known


@dataclass(slots=True)
class Episode:
    """One rollout of one task.

    After an infrastructure failure, `error` is set and `reward` is None. After a reward error, `reward_error` is the
    traceback and `reward` is the reward floor.
    """

    task_id: str
    step: int
    group: int  # the task's index in its step, since one task can be sampled twice
    sample: int
    messages: list[Message]
    stop_reason: StopReason = "stop"
    reward: float | None = None
    error: str | None = None
    retries: int = 0
    env: str = ""
    rewards: dict[str, float] = field(default_factory=dict)
    answer: str | None = None
    parsed: bool = True
    turns: int = 0
    forks: int = 0
    prompt_tokens: int = 0
    sampled_tokens: int = 0
    advantage: float | None = None
    reward_error: str | None = None
    turn_order: list[int] = field(default_factory=list)  # each completion's turn index, unless that is 0, 1, 2, ...
    tools: list[ToolSchema] = field(default_factory=list)  # those that its session listed, in place of the task's
    sequences: list[TokenSequence] = field(default_factory=list)  # last, so that the viewer can leave it unparsed


@dataclass(slots=True)
class TrainingEpisode(Episode):
    """An episode in a training batch. `token_advantages` or `turn_advantages`, if set, replaces `advantage`."""

    row: Row = field(default_factory=dict)  # the task's fields
    turn_advantages: Sequence[float] | None = None  # one per turn
    token_advantages: Sequence[float] | None = None  # one per trained token, in the order of `sequences`


@dataclass(slots=True)
class TrainingExample:
    """A tokenized example in a training batch. It has one side, or a chosen and a rejected side."""

    sides: list[list[TokenSequence]]
    advantage: float
    reference_logprobs: list[float]  # one per side


def group_episodes[Member: Episode](episodes: Iterable[Member]) -> list[list[Member]]:
    """Partition `episodes` by their `group` index, in order of first occurrence."""
    groups: defaultdict[int, list[Member]] = defaultdict(list)
    for episode in episodes:
        groups[episode.group].append(episode)
    return list(groups.values())


def filter_scored_episodes[Member: Episode](episodes: Iterable[Member]) -> list[Member]:
    """Return the episodes whose `reward` is not None."""
    return [episode for episode in episodes if episode.reward is not None]


def find_policy_turn_indices(episode: dict[str, Any]) -> list[int]:
    """Return the indices of the policy's messages in a stored episode, without the prompt's assistant messages."""
    assistant_indices = [index for index, message in enumerate(episode["messages"]) if message["role"] == "assistant"]
    return assistant_indices[len(assistant_indices) - episode["turns"] :]
