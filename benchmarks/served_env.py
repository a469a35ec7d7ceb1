"""Rollouts per second, start-up time and idle memory of an environment served over HTTP, compared with NeMo Gym.

ROLLFORGE_TEST_NEMO_GYM names NeMo Gym's virtual environment. Its Ray makes outbound requests, so run this in a
loopback-only network namespace.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import psutil
from eval_endpoint import OPTIONS, QUESTION
from trainers import HERE, run_and_measure

sys.path.append(str(HERE.parent / "tests"))
from support.nemo_gym_servers import COUNTER_ENV_SOURCE, SKIP_REASON, NemoGymCluster
from support.servers import start_env_server

ROLLOUTS = 2048
CONCURRENCY = 256


def make_mcqa_row(index):
    messages = [{"role": "user", "content": "\n".join([QUESTION.format(index), *OPTIONS])}]
    options = [{letter: text} for letter, text in zip("ABCD", OPTIONS, strict=True)]
    return {"responses_create_params": {"input": messages}, "options": options, "expected_answer": "AD"[index % 2]}


def make_counter_row(index, calls=3):
    parameters = {"type": "object", "properties": {"count": {"type": "integer"}}}
    tools = [{"type": "function", "name": "increment_counter", "parameters": parameters, "strict": False}]
    request = {
        "input": [{"role": "user", "content": f"Add 1 {'once' if calls == 1 else 'three times'}. ({index})"}],
        "tools": tools,
    }
    return {"responses_create_params": request, "initial_count": 0, "expected_count": calls + index % 2}


@contextmanager
def start_endpoint():
    with subprocess.Popen([sys.executable, HERE / "endpoint_server.py"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{server.stdout.readline().strip()}"
        finally:
            server.terminate()


def build_eval_command(env, tasks, url, out, concurrency):
    flags = ["--env", env, "--tasks", tasks, "--model", "m", "--base-url", f"{url}/v1", "--out", out, "--json"]
    return [sys.executable, "-m", "rollforge", "eval", *map(str, flags), "--concurrency", str(concurrency)]


def measure_server(name, pid, start_time, url, collect):
    """Print a server's start-up time and idle memory, and return its rollouts per second overall and while sending.

    Half of the tasks are answered correctly. Memory is PSS, which counts a shared page once.
    """
    ready = time.time() - start_time
    time.sleep(1)
    processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    sizes = [process.memory_full_info() for process in processes if process.status() != psutil.STATUS_ZOMBIE]
    urlopen(f"{url}/times")
    start_time = time.time()
    rewards = collect()
    command_rate = ROLLOUTS / (time.time() - start_time)
    (first, last) = json.load(urlopen(f"{url}/times"))
    if (len(rewards), sum(rewards)) != (ROLLOUTS, ROLLOUTS / 2):
        raise SystemExit(f"{name} gave {len(rewards)} rewards, which add up to {sum(rewards)}.")
    print(
        f"  {name:<10} ready in {ready:5.2f} s  idle {sum(size.pss for size in sizes) / 1e6:5.0f} MB"
        f" (resident {sum(size.rss for size in sizes) / 1e6:.0f}) in {len(sizes)} processes"
        f"  whole command {command_rate:5.0f}/s  while sending {ROLLOUTS / (last - first):5.0f}/s",
        flush=True,
    )
    return command_rate, ROLLOUTS / (last - first)


def read_rewards(path):
    return [json.loads(line)["reward"] for line in path.read_text().splitlines()]


def compare_servers(url, directory, gym_server, rollforge_env, make_row):
    rows = [make_row(index) for index in range(ROLLOUTS)]
    gym = NemoGymCluster(directory)
    (directory / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    gym.add_model("policy_model", f"{url}/v1")
    gym.add_environment("env", gym_server)

    def collect_gym_rewards():
        return read_rewards(gym.collect_rollouts("theirs", {"env": rows}, "--concurrency", str(CONCURRENCY)))

    def collect_rollforge_rewards():
        run_and_measure(build_eval_command(server.env, directory / "tasks.jsonl", url, directory / "ours", CONCURRENCY))
        return read_rewards(directory / "ours/episodes.jsonl")

    start_time = time.time()
    with gym.start_servers():
        gym_rates = measure_server("NeMo Gym", gym.pid, start_time, url, collect_gym_rewards)
    time.sleep(2)
    start_time = time.time()
    with start_env_server(rollforge_env) as server:
        rollforge_rates = measure_server("Rollforge", server.process.pid, start_time, url, collect_rollforge_rewards)
    print(
        f"  {rollforge_rates[0] / gym_rates[0]:.1f}x for the whole command, "
        f"{rollforge_rates[1] / gym_rates[1]:.1f}x while sending",
        flush=True,
    )


def main():
    if SKIP_REASON:
        raise SystemExit(f"This {SKIP_REASON}.")
    with start_endpoint() as url, tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        print("One turn")
        compare_servers(url, Path(first), "mcqa", "mcqa", make_mcqa_row)
        print("Four model calls and three tool calls")
        Path(second, "counter.py").write_text(COUNTER_ENV_SOURCE)
        compare_servers(
            url, Path(second), "example_session_state_mgmt", f"{second}/counter.py:Counter", make_counter_row
        )


if __name__ == "__main__":
    main()
