"""Terminal episodes a second, beside Harbor on Podman and NeMo Gym's unisolated `local` provider.

An episode starts a sandbox, runs the task's solution, runs its tests and reads the reward, which must be 1. Start-up
and a first episode are not timed. Run it in a network namespace that has only loopback.
"""

import argparse
import asyncio
import json
import os
import subprocess
import tempfile
from pathlib import Path

from terminal_peers import measure_episodes

from rollforge.config.evaluation import CheckSettings
from rollforge.envs.builtin.harbor.files import write_tree
from rollforge.envs.builtin.harbor.generated import generate_task
from rollforge.envs.mixture import EnvMixture
from rollforge.rollout.policy import ScriptedPolicy
from rollforge.rollout.runner import EpisodeRunner

FAMILIES = ("copy-file", "count-lines", "filter-log", "rename-file", "sort-numbers", "delete-file")


def write_tasks(directory, image):
    for family in FAMILIES:
        write_tree(generate_task(f"{family}-0"), directory / family)
        if image:  # Harbor's no-network mode would start a second container
            (directory / family / "task.toml").write_text(f'[environment]\ndocker_image="{image}"\nworkdir="/app"\n')
    return directory


async def measure_rollforge(directory, episode_count, concurrency):
    settings = CheckSettings(env="harbor", tasks=directory, env_args={"network": False})
    mixture = EnvMixture(settings)
    tasks = {task.id: task for task in mixture.load_tasks(settings.tasks, "train", settings)}
    runner = EpisodeRunner(mixture.environments, max_turns=1, retries=0)

    async def run_episode(task_directory):
        call = {"name": "bash", "arguments": {"command": (task_directory / "solution/solve.sh").read_text()}}
        return (await runner.run_episode(ScriptedPolicy.from_script([call]), tasks[task_directory.name], 0)).reward

    return await measure_episodes(run_episode, directory, episode_count, concurrency)


def measure_peer(python, peer, directory, episode_count, concurrency):
    command = [python, Path(__file__).with_name("terminal_peers.py"), peer, directory, episode_count, concurrency]
    variables = {"HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    variables["PATH"] = f"{os.environ['PATH']}:{Path(python).parent}"  # for podman-compose
    result = subprocess.run(list(map(str, command)), env=os.environ | variables, stdout=subprocess.PIPE, check=True)
    return json.loads(result.stdout.splitlines()[-1])


def print_rate(label, episodes_per_second):
    print(f"{label}: {episodes_per_second:.2f} episodes/s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=120)
    parser.add_argument("--container-episodes", type=int, default=12)
    parser.add_argument("--concurrency", type=int, default=6)
    parser.add_argument("--image", help="a local Podman image with bash, coreutils, findutils, grep and tar")
    parser.add_argument("--harbor-python", help="an interpreter with harbor and podman-compose; needs --image")
    parser.add_argument("--nemo-gym-python", help="an interpreter with nemo-gym")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        workload = (write_tasks(Path(name, "host"), None), arguments.episodes, arguments.concurrency)
        print_rate("Rollforge, bubblewrap", asyncio.run(measure_rollforge(*workload)))
        if arguments.nemo_gym_python:
            print_rate("NeMo Gym, no isolation", measure_peer(arguments.nemo_gym_python, "nemo_gym", *workload))
        if arguments.image:
            directory = write_tasks(Path(name, "image"), arguments.image)
            workload = (directory, arguments.container_episodes, arguments.concurrency)
            print_rate("Rollforge, Podman", asyncio.run(measure_rollforge(*workload)))
            if arguments.harbor_python:
                print_rate("Harbor, Podman", measure_peer(arguments.harbor_python, "harbor", *workload))


if __name__ == "__main__":
    main()
