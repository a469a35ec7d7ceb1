"""One episode of an in-process environment: its tools, its turns and its score."""

import asyncio
import reprlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rollforge.data.fields import Fields
from rollforge.data.messages import parse_row_tools
from rollforge.envs.base import EnvSession
from rollforge.envs.error_classification import (
    format_user_traceback,
    is_connection_error,
    is_raised_before_reading_completion,
)
from rollforge.envs.executor import HookExecutor
from rollforge.envs.schema_tools import SchemaTool, build_schema_tools, validate_tool_call
from rollforge.envs.scores import parse_score
from rollforge.envs.tools import InvalidImageError, Tool, format_tool_result, is_image_content
from rollforge.errors import EpisodeError, RewardError, RollforgeError, sanitize_message
from rollforge.types import Message, Row, Score
from rollforge.utils.extras import require_extra

if TYPE_CHECKING:
    from rollforge.envs.mcp_client import McpConnection

# Maps the last completion and the messages to the positional and keyword arguments of `reward`.
type RewardBinder = Callable[[str, Sequence[Message]], tuple[list[Any], dict[str, Any]]]


class PythonSession(EnvSession):
    """Runs the hooks and tools of one instance of the user's class for one episode."""

    def __init__(self, tools: Mapping[str, Tool], executor: HookExecutor, bind_reward: RewardBinder) -> None:
        self._tools: Mapping[str, Tool | SchemaTool] = tools
        self._dispatchers: dict[str, Callable[..., Any]] = {}  # by tool name; each takes the name and the arguments
        self._mcp_connections: list[McpConnection] = []
        self._executor = executor
        self._bind_reward = bind_reward
        self._instance: Any = None
        self._row: Row = {}
        self._has_model_state = False  # whether the model may have changed the instance

    async def open_episode(self, create_instance: Callable[[], Any], row: Row, *, is_wrapper: bool = False) -> None:
        """Create the instance and start it. The constructor of a reward function's wrapper runs no user code."""
        self._row = row
        self._instance = (
            create_instance() if is_wrapper else await self._call_hook(create_instance, error_type=EpisodeError)
        )
        if hasattr(type(self._instance), "start"):
            await self._call_hook(self._instance.start, error_type=EpisodeError)

    async def load_tools(self, has_mcp_servers: bool) -> None:
        """Set `tools` to the class's tool methods, the tools that its `call_tool` runs, and its MCP servers' tools."""
        if hasattr(type(self._instance), "list_tools"):
            declarations = await self._call_hook(self._instance.list_tools, error_type=EpisodeError)
            self._add_tools(declarations, "The result of list_tools", self._instance.call_tool)
        elif hasattr(type(self._instance), "call_tool"):
            declarations = parse_row_tools(Fields(self._row), "The row")
            if not declarations:
                raise EpisodeError("call_tool needs a list_tools method, or a row with 'tools'.", retry=False)
            self._add_tools(declarations, "The row's tools", self._instance.call_tool)
        if has_mcp_servers:
            await self._connect_mcp_servers()
        self.tools = [tool.schema for tool in self._tools.values()]

    async def _connect_mcp_servers(self) -> None:
        """Connect to the instance's `mcp_servers` concurrently, and add their tools."""
        from rollforge.envs.mcp_config import parse_mcp_servers

        servers = await self._call_hook(lambda: self._instance.mcp_servers, error_type=EpisodeError)
        if not (configs := parse_mcp_servers(servers or {})):
            return
        require_extra("mcp_servers", "mcp")
        from rollforge.envs.mcp_client import open_connection

        self._mcp_connections = [open_connection(name, config) for name, config in configs.items()]
        for connection in self._mcp_connections:
            declarations = await self._call_hook(connection.list_tools, error_type=EpisodeError)
            self._add_tools(declarations, f"The MCP server '{connection.name}'", connection.call_tool)

    def _add_tools(self, declarations: Any, source_name: str, dispatcher: Callable[..., Any]) -> None:
        tools = dict(self._tools)
        for tool in build_schema_tools(declarations, source_name):
            name = tool.schema["function"]["name"]
            if name in tools:
                raise EpisodeError(f"{source_name}: the environment already has a tool named '{name}'.", retry=False)
            tools[name] = tool
            self._dispatchers[name] = dispatcher
        self._tools = tools

    async def call_tool(self, name: str, arguments: Any) -> str:
        """Run the tool `name` and return its result. An invalid call or an exception is also returned as text."""
        try:
            validated_arguments = validate_tool_call(self._tools, name, arguments)
        except ValueError as error:
            return format_tool_result(f"Error: {error}")
        self._has_model_state = True
        try:
            if name in self._dispatchers:
                result = await self._executor.call_hook(self._dispatchers[name], name, validated_arguments)
            else:
                result = await self._executor.call_hook(getattr(self._instance, name), **validated_arguments)
            return format_tool_result(result)
        except InvalidImageError as error:  # the policy's arguments may be the cause, as with any exception of a tool
            return format_tool_result(f"Error: {error}")
        except (EpisodeError, RollforgeError):
            raise
        except Exception as error:
            if is_connection_error(error):
                raise EpisodeError(format_user_traceback(error)) from None
            return sanitize_message(f"Error: {_describe_error(error)}")

    async def respond_to_completion(self, reply: str) -> str | None:
        """Return the environment's response to a completion without tool calls. None ends the episode."""
        if not hasattr(type(self._instance), "respond"):
            return None
        self._has_model_state = True
        response = await self._call_hook(self._instance.respond, reply)
        if response is not None and not isinstance(response, str) and not is_image_content(response):
            raise RewardError(
                f"respond should return text or None, but returned {reprlib.repr(response)}. "
                "It may also return images, as PIL images or data, but not as paths or URLs."
            )
        return None if response is None else format_tool_result(response)

    async def compute_score(self, reply: str, messages: Sequence[Message]) -> Score:
        """Call `reward` on the final completion, and return the validated score."""
        arguments, keywords = self._bind_reward(reply, messages)
        try:
            value = await self._executor.call_hook(self._instance.reward, *arguments, **keywords)
        except (EpisodeError, RollforgeError):
            raise
        except Exception as error:
            is_task_error = not self._has_model_state and is_raised_before_reading_completion(error, self._row, reply)
            raise _convert_error(error, EpisodeError if is_task_error else RewardError) from None
        return parse_score(value)

    async def score_group(
        self, replies: Sequence[str], conversations: Sequence[Sequence[Message]]
    ) -> list[Score | RewardError]:
        """Score several episodes of this task in one call, for an environment with `scores_groups`."""
        results: list[Score | RewardError] = []
        bound_replies = [self._bind_reward(reply, [])[0][0] for reply in replies]  # converted as for `reward`
        for value in await self._call_hook(self._instance._reward_group, bound_replies, conversations):
            try:
                results.append(value if isinstance(value, RewardError) else parse_score(value))
            except RewardError as error:
                results.append(error)
        return results

    async def get_examples(self) -> Mapping[str, Any]:
        """Return the environment's example completions for `env check`, keyed by label."""
        if not hasattr(type(self._instance), "examples"):
            return {}
        return await self._call_hook(self._instance.examples, error_type=EpisodeError)  # type: ignore[no-any-return]

    async def close(self) -> None:
        """Close the episode's MCP connections, call the `close` hook with a fresh timeout, and release the thread."""
        try:
            if private_connections := [item for item in self._mcp_connections if not item.config.shared]:
                await asyncio.gather(*(connection.close() for connection in private_connections))
            if hasattr(type(self._instance), "close"):
                self._executor.begin_cleanup()
                await self._call_hook(self._instance.close)
        finally:
            await self._executor.release_resources()

    async def _call_hook(
        self, hook: Callable[..., Any], *arguments: Any, error_type: type[EpisodeError] = RewardError
    ) -> Any:
        return await await_user_code(self._executor.call_hook(hook, *arguments), error_type)


async def await_user_code(call: Awaitable[Any], error_type: type[EpisodeError]) -> Any:
    """Return the result of `call`. Its exception becomes `error_type`, or EpisodeError for a lost connection."""
    try:
        return await call
    except (EpisodeError, RollforgeError):
        raise
    except Exception as error:
        raise _convert_error(error, error_type) from None


def _describe_error(error: Exception) -> str:
    """Return the type and the message of `error`, or only the type if its `__str__` raises."""
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__


def _convert_error(error: Exception, error_type: type[EpisodeError]) -> EpisodeError:
    """Wrap the traceback of `error` in `error_type`, or in EpisodeError if it is a connection error."""
    return (EpisodeError if is_connection_error(error) else error_type)(format_user_traceback(error))
