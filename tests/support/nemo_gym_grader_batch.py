"""The script that nemo_gym_graders.py runs in NeMo Gym's interpreter. Arguments: JOB_PATH REWARDS_PATH."""

import asyncio
import importlib
import json
import sys
from pathlib import Path
from typing import get_type_hints
from unittest.mock import MagicMock

import resources_servers
from nemo_gym.base_resources_server import SimpleResourcesServer
from nemo_gym.server_utils import ServerClient


def create_server(job):
    """Return the job's resources server, without starting its web server."""
    sys.path.insert(0, str(Path(next(iter(resources_servers.__path__)), job["server"])))
    app = importlib.import_module("app")
    exec(job["setup"], {"app": app})
    (server_class,) = (subclass for subclass in SimpleResourcesServer.__subclasses__() if subclass.__module__ == "app")
    config_class = server_class.model_fields["config"].annotation
    config = config_class(host="127.0.0.1", port=0, entrypoint="app.py", name=job["server"], **job["config"])
    return server_class(config=config, server_client=MagicMock(spec=ServerClient))


async def grade_requests(job):
    server = create_server(job)
    handler = getattr(server, job["route"])
    request_class = get_type_hints(handler)["body"]
    semaphore = asyncio.Semaphore(job["concurrency"])

    async def grade_request(request):
        async with semaphore:
            response = await handler(request_class.model_validate(request))
        return response.reward if job["route"] == "verify" else response.rewards

    return await asyncio.gather(*map(grade_request, job["requests"]))


if __name__ == "__main__":
    rewards = asyncio.run(grade_requests(json.loads(Path(sys.argv[1]).read_text())))
    Path(sys.argv[2]).write_text(json.dumps(rewards))
