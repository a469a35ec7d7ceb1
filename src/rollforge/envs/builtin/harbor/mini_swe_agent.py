"""The `mini_swe_agent` environment: mini-swe-agent drives a terminal task, and its commands run in the sandbox."""

import asyncio
import os
import platform
import shlex
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from rollforge.envs.builtin.harbor.environment import Harbor
from rollforge.openai_api.requests import POLICY_NAME
from rollforge.sandbox.supervisor import CommandResult
from rollforge.types import Message
from rollforge.utils.extras import require_extra

_SUBMIT_MARKER = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
# LiteLLM would otherwise download its price list and read a .env file when it is imported.
_LIBRARY_VARIABLES = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MODE": "PRODUCTION", "MSWEA_SILENT_STARTUP": "1"}
_IMPORT_LOCK = threading.Lock()  # concurrent imports of LiteLLM's circular modules can deadlock


class MiniSweAgent(Harbor):
    """The tasks of `harbor`, with mini-swe-agent's prompts and loop in place of the built-in tools."""

    def agent(self, base_url: str, messages: list[Message]) -> None:
        """Run mini-swe-agent with its default configuration, until it submits or reaches a limit."""
        require_extra("The environment mini_swe_agent", "mini-swe-agent")
        with _IMPORT_LOCK:
            for name, value in _LIBRARY_VARIABLES.items():
                os.environ.setdefault(name, value)
            import litellm
            from minisweagent.agents.default import DefaultAgent
            from minisweagent.config import get_config_from_spec
            from minisweagent.models.litellm_model import LitellmModel

            litellm.suppress_debug_info = True
        config = get_config_from_spec(_get_default_config_path())
        connection = {"api_base": base_url, "api_key": "unused", "max_retries": 0}
        model_config = config["model"] | {"model_kwargs": config["model"]["model_kwargs"] | connection}
        model = LitellmModel(model_name=f"openai/{POLICY_NAME}", cost_tracking="ignore_errors", **model_config)
        model.abort_exceptions = [Exception]  # a request beyond max_turns fails at every retry
        agent = DefaultAgent(
            model,
            _SandboxEnvironment(self._run_command, config["environment"]["env"]),
            system_template=config["agent"]["system_template"],
            instance_template=config["agent"]["instance_template"],
            cost_limit=0,
            context={"context_class": "full"},
        )
        agent.run("\n\n".join(message["content"] for message in messages))


def _get_default_config_path() -> str:
    """Return an absolute path, since a bare name would match a file in the working directory first."""
    from minisweagent.config import builtin_config_dir

    return str(builtin_config_dir / "mini.yaml")


class _SandboxEnvironment:
    """mini-swe-agent's `Environment` protocol, in which each action runs in a new subshell."""

    config = None

    def __init__(self, run_command: Callable[[str], Coroutine[Any, Any, CommandResult]], env: dict[str, str]) -> None:
        self._run_command = run_command
        self._prefix = ["env", *(f"{name}={value}" for name, value in env.items()), "bash", "-c"]

    def execute(self, action: dict[str, Any], cwd: str = "") -> dict[str, Any]:
        from minisweagent.exceptions import Submitted

        result = asyncio.run(self._run_command(shlex.join([*self._prefix, str(action["command"])])))
        first_line, _, submission = result.output.lstrip().partition("\n")
        if result.exit_code == 0 and first_line.strip() == _SUBMIT_MARKER:
            details = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": details})
        error_message = "The command timed out." if result.timed_out else ""
        return {"output": result.output, "returncode": result.exit_code, "exception_info": error_message}

    def get_template_vars(self, **variables: Any) -> dict[str, Any]:
        return {"system": "Linux", "release": "", "version": "", "machine": platform.machine(), **variables}

    def serialize(self) -> dict[str, Any]:
        return {}
