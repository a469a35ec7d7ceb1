"""The interfaces of an environment and of its sessions, whether it runs in process, behind HTTP or on Ray actors."""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from rollforge.data.fields import Fields
from rollforge.errors import EpisodeError, RewardError
from rollforge.types import Message, Row, Score, Split, Task, ToolSchema

MAX_CALLS_PER_TURN = 16


class EnvSession(Protocol):
    """One episode of an environment. Implementations subclass it to inherit the defaults.

    A method raises RewardError if its failure may depend on the model's output, and EpisodeError otherwise.
    """

    opening_messages: Sequence[Message] = ()  # added to the prompt before the model's first turn
    tools: list[ToolSchema] | None = None  # the episode's tools, if they replace the task's

    async def call_tool(self, name: str, arguments: Any) -> str:
        """Run the tool `name` and return its result. An invalid call returns an error message for the model."""

    async def respond_to_completion(self, reply: str) -> str | None:
        """Return the response to a completion without tool calls. None, the default, ends the episode."""
        return None

    async def handle_turn(self, message: Message) -> list[Message]:
        """Return the messages that follow the assistant's `message`, or an empty list if the episode has ended.

        The default runs the message's tool calls in order, or calls `respond` if it has none.
        """
        responses: list[Message] = []
        for index, call in enumerate(message.get("tool_calls", ())):
            name = call["function"]["name"]
            if index < MAX_CALLS_PER_TURN:
                result = await self.call_tool(name, call["function"]["arguments"])
            else:
                result = f"Error: at most {MAX_CALLS_PER_TURN} calls are run in one turn."
            responses.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": result})
        if not responses and (text := await self.respond_to_completion(message["content"])) is not None:
            responses.append({"role": "user", "content": text})
        return responses

    async def compute_score(self, reply: str, messages: Sequence[Message]) -> Score:
        """Return the score of the episode whose final completion is `reply` and whose conversation is `messages`."""

    async def score_group(
        self, replies: Sequence[str], conversations: Sequence[Sequence[Message]]
    ) -> list[Score | RewardError]:
        """Return a score or an error for each of several episodes of this task. It requires `scores_groups`."""
        raise EpisodeError("This environment does not score groups.")

    async def get_examples(self) -> Mapping[str, Any]:
        """Return the example completions for `env check`, keyed by label. The default is an empty mapping."""
        return {}


class Environment(Protocol):
    """Lists and prepares tasks, and opens one session per episode. Implementations subclass it for the defaults."""

    name: str
    source: Any = None  # the user's class or function, or None if the code is on a server
    argument_names: Set[str] = frozenset()  # the keys of `env_args` that it accepts
    tool_schemas: list[ToolSchema]  # if empty, each row declares its tools
    is_interactive: bool  # whether it responds to the model, with tool results or messages
    has_agent: bool = False  # whether an agent drives the episode, in place of the runner's turn loop
    has_session_tools: bool = False  # whether each session lists its tools
    has_slow_tools: bool = False  # whether its episodes bypass the turn barrier by default
    max_turns: int | None = None  # the environment's turn limit, which applies if it is below the setting
    has_prepare_hook: bool = False
    has_respond_hook: bool = False
    scores_groups: bool = False  # whether its reward takes all the episodes of a group in one call

    def __hash__(self) -> int:
        """Hash by identity. A protocol must declare this for an environment to be a cache key."""
        return id(self)

    def list_builtin_rows(self, split: Split) -> list[Row]:
        """Return the rows of the environment's built-in tasks for `split`."""

    def prefetch_rows(self, rows: Iterator[tuple[str, Fields]]) -> Iterator[tuple[str, Fields]]:
        """Return the (location, row) pairs unchanged. An override may read ahead to speed up `prepare`."""
        return rows

    def prepare(self, row: Row) -> Fields:
        """Return a copy of `row` after the `prepare` hook. Raise InputError if it is invalid."""

    def compute_fingerprint(self, was_named: bool) -> str:
        """Return a digest of the environment's code, or "" if the code is built in or unknown.

        `was_named` is True if a setting references the environment by name, and False if it is a Python object.
        """

    def open_session(self, task: Task) -> AbstractAsyncContextManager[EnvSession]:
        """Return a context manager for the session of one episode of `task`."""
