"""Rollouts per second against a zero-latency endpoint at several sizes, compared with a minimal aiohttp client."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import urlopen

import aiohttp
from trainers import HERE, run_and_measure

CONCURRENCY = 256
QUESTION = "Which of the following best describes what a barometer measures at sea level on a calm day? (number {})"
OPTIONS = ["The speed of the wind", "The moisture in the air", "The depth of the rain", "The pressure of the air"]


async def measure_baseline_rate(url, count=20_000):
    """Return the requests per second of a minimal aiohttp client."""
    prompt = "\n".join([QUESTION, *OPTIONS])
    remaining = iter(range(count))
    payload = {"model": "m", "messages": [{"role": "user", "content": prompt}]}

    async def send_requests():
        for _ in remaining:
            async with session.post(f"{url}/v1/chat/completions", json=payload) as response:
                await response.json()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        start_time = time.perf_counter()
        await asyncio.gather(*(send_requests() for _ in range(CONCURRENCY)))
    return count / (time.perf_counter() - start_time)


def time_evaluation(label, url, env, count, baseline_rate):
    """Run `rollforge eval` on `count` tasks, and print its throughput with and without process start-up."""
    with tempfile.TemporaryDirectory() as directory:
        with Path(directory, "tasks.jsonl").open("w") as file:
            for index in range(count):
                row = {"question": QUESTION.format(index), "options": OPTIONS, "answer": "D"}
                print(json.dumps(row if env == "mcqa" else {"prompt": "Count to 3.", "target": 3}), file=file)
        command = [sys.executable, "-m", "rollforge", "eval", "--env", env, "--tasks", f"{directory}/tasks.jsonl"]
        command += ["--json", "--model", "m", "--base-url", f"{url}/v1", "--concurrency", str(CONCURRENCY)]
        command += ["--out", f"{directory}/out"]
        urlopen(f"{url}/times")
        start_time = time.time()
        output, peak = run_and_measure(command)
        seconds = time.time() - start_time
        (first, last) = json.load(urlopen(f"{url}/times"))
    if json.loads(output)["episodes"] != count:
        raise SystemExit(f"Not every episode was scored: {output}")
    print(
        f"{label:<12}{count:>8} episodes  {seconds:6.1f} s"
        f"  whole command {count / seconds:5.0f}/s ({count / seconds / baseline_rate:4.0%})"
        f"  while sending {count / (last - first):5.0f}/s ({count / (last - first) / baseline_rate:4.0%})"
        f"  first request at {first - start_time:4.2f} s  peak {peak * 1024:.0f} MiB",
        flush=True,
    )


def main():
    with subprocess.Popen([sys.executable, HERE / "endpoint_server.py"], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = f"http://127.0.0.1:{server.stdout.readline().strip()}"
            baseline_rate = max(asyncio.run(measure_baseline_rate(url)) for _ in range(2))
            print(f"bare aiohttp client: {baseline_rate:.0f} requests/s", flush=True)
            for count in (2048, 20_000, 200_000):
                time_evaluation("mcqa", url, "mcqa", count, baseline_rate)
            time_evaluation("three tools", url, "rollforge.cli.env.scaffold:Counter", 8192, baseline_rate)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
