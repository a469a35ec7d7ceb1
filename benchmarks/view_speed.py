"""Times how quickly `rollforge view` renders and searches a large run, in Chromium."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import orjson
import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.viewer_runs import HEALTHY_METRICS, create_run_directory, launch_chromium, make_episode, start_viewer

from rollforge.config.evaluation import EvalSettings
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.runs.directory import EPISODES, METRICS, RunDirectory
from rollforge.types import TokenSequence

TASKS = 7473
PROMPT_TOKENS = 60
COMPLETION_TOKENS = 40
OTHER_METRICS = [
    "reward",
    "elapsed",
    "tokens",
    "turns",
    "forks",
    "grad_norm",
    "logprob_gap_max",
    "staleness",
    "sync_seconds",
]
CONTROL_METRICS = ["elapsed", "critic_loss", "q", "gap", "loss", "entropy", "alpha_loss", "alpha"]


def write_metrics(directory, steps, names):
    rng = random.Random(0)
    directory.append_records(METRICS, ({"step": step} | {name: rng.random() / 500 for name in names} for step in steps))


def write_episodes(directory, steps, groups, size):
    rng = random.Random(0)
    logprobs = [0.0] * PROMPT_TOKENS + [-rng.expovariate(1) for _ in range(COMPLETION_TOKENS)]
    loss_mask = [int(logprob < 0) for logprob in logprobs]
    sequence = TokenSequence([rng.randrange(49152) for _ in loss_mask], loss_mask, logprobs, [0] * len(loss_mask))
    tokens = {"sequences": orjson.Fragment(orjson.dumps([sequence])), "sampled_tokens": COMPLETION_TOKENS}

    def make_group(step, group):
        task = (step * groups + group) % TASKS
        question = f"A baker sold {task} rolls in April, and half as many in May. How many did she sell in all?"
        for sample in range(size):
            reward = float(rng.random() < 0.2 + 0.7 * step / len(steps))
            total = rng.randrange(9999)
            completion = f"In May she sold {task} / 2 rolls, and in April {task}. So in all she sold {total}."
            fields = {"reward": reward, "advantage": reward - 0.5, **tokens}
            yield make_episode(step, group, sample, f"task-{task}", question, completion, **fields)

    directory.append_records(
        EPISODES, (episode for step in steps for group in range(groups) for episode in make_group(step, group))
    )


def write_training_run(path, count, groups=8, size=8):
    directory = create_run_directory(path, group_size=size)
    steps = range(1, count // (groups * size) + 1)
    write_episodes(directory, steps, groups, size)
    write_metrics(directory, steps, [*HEALTHY_METRICS, *OTHER_METRICS])


def write_evaluation_run(path, count):
    directory = RunDirectory(path)
    directory.path.mkdir()
    directory.write_metadata(EvalSettings(model="m", env="sums", samples=8).to_record(), {})
    write_episodes(directory, [0], count // 8, 8)


def write_control_run(path, count):
    directory = RunDirectory(path)
    directory.path.mkdir()
    directory.write_metadata(ControlTrainSettings(algo="cql", log_every=1).to_record(), {})
    write_metrics(directory, range(1, count + 1), CONTROL_METRICS)


SHAPES = {
    "usual": write_training_run,
    "small-steps": lambda path, count: write_training_run(path, count, groups=1, size=2),
    "one-step": lambda path, count: write_training_run(path, count, groups=count // 8),
    "evaluation": write_evaluation_run,
    "hundred-runs": lambda path, count: [
        write_training_run(path / f"run-{index}", count // 100) for index in range(100)
    ],
    "control": write_control_run,
}


def benchmark_viewer(path, shape):
    def time_action(label, action, *selectors):
        start_time = time.perf_counter()
        action()
        for selector in selectors:
            page.evaluate(WAIT_FOR_TEXT, selector)
        print(f"  {label}: {time.perf_counter() - start_time:.2f} s")

    def time_search(label, route, *selectors):
        page.evaluate("app.go({tab: 'episodes', first_step: 1e9})")
        page.evaluate(WAIT_FOR_TEXT, ["#searched", "No episode"])
        time_action(label, lambda: page.evaluate("(route) => app.go({tab: 'episodes', ...route})", route), *selectors)

    with launch_chromium() as browser:
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        start_time = time.perf_counter()
        with start_viewer(path) as viewer:
            print(f"  Command to address: {time.perf_counter() - start_time:.2f} s")
            page.goto(viewer.url)
            page.evaluate(WAIT_FOR_TEXT, [".sample" if shape == "evaluation" else "#panels canvas", ""])
            print(f"  Command to the first page: {time.perf_counter() - start_time:.2f} s")
            page.evaluate(WAIT_FOR_TEXT, ["#status", "Live"])
            print(f"  Command to every step in the curves: {time.perf_counter() - start_time:.2f} s")
            if shape != "control":
                time_search("The newest episodes, with a group", {}, [".sample", ""])
            if shape == "usual":
                last = page.evaluate("app.listed[0].step")
                time_search("One step", {"first_step": last // 2, "last_step": last // 2}, [".sample", ""])
                time_search("One task across training", {"task": "task-77"}, ["#trail .key", "Scored in"])
                for label, route in [
                    ("Errors", {"outcome": "failed"}),
                    ("Text", {"text": "not there"}),
                    ("Reward", {"least_reward": 2}),
                ]:
                    time_search(
                        f"{label} that none has", route, ["#searched", "Searching"], ["#searched", "No episode"]
                    )
                page.evaluate("app.go({tab: 'episodes', least_reward: 3})")
                time_action(
                    "A new filter during a search", lambda: page.fill("[name=least_reward]", "1"), [".sample", ""]
                )
            print(f"  Memory of the server: {psutil.Process(viewer.process.pid).memory_info().rss / 2**20:.0f} MiB")
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        report = Path(directory, "report.html")
        subprocess.run([sys.executable, "-m", "rollforge", "view", path, "--export", report], check=True)
        print(f"  Report: {time.perf_counter() - start_time:.1f} s, {report.stat().st_size / 2**20:.1f} MiB")


# Resolves after the first frame in which the element `selector` contains `text`.
WAIT_FOR_TEXT = """async ([selector, text]) => {
    do await new Promise(requestAnimationFrame); while (!document.querySelector(selector)?.textContent.includes(text));
    await new Promise(setTimeout);
}"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="Missing runs are generated here, about 2.6 GB each.")
    parser.add_argument("--count", type=int, default=1_000_000, help="Episodes or, for control, logged steps.")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    for name in arguments.shapes:
        if not (arguments.directory / name).exists():
            SHAPES[name](arguments.directory / name, arguments.count)
        print(name)
        benchmark_viewer(arguments.directory / name, name)
