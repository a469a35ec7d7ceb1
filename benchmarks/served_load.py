"""Load test of a served environment: 4,000 concurrent sessions, and memory over 100,000 episodes with a tool call."""

import json
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.request import urlopen

import psutil
from served_env import COUNTER_ENV_SOURCE, build_eval_command, make_counter_row, start_endpoint, start_env_server

CONCURRENT_SESSIONS = 4000
EPISODES = 100_000
# Each episode blocks in its first tool call until all sessions are open. A synchronous tool runs on a thread.
BARRIER_ENV_SOURCE = f"""
import threading
barrier = threading.Barrier({CONCURRENT_SESSIONS}, timeout=120)
{COUNTER_ENV_SOURCE.replace("self.count += count", "self.count or barrier.wait(); self.count += count")}"""


def fetch_metric(server, name):
    lines = urlopen(f"{server.url}/metrics").read().decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))


def run_load_test(url, source, count, calls, concurrency):
    """Run `count` episodes, and return samples of (episodes scored, open sessions, server MB, client MB)."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        samples = []
        (directory / "counter.py").write_text(source)
        (directory / "tasks.jsonl").write_text(
            "".join(json.dumps(make_counter_row(index, calls)) + "\n" for index in range(count))
        )
        with start_env_server(f"{directory}/counter.py:Counter") as server:
            command = build_eval_command(server.env, directory / "tasks.jsonl", url, directory / "out", concurrency)
            start_time = time.time()
            with subprocess.Popen([*command, "--quiet", "--retries", "0"], stdout=subprocess.PIPE) as client:
                processes = [psutil.Process(child.pid) for child in (server.process, client)]
                while client.poll() is None:
                    counts = [fetch_metric(server, key) for key in ("rollforge_reward_count", "rollforge_sessions")]
                    samples.append([*counts, *(process.memory_info().rss / 1e6 for process in processes)])
                    time.sleep(0.25)
                summary = json.load(client.stdout)
    print(
        f"{summary['episodes']} episodes, {summary['failed']} failed, mean reward {summary['mean_reward']} (0.5 is"
        f" right), in {time.time() - start_time:.1f} s; "
        f"at most {max(sample[1] for sample in samples):.0f} sessions open,"
        f" and {max(sample[2] for sample in samples):.0f} MB in the server",
        flush=True,
    )
    return samples


def main():
    with start_endpoint() as url:
        run_load_test(url, BARRIER_ENV_SOURCE, CONCURRENT_SESSIONS, 3, CONCURRENT_SESSIONS)
        samples = run_load_test(url, COUNTER_ENV_SOURCE, EPISODES, 1, 256)
    for fraction in (0.05, 0.25, 0.5, 0.75, 0.99):
        episode_count, _, server, client = next(sample for sample in samples if sample[0] >= fraction * EPISODES)
        print(f"  after {episode_count:6.0f} episodes: server {server:.1f} MB, client {client:.1f} MB")


if __name__ == "__main__":
    main()
