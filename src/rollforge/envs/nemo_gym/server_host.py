"""Instantiates a NeMo Gym resources server's class, and serves its routes on a loopback port.

A worker runs this file as a script in NeMo Gym's interpreter, so it must not import `rollforge`. The worker reads one
JSON request from stdin, writes one JSON result to stdout, and exits when stdin closes.
"""

import asyncio
import builtins
import difflib
import hashlib
import importlib.util
import json
import os
import re
import secrets
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import Any

_SINGLE_STEP_AGENT = "tool_simulation_agent"  # it grades the first completion's tool calls without running them
_SUPPORTED_AGENTS = ("simple_agent", "gymnasium_agent", _SINGLE_STEP_AGENT)
_JUDGE_SWITCHES = ("should_use_judge", "enable_llm_judge")  # if one is false, the server never calls its judge
# Their stock values name outside services, and a server may give reward 0 when it cannot reach one.
_SERVICE_SETTINGS = ("sandbox_provider", "sandbox_host")
_UNUSED_ADDRESS = {"host": "127.0.0.1", "port": 0}
_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "disabled", "HF_HUB_DISABLE_TELEMETRY": "1"}


class LoadError(Exception):
    """The request is invalid, or the server cannot run without other parts of NeMo Gym."""


def find_server_directory(name: str) -> Path:
    """Return the directory of the resources server `name`, without importing NeMo Gym."""
    if not (spec := importlib.util.find_spec("nemo_gym")) or not spec.origin:
        raise LoadError(f"{sys.executable} cannot import nemo_gym. Install the package nemo-gym there.")
    extra_roots = filter(None, os.environ.get("NEMO_GYM_EXTRA_ROOTS", "").split(os.pathsep))
    roots = [*map(Path, extra_roots), Path.cwd(), Path(spec.origin).parents[1]]
    paths = [path.parent for root in roots for path in sorted(root.glob("resources_servers/*/app.py"))]
    if directory := next((path for path in paths if path.name == name), None):
        return directory.resolve()
    names = [path.name for path in paths]
    similar_names = [other for other in names if other.startswith(name)] or difflib.get_close_matches(name, names)
    hint = f"Did you mean '{similar_names[0]}'?" if similar_names else f"It has: {', '.join(names)}."
    raise LoadError(f"NeMo Gym has no such resources server. {hint}")


def list_source_paths(directory: Path) -> list[Path]:
    """Return the server's Python files, without its tests and any virtual environment."""
    paths = sorted(directory.rglob("*.py"))
    return [path for path in paths if not {"tests", ".venv"} & set(path.relative_to(directory).parts)]


async def start_server(request: dict[str, Any], stack: AsyncExitStack) -> dict[str, Any]:
    """Serve the server that `request` names until `stack` closes. Return its description, or an `error` message."""
    try:
        return await _start_server(request, stack)
    except LoadError as error:
        return {"error": str(error)}
    except ModuleNotFoundError as error:
        return {"error": f"{error}. Install the server's requirements.txt for {sys.executable}."}
    except (Exception, SystemExit) as error:
        return {"error": "".join(traceback.format_exception(error, limit=-2))}


async def _start_server(request: dict[str, Any], stack: AsyncExitStack) -> dict[str, Any]:
    directory = find_server_directory(request["name"])
    _import_nemo_gym()
    import nemo_gym
    import uvicorn
    from starlette.applications import Starlette
    from starlette.routing import Mount

    instance_name, values, episode_loop = _read_config(directory, request["config"], request["overrides"])
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4096))
    secret = secrets.token_hex(16)  # other local users must not reach the server, or spend the judge's API key
    base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/{secret}"
    client = _create_server_client(f"{base_url}/judge" if request["judge"] else None)
    with _enter_directory(directory, request["is_worker"]):
        server_class = _import_server_class(directory)
        config = _validate_config(server_class, values | {"name": instance_name}, request, directory)
        servers = {"server": server_class(config=config, server_client=client)}
        if request["judge"]:
            servers["judge"] = _create_judge(request["judge"], client)
        apps = {name: server.setup_webserver() for name, server in servers.items()}
    for name, app in apps.items():
        servers[name].setup_exception_middleware(app)
        await stack.enter_async_context(app.router.lifespan_context(app))
    root_app = Starlette(routes=[Mount(f"/{secret}/{name}", app) for name, app in apps.items()])
    http_server = uvicorn.Server(uvicorn.Config(root_app, log_config=None, access_log=False, lifespan="off"))
    serve_task = asyncio.create_task(http_server.serve([listener]))
    stack.push_async_callback(asyncio.wait, [serve_task])
    stack.callback(setattr, http_server, "should_exit", True)
    digest = hashlib.sha256(json.dumps([nemo_gym.__version__, values, episode_loop], default=str).encode())
    for path in list_source_paths(directory):
        digest.update(path.read_bytes())
    return episode_loop | {
        "url": f"{base_url}/server",
        "secret": secret,
        "is_step_based": {"/reset", "/step"} <= {getattr(route, "path", None) for route in apps["server"].routes},
        "example_path": str(directory / "data" / "example.jsonl"),
        "fingerprint": digest.hexdigest(),
    }


def _import_nemo_gym() -> None:
    """Import `nemo_gym`, and undo its changes to `print` and to the Hugging Face cache location."""
    original_print = builtins.print
    unset_variables = {"HF_HOME", "HF_DATASETS_CACHE"} - os.environ.keys()
    os.environ.update({name: os.environ.get(name, value) for name, value in _NO_TELEMETRY.items()})
    # Without a global configuration, NeMo Gym parses sys.argv with Hydra and asks a head server.
    os.environ.setdefault("NEMO_GYM_CONFIG_DICT", "{}")
    importlib.import_module("nemo_gym")
    builtins.print = original_print
    for name in unset_variables:
        os.environ.pop(name, None)


@contextmanager
def _enter_directory(directory: Path, is_worker: bool) -> Iterator[None]:
    """Make the server's modules importable. A worker also runs in `directory`, as NeMo Gym's own processes do."""
    if is_worker:
        os.chdir(directory)
    sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        if not is_worker:
            sys.path.remove(str(directory))


def _read_config(
    directory: Path, config_name: str | None, overrides: dict[str, Any]
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the server instance's name, its settings merged with `overrides`, and its agent's episode loop."""
    from omegaconf import OmegaConf

    paths_by_name = {path.stem: path for path in sorted(directory.glob("configs/*.yaml"))}
    if config_name is None and directory.name not in paths_by_name:
        names = [name for name, path in paths_by_name.items() if "resources_servers:" in path.read_text()]
        config_name = names[0] if len(names) == 1 else None
    config_name = config_name or directory.name
    if not (path := paths_by_name.get(config_name, Path(config_name))).is_file():
        raise LoadError(f"Set `config` in env_args to a YAML file or one of: {', '.join(paths_by_name)}.")
    document = OmegaConf.load(path)
    blocks = {name: block for name, block in OmegaConf.to_container(document).items() if isinstance(block, dict)}
    instance_names = [name for name, block in blocks.items() if directory.name in block.get("resources_servers", {})]
    if len(instance_names) != 1 or len(blocks[instance_names[0]]) != 1 or "config_paths" in document:
        raise LoadError(f"{path} should define exactly one instance of the server, without inheritance or includes.")
    (instance_name,) = instance_names
    episode_loop = _describe_episode_loop(blocks, instance_name)
    document = OmegaConf.merge(document, {instance_name: {"resources_servers": {directory.name: overrides}}})
    settings = document[instance_name].resources_servers[directory.name]
    return instance_name, OmegaConf.to_container(settings, resolve=True, throw_on_missing=True), episode_loop


def _describe_episode_loop(blocks: dict[str, Any], instance_name: str) -> dict[str, Any]:
    """Return `is_interactive` and `max_turns` of the instance's first agent whose loop Rollforge implements."""
    agents = [
        (agent_name, agent)
        for block in blocks.values()
        for agent_name, agent in block.get("responses_api_agents", {}).items()
        if (agent.get("resources_server") or {}).get("name") == instance_name
    ]
    for agent_name, agent in agents or [("simple_agent", {})]:
        if agent_name in _SUPPORTED_AGENTS:
            max_steps = agent.get("max_steps")
            return {
                "is_interactive": agent_name != _SINGLE_STEP_AGENT,
                "max_turns": max_steps if isinstance(max_steps, int) else None,
            }
    raise LoadError(
        f"It needs the episode loop of {agents[0][0]}. Start that agent with NeMo Gym, and give its address as env."
    )


def _import_server_class(directory: Path) -> Any:
    """Return the resources server class in app.py. Raise LoadError if it would start Ray."""
    from nemo_gym.base_resources_server import SimpleResourcesServer

    module = importlib.import_module(f"resources_servers.{directory.name}.app")
    source = (directory / "app.py").read_text(encoding="utf-8")
    classes = [getattr(module, name, None) for name in re.findall(r"(\w+)\.run_webserver\(", source)]
    server_class: Any = classes[0] if classes else None
    if not (isinstance(server_class, type) and issubclass(server_class, SimpleResourcesServer)):
        raise LoadError(f"{directory / 'app.py'} calls run_webserver() on no subclass of SimpleResourcesServer.")
    uses_ray = getattr(server_class, "ray_enabled", None)
    if uses_ray is None:
        sources = (path.read_bytes() for path in list_source_paths(directory))
        uses_ray = any(re.search(rb"^\s*(import|from) ray\b", source, re.MULTILINE) for source in sources)
    if uses_ray:
        raise LoadError("It runs its work on Ray. Start it with NeMo Gym, and give its address as env.")
    return server_class


def _validate_config(server_class: Any, values: dict[str, Any], request: dict[str, Any], directory: Path) -> Any:
    """Return the server's config object. Raise LoadError if it depends on a server that is not available."""
    config_class = server_class.model_fields["config"].annotation
    if unknown_names := request["overrides"].keys() - config_class.model_fields.keys():
        raise LoadError(
            f"overrides has '{min(unknown_names)}', which is not one of: {', '.join(config_class.model_fields)}."
        )
    config = config_class.model_validate(values | _UNUSED_ADDRESS)
    is_judge_disabled = any(getattr(config, name, None) is False for name in _JUDGE_SWITCHES)
    for name, value in config:
        server_type = getattr(value, "type", None)
        if server_type == "responses_api_models" and not (request["judge"] or is_judge_disabled):
            raise LoadError(f"Its {name} needs a model. Set judge_base_url and judge_model in env_args.")
        if server_type in ("resources_servers", "responses_api_agents"):
            raise LoadError(f"Its {name} is another server. Start both with NeMo Gym, and give its address as env.")
        if name in _SERVICE_SETTINGS and value and name not in request["overrides"]:
            raise LoadError(f"It uses an outside sandbox service. Set {name} in the overrides of env_args.")
        if "path" in name and isinstance(value, str) and value and (directory / value).is_file():
            setattr(config, name, str(directory / value))  # in process, the working directory is not the server's
    return config


def _create_server_client(judge_url: str | None) -> Any:
    """Return a `ServerClient` that sends the requests for every model server to `judge_url`."""
    from nemo_gym.server_utils import ServerClient
    from omegaconf import OmegaConf

    class JudgeClient(ServerClient):  # type: ignore[misc]
        def _resolve_base_url(self, server_name: str) -> str:
            if judge_url is None:
                raise LoadError(f"The server called '{server_name}'. Set judge_base_url and judge_model in env_args.")
            return judge_url

    return JudgeClient(head_server_config=_UNUSED_ADDRESS, global_config_dict=OmegaConf.create({}))


def _create_judge(judge: dict[str, str], client: Any) -> Any:
    """Return NeMo Gym's model server that translates Responses requests for a Chat Completions endpoint."""
    from responses_api_models.inference_provider.app import InferenceProvider, InferenceProviderConfig

    config = InferenceProviderConfig(name="judge", entrypoint="app.py", **_UNUSED_ADDRESS, **judge)
    return InferenceProvider(config=config, server_client=client)


def _kill_process_group_at_eof() -> None:
    """Wait until the parent closes stdin or dies, and then kill this process and those that it started."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.killpg(0, signal.SIGKILL)


async def _run_worker() -> None:
    request = json.loads(sys.stdin.readline())
    threading.Thread(target=_kill_process_group_at_eof, daemon=True).start()
    async with AsyncExitStack() as stack:
        with os.fdopen(os.dup(sys.stdout.fileno()), "w") as result_file:
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # servers print, which must not corrupt the result
            result_file.write(json.dumps(await start_server(request, stack)) + "\n")
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_run_worker())
