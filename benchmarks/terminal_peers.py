"""The peers' side of terminal_episodes.py, which runs on each peer's own interpreter."""

import asyncio
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path


async def measure_episodes(run_episode, directory, episode_count, concurrency):
    """Return the episodes a second of `run_episode`, which takes a task's directory and returns its reward."""
    task_directories = sorted(path for path in directory.iterdir() if path.is_dir())
    semaphore = asyncio.Semaphore(concurrency)

    async def run_checked_episode(task_directory):
        async with semaphore:
            reward = await run_episode(task_directory)
        assert reward == 1, f"{task_directory.name} earned {reward}"

    await run_checked_episode(task_directories[0])
    start_time = time.perf_counter()
    await asyncio.gather(*map(run_checked_episode, itertools.islice(itertools.cycle(task_directories), episode_count)))
    return episode_count / (time.perf_counter() - start_time)


async def run_harbor_episode(task_directory):
    """Run a trial with Harbor's oracle agent."""
    from harbor.models.trial.config import TrialConfig
    from harbor.trial.trial import Trial

    with tempfile.TemporaryDirectory() as name:
        compose_path = Path(name, "compose.yaml")
        compose_path.write_text("services: {main: {network_mode: none}}")
        environment = {"type": "podman", "delete": False, "extra_docker_compose": [compose_path]}
        config = TrialConfig(
            task={"path": task_directory}, agent={"name": "oracle"}, environment=environment, trials_dir=name
        )
        result = await (await Trial.create(config)).run()
    return result.verifier_result.rewards["reward"] if result.verifier_result else result.exception_info


async def run_nemo_gym_episode(task_directory):
    """Call NeMo Gym's sandbox without its servers. It has no private /logs, so the paths are relative."""
    from nemo_gym.sandbox import AsyncSandbox, SandboxSpec

    sandbox = AsyncSandbox({"local": {}})
    await sandbox.start(SandboxSpec())
    try:
        for path in (task_directory / "environment").iterdir():
            await sandbox.upload(path, path.name)
        await sandbox.exec((task_directory / "solution/solve.sh").read_text())
        await sandbox.exec((task_directory / "tests/test.sh").read_text().replace("/logs/verifier/", ""))
        with tempfile.NamedTemporaryFile() as file:
            await sandbox.download("reward.txt", file.name)
            return float(Path(file.name).read_text())
    finally:
        await sandbox.stop()


if __name__ == "__main__":
    peer, directory, episode_count, concurrency = sys.argv[1:]
    run_episode = {"harbor": run_harbor_episode, "nemo_gym": run_nemo_gym_episode}[peer]
    print(json.dumps(asyncio.run(measure_episodes(run_episode, Path(directory), int(episode_count), int(concurrency)))))
