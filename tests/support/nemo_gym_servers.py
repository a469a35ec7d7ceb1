"""Starts real NeMo Gym servers from the virtual environment in ROLLFORGE_TEST_NEMO_GYM."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil

NEMO_GYM_VENV = Path(os.environ.get("ROLLFORGE_TEST_NEMO_GYM", "/nowhere"))
HAS_EXTERNAL_NETWORK = any(state.isup for name, state in psutil.net_if_stats().items() if name != "lo")
SKIP_REASON = (
    HAS_EXTERNAL_NETWORK or not NEMO_GYM_VENV.exists()
) and "needs NeMo Gym, and loopback as the only network: its Ray contacts external hosts"
_PORTS = count(21_000)  # above Ray's ports, and below the ephemeral range

# Equivalent to NeMo Gym's example_session_state_mgmt server.
COUNTER_ENV_SOURCE = '''
class Counter:
    def __init__(self, task):
        self.count, self.expected = task["initial_count"], task["expected_count"]

    def increment_counter(self, count: int) -> dict:
        """Adds to the counter."""
        self.count += count
        return {"success": True}

    def get_counter_value(self) -> dict:
        """Reads the counter."""
        return {"count": self.count}

    def reward(self, reply):
        return float(self.count == self.expected)
'''


def allocate_port():
    """Return the next port of a private range. An OS-assigned port could be reassigned before it is bound."""
    return next(_PORTS)


class NemoGymCluster:
    """Configures and runs NeMo Gym servers. They share one virtual environment, so none is built at startup."""

    def __init__(self, directory):
        self.directory = directory
        self.urls = {}
        self._config = {"skip_venv_if_present": True, "uv_venv_dir": str(directory / "venvs")}
        no_telemetry = {"RAY_USAGE_STATS_ENABLED": "0", "WANDB_MODE": "disabled", "MLFLOW_DISABLE_TELEMETRY": "true"}
        # Ray writes an authentication token to HOME.
        self._process_environment = os.environ | no_telemetry | {"HF_HUB_OFFLINE": "1", "HOME": str(directory)}
        self._process_environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def add_model(self, name, url, with_token_ids=False):
        """Add NeMo Gym's vllm_model server for the endpoint at `url`."""
        options = {"base_url": url, "api_key": "none", "model": "m", "uses_reasoning_parser": False}
        self._add_server(
            name, "responses_api_models", "vllm_model", return_token_id_information=with_token_ids, **options
        )

    def add_environment(self, name, server, agent="simple_agent", model="policy_model", is_typed=False):
        """Add a resources server, its agent `{name}_agent`, and the environment server that the collector calls."""
        self._add_server(name, "resources_servers", server, domain="other")
        resources = {"resources_server": {"type": "resources_servers", "name": name}}
        policy = {"model_server": {"type": "responses_api_models", "name": model}}
        self._add_server(f"{name}_agent", "responses_api_agents", agent, **resources, **policy)
        entry_config = {"agent_server": {"type": "responses_api_agents", "name": f"{name}_agent"}}
        if is_typed:
            entry_config |= resources | {"cleanup_timeout_seconds": 60, "default_episode_timeout_seconds": 600}
            entry_config["resources_tool_transports"] = ["direct_http"]
            self._add_server(f"{name}_front", "environment_servers", "single_agent_turn_legacy", **entry_config)
        else:
            self._add_server(f"{name}_front", "environment_servers", "legacy_agent", **entry_config)

    def add_rollforge_environment(self, name, env, **options):
        """Add an environment whose resources server is `rollforge serve env`."""
        self.add_environment(name, name, **options)
        self._write_entry_point(name, "resources_servers", "env", env)

    def add_rollforge_model(self, name, model, *flags):
        """Add `rollforge serve model` as a replacement for NeMo Gym's model server."""
        self._add_server(name, "responses_api_models", name)
        self._write_entry_point(name, "responses_api_models", "model", model, *flags)

    def _write_entry_point(self, name, server_type, *arguments):
        """Write an app.py that execs `rollforge serve`, since NeMo Gym launches every server itself."""
        command = [sys.executable, "-m", "rollforge", "serve", *arguments, "--port", self.urls[name].split(":")[2]]
        server_directory = self.directory / server_type / name
        server_directory.mkdir(parents=True)
        variables = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        (server_directory / "app.py").write_text(f"import os\nos.execve({command[0]!r}, {command!r}, {variables!r})")
        (server_directory / "requirements.txt").touch()

    def _add_server(self, name, server_type, implementation, **options):
        port = allocate_port()
        self.urls[name] = f"http://127.0.0.1:{port}"
        server = {"entrypoint": "app.py", "host": "127.0.0.1", "port": port, **options}
        self._config[name] = {server_type: {implementation: server}}
        if not (server_directory := self.directory / "venvs" / server_type / implementation).exists():
            server_directory.mkdir(parents=True)
            (server_directory / ".venv").symlink_to(NEMO_GYM_VENV)

    @contextmanager
    def start_servers(self):
        """Start all servers, wait until they are ready, and kill them on exit."""
        (self.directory / "gym.yaml").write_text(json.dumps(self._config))
        with self._start_gym_command("env", "start", "--config", "gym.yaml") as head:
            self.pid = head.pid
            try:
                while True:
                    assert head.poll() is None, self.log_tail
                    with suppress(OSError), urllib.request.urlopen("http://127.0.0.1:11000/readyz"):
                        break
                    time.sleep(0.2)
                yield self
            finally:
                with suppress(psutil.Error):
                    for process in [*psutil.Process(head.pid).children(recursive=True), head]:
                        with suppress(psutil.Error):
                            process.kill()

    def collect_rollouts(self, name, rows_by_environment, *flags):
        """Run NeMo Gym's collector, and return the path of its rollout file."""
        with (self.directory / f"{name}_in.jsonl").open("w") as file:
            for environment, rows in rows_by_environment.items():
                agent = {"agent_ref": {"type": "responses_api_agents", "name": f"{environment}_agent"}}
                file.writelines(json.dumps(row | agent) + "\n" for row in rows)
        self.run_gym_command(
            "eval", "run", "--no-serve", "--input", f"{name}_in.jsonl", "--output", f"{name}.jsonl", *flags
        )
        return self.directory / f"{name}.jsonl"

    def run_gym_command(self, *arguments):
        assert self._start_gym_command(*arguments).wait(600) == 0, self.log_tail

    def _start_gym_command(self, *arguments):
        with (self.directory / "log").open("a") as log_file:
            return subprocess.Popen(
                [NEMO_GYM_VENV / "bin/gym", *arguments],
                cwd=self.directory,
                env=self._process_environment,
                stdout=log_file,
                stderr=log_file,
            )

    @property
    def log_tail(self):
        return (
            (self.directory / "log").read_text().replace('"GET /readyz HTTP/1.1" 503 Service Unavailable', "")[-6000:]
        )
