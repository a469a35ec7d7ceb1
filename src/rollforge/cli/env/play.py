"""`rollforge env play`, in which the user acts as the policy for one episode."""

from typing import Any

from rollforge.errors import RollforgeError
from rollforge.evaluation.env_check import play_interactively
from rollforge.utils.console import create_plain_console, escape_control_characters


def run_command(env: str, **overrides: Any) -> dict[str, Any]:
    """Play one episode of `env` on stdin, and return its rewards and messages. Raise RollforgeError if it fails."""
    console = create_plain_console()
    episode = play_interactively(
        env, lambda: input("> "), lambda text: console.print(escape_control_characters(text)), **overrides
    )
    if cause := episode.error or episode.reward_error:
        raise RollforgeError(f"The episode failed:\n{cause}")
    return {"reward": episode.reward, "rewards": episode.rewards, "messages": episode.messages}


def print_result(result: dict[str, Any]) -> None:
    """Print the episode's reward and its named components."""
    components = "".join(f", {name} {value:g}" for name, value in result["rewards"].items())
    create_plain_console().print(escape_control_characters(f"Reward: {result['reward']:g}{components}"))
