"""Runs NeMo Gym's graders on a batch of responses, in one subprocess of NeMo Gym's interpreter."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from support.nemo_gym_servers import NEMO_GYM_VENV

_BATCH_SCRIPT = Path(__file__).with_name("nemo_gym_grader_batch.py")
_NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_OFFLINE": "1",
}


def make_message_item(text):
    """Return a Responses output item for an assistant message."""
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "msg", "role": "assistant", "status": "completed", "content": content}


def make_verify_request(row, output):
    """Return the body of a /verify request. `output` is a completion's text or a list of Responses output items."""
    response = {
        "id": "resp",
        "object": "response",
        "created_at": 0,
        "model": "policy",
        "output": [make_message_item(output)] if isinstance(output, str) else output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }
    return {"responses_create_params": {"input": [{"role": "user", "content": "?"}]}, **row, "response": response}


def grade_with_nemo_gym(server, requests, config=None, setup="", concurrency=8, route="verify"):
    """Return the reward that `resources_servers/<server>/app.py` gives each /verify request.

    `config` has the fields of the server's config class. `setup` is Python source that runs before the server is
    created, with the server's module as `app`. The route "compare" takes a group in each request, and gives a list.
    """
    job = {"server": server, "config": config or {}, "setup": setup, "concurrency": concurrency, "requests": requests}
    job["route"] = route
    with tempfile.TemporaryDirectory() as directory:
        job_path = Path(directory, "job.json")
        rewards_path = Path(directory, "rewards.json")
        job_path.write_text(json.dumps(job))
        process = subprocess.run(
            [NEMO_GYM_VENV / "bin/python", "-P", _BATCH_SCRIPT, job_path, rewards_path],
            env={"PATH": os.environ["PATH"], "HOME": directory} | _NO_TELEMETRY,
            cwd=directory,
            capture_output=True,
            text=True,
            check=False,
        )
        assert process.returncode == 0, process.stderr[-4000:]
        return json.loads(rewards_path.read_text())


def read_example_rollouts(server):
    """Return the rollouts that NeMo Gym ships for `server` as /verify requests, and their recorded rewards."""
    (data_directory,) = NEMO_GYM_VENV.glob(f"lib/*/site-packages/resources_servers/{server}/data")
    rows, rollouts = (
        list(map(json.loads, (data_directory / name).read_text().splitlines()))
        for name in ("example.jsonl", "example_rollouts.jsonl")
    )
    rows_by_prompt = {_get_prompt(row): row for row in rows}
    requests = [
        make_verify_request(rows_by_prompt[_get_prompt(rollout)], rollout["response"]["output"]) for rollout in rollouts
    ]
    return requests, [rollout["reward"] for rollout in rollouts]


def _get_prompt(record):
    last_item = record["responses_create_params"]["input"][-1]
    return last_item.get("content") or last_item["output"]
