"""Runs an environment without a model: on scripted completions, or with the user as the policy."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollforge.config.evaluation import CheckSettings
from rollforge.data.answers import is_answer_name
from rollforge.data.fields import Fields, get_first_field
from rollforge.envs.base import Environment
from rollforge.envs.mixture import EnvMixture
from rollforge.errors import EpisodeError, InputError
from rollforge.recipes.loader import resolve_settings
from rollforge.rollout.policy import PolicyRequest, ScriptedPolicy, make_scripted_turn
from rollforge.rollout.runner import EpisodeRunner
from rollforge.types import Episode, Row, Task, Turn
from rollforge.utils.aio import open_event_loop

_DEFAULT_SCRIPTS: dict[str, Any] = {"empty": "", "malformed": '\\boxed{ {"a": [``` <think> \x00 \N{PILE OF POO}'}
_DEFAULT_TASK_COUNT = 5
_INVALID_TOOL_CALLS = [{"name": "no_such_tool", "arguments": {}}]


def check_environment(env: Any, **overrides: Any) -> dict[str, Any]:
    """Test an environment on correct, wrong, empty and malformed completions, without a model.

    The check passes if none of them fails its episode, and the correct one scores higher than every other. A class
    supplies completions from its `examples` method. Otherwise the row's `answer` is used as the correct completion. An
    environment with neither does not pass, because a reward that is always 0 would go undetected. For terminal
    tasks, it runs each task's solution, an empty attempt, and shortcuts that attack the tests.

    Args:
        env: An environment class or reward function, a built-in name, `file.py:name`, or a server's URL.
        **overrides: Settings of `rollforge env check`, such as `tasks`, `task`, `limit` and `env_args`.

    Returns:
        A dictionary with `passed`; `problems`, a list of messages; and `tasks`, which has the `task_id` of each checked
            task and the `rewards` of its completions by name (None if the episode failed).

    Raises:
        InputError: A setting is invalid, the environment or its tasks cannot be loaded, or no task has the id `task`.
    """
    runner, tasks, arguments_by_env = _load_runner_and_tasks(env, overrides)
    with open_event_loop() as run_coroutine:
        reports = [run_coroutine(_check_task(runner, task, arguments_by_env[task.env])) for task in tasks]
    error_messages = [
        f"task {report['task_id']}: {message}" for report in reports for message in report.pop("problems")
    ]
    verified_names = {task.env for task, report in zip(tasks, reports, strict=True) if "right" in report["rewards"]}
    started_names = {task.env for task, report in zip(tasks, reports, strict=True) if report["rewards"]}
    started_names -= {name for name, environment in runner.environments.items() if _is_terminal(environment)}
    error_messages += [
        f"No right answer was tried for '{name}'. Give the rows an 'answer', or the class an `examples` method "
        "that returns one under 'right'."
        for name in sorted(started_names - verified_names)
    ]
    return {"passed": not error_messages, "problems": error_messages, "tasks": reports}


def play_interactively(
    env: Any, read_line: Callable[[], str], write_line: Callable[[str], None], **overrides: Any
) -> Episode:
    """Run the first task with the user as the policy. A line such as `/add {"amount": 2}` calls a tool."""
    runner, (task, *_), _ = _load_runner_and_tasks(env, overrides)
    policy = _InteractivePolicy(read_line, write_line)
    with open_event_loop() as run_coroutine:
        episode: Episode = run_coroutine(runner.run_episode(policy, task, seed=0))
    return episode


def _is_terminal(environment: Environment) -> bool:
    """Return whether `environment` runs terminal tasks, which it checks itself."""
    return hasattr(environment.source, "_check_terminal_task")


def _load_runner_and_tasks(
    env: Any, overrides: dict[str, Any]
) -> tuple[EpisodeRunner, list[Task], dict[str, dict[str, Any]]]:
    """Return a runner without retries, the tasks that `task` or `limit` selects, and each environment's arguments."""
    settings = resolve_settings(CheckSettings, None, {"env": str(env) if isinstance(env, Path) else env} | overrides)
    mixture = EnvMixture(settings)
    tasks = mixture.load_tasks(settings.tasks, "train", settings)
    limit = settings.limit
    if limit is None and not all(map(_is_terminal, mixture.environments.values())):
        limit = _DEFAULT_TASK_COUNT
    selected_tasks = (
        [task for task in tasks if task.id == settings.task] if settings.task else list(tasks.iter_tasks(limit))
    )
    if not selected_tasks:
        raise InputError(f"No task has the id '{settings.task}'. The first is '{next(iter(tasks)).id}'.")
    arguments_by_env = {name: settings.env_args | entry.args for name, entry in mixture.entries.items()}
    return EpisodeRunner(mixture.environments, settings.max_turns, retries=0), selected_tasks, arguments_by_env


async def _check_task(runner: EpisodeRunner, task: Task, arguments: dict[str, Any]) -> dict[str, Any]:
    """Run every scripted completion on `task`, and return its `task_id`, `rewards` and `problems`."""
    environment = runner.environments[task.env]
    if _is_terminal(environment):
        rewards, error_messages = await environment.source._check_terminal_task(task.row, arguments)
        return {"task_id": task.id, "rewards": rewards, "problems": error_messages}
    try:
        async with environment.open_session(task) as session:
            tools = session.tools or task.tools
            examples = dict(await session.get_examples())
    except EpisodeError as error:
        return {"task_id": task.id, "rewards": {}, "problems": [f"the episode could not start:\n{error}"]}
    expected_answer = _find_expected_answer(task.row)
    inferred_scripts = {"wrong": "I do not know."} | (
        {} if expected_answer is None or examples else {"right": str(expected_answer)}
    )
    invalid_calls = [
        *_INVALID_TOOL_CALLS,
        *({"name": tool["function"]["name"], "arguments": {"?": 0}} for tool in tools),
    ]
    scripts = inferred_scripts | _DEFAULT_SCRIPTS | ({"bad calls": [invalid_calls, ""]} if tools else {}) | examples
    rewards = {}
    error_messages = []
    for name, script in scripts.items():
        episode = await runner.run_episode(ScriptedPolicy.from_script(script), task, seed=0)
        cause = episode.error or episode.reward_error
        rewards[name] = None if cause else episode.reward
        if cause:
            error_messages.append(f"the {name} answer fails the episode:\n{cause}")
    if (correct_reward := rewards.get("right")) is not None:
        competing_names = [
            name
            for name, reward in rewards.items()
            if name != "right" and reward is not None and reward >= correct_reward
        ]
        source = "" if examples else f" (the row's answer, {expected_answer!r}; override it with `examples`)"
        error_messages += [
            f"the {name} answer earns {rewards[name]:g}, and the right one{source} {correct_reward:g}"
            for name in competing_names
        ]
    return {"task_id": task.id, "rewards": rewards, "problems": error_messages}


def _find_expected_answer(row: Row) -> Any:
    """Return the row's answer, from any common field name or verl's `reward_model` field, or None."""
    nested = row.get("reward_model")
    fields = Fields({**nested, **row}) if isinstance(nested, dict) else row
    return get_first_field(fields, "answer", "expected_answer", *(name for name in fields if is_answer_name(str(name))))


class _InteractivePolicy:
    """A policy that prints the new messages and reads each completion from the user."""

    def __init__(self, read_line: Callable[[], str], write_line: Callable[[str], None]) -> None:
        self._read_line = read_line
        self._write_line = write_line
        self._shown_message_count = 0

    async def generate_turn(self, request: PolicyRequest) -> Turn | None:
        if not request.previous_turns:
            for function in (tool["function"] for tool in request.tools):
                properties = function["parameters"].get("properties", {})
                self._write_line(f"tool: /{function['name']} {properties}  {function.get('description', '')}")
        for message in request.messages[self._shown_message_count :]:
            self._write_line(f"{message['role']}: {message['content']}")
        self._shown_message_count = len(request.messages) + 1
        try:
            line = self._read_line()
        except EOFError:
            return None
        name, _, arguments = line[1:].partition(" ")
        is_call = line.startswith("/") and request.tools
        step = {"name": name, "arguments": arguments.strip()} if is_call else line.replace("\\n", "\n")
        return make_scripted_turn(step, len(request.previous_turns))
