"""Times the operations that need no model weights, from the CLI and from Python, at several input sizes.

`growth` is the marginal time per item at ten times the typical size, divided by that at the typical size. A value above
1 indicates superlinear cost. Arguments select the cases whose names contain one of them.
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir, closing
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import count, product
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv
from pyarrow import parquet
from trainers import HERE, MODEL

import rollforge
from rollforge.config.evaluation import CheckSettings
from rollforge.config.rollout import PromptSettings
from rollforge.config.train import TrainSettings
from rollforge.data.record_store import RecordStore
from rollforge.data.task_store import store_tasks
from rollforge.data.tool_calls import make_tool_call
from rollforge.envs.mixture import EnvMixture
from rollforge.evaluation.summary import summarize_episodes
from rollforge.runs.directory import EPISODES, RunDirectory
from rollforge.types import Episode
from rollforge.utils.progress import Progress

WORDS = "a the of train leaves how many apples does she have, after 12 days; half 3.5 more than Zoë left".split()  # noqa: SIM905
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
TABLE = "CREATE TABLE t (x); INSERT INTO t VALUES (1), (2);"
CALL = {"name": "add", "arguments": {"amount": 1}}
EXAMPLE_SIZES = [(400, 1, 60), (4000, 1, 60), (400, 1, 600), (200, 3, 60), (200, 30, 60)]  # rows, turns, words
# For each grader: its typical episode count, its task fields, and the ending of a correct completion.
GRADERS = {
    "sums": (1000, {"answer": "12"}, "12"),
    "mcqa": (1000, {"options": ["red", "green"], "answer": "A"}, r"\boxed{A}"),
    "math": (1000, {"answer": "12"}, r"\boxed{12}"),
    "math, formulas": (50, {"answer": r"\frac{7}{8}"}, r"\boxed{0.875}"),
    "function_call": (1000, {"expected_answers": [CALL]}, CALL),
    "structured_output": (200, {"schema": SCHEMA}, '{"name": "Miso", "age": 3}'),
    "judge": (200, {"answer": "Paris"}, "The capital"),
    "reasoning_gym": (200, {"answer": "12", "metadata": {"source_dataset": "basic_arithmetic"}}, "<answer>12</answer>"),
    "code": (10, {"unit_tests": {"inputs": ["3"], "outputs": ["6"]}}, "```python\nprint(2 * int(input()))\n```"),
    "sql": (10, {"setup": TABLE, "answer": "3"}, "```sql\nSELECT sum(x) FROM t\n```"),
}


@dataclass
class Case:
    typical_size: int
    # Maps a size to the CLI arguments and the equivalent Python call.
    prepare: Callable[[int], tuple[list, Callable[[], object] | None]]


def generate_text(word_count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=word_count))


def write_task_file(suffix, size):
    question = generate_text(30)
    path = Path(f"tasks-{size}.{suffix}")
    options = {letter: generate_text(6, seed) for seed, letter in enumerate("ABCD")}
    rows = [{"question": f"{question} ({index})", **options, "answer": "D"} for index in range(size)]
    if suffix == "parquet":
        parquet.write_table(pa.Table.from_pylist(rows), path)
    elif suffix == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([rows[0], *map(dict.values, rows)])
    else:
        path.write_text(json.dumps(rows) if suffix == "json" else "\n".join(map(json.dumps, rows)))
    return str(path)


def prepare_load_case(suffix, size):
    path = write_task_file(suffix, size)
    return ["env", "check", "mcqa", "--tasks", path], lambda: rollforge.check_environment("mcqa", tasks=path)


@cache
def get_renderer():
    from rollforge.chat.loading import load_renderer

    return load_renderer(PromptSettings(model=MODEL))


def prepare_render_case(size):
    from rollforge.chat.length_filter import filter_tasks_by_length

    Path("prompts.jsonl").write_text("\n".join(json.dumps({"prompt": generate_text(60, seed)}) for seed in range(size)))
    settings = CheckSettings(env=lambda reply, task: 0, tasks="prompts.jsonl")
    tasks = list(EnvMixture(settings).load_tasks(settings.tasks, "train", settings))
    loaded = get_renderer()
    return ["tokens", "prompts.jsonl", "--model", MODEL], lambda: filter_tasks_by_length(tasks, loaded, None)


def write_examples_file(algo, rows, turns, word_count):
    def make_message(role, *seed):
        return {"role": role, "content": generate_text(word_count, str(seed))}

    with Path(path := f"{algo}-{rows}-{turns}-{word_count}.jsonl").open("w") as file:
        for row in range(rows):
            *prompt, completion = (
                make_message(("user", "assistant")[index % 2], row, index) for index in range(2 * turns)
            )
            pair = {"prompt": prompt, "chosen": [completion], "rejected": [make_message("assistant", row)]}
            print(json.dumps(pair if algo == "dpo" else {"messages": [*prompt, completion]}), file=file)
    return path


def render_with_rollforge(algo, path):
    from rollforge.data.examples import read_examples
    from rollforge.training.dataset_source import DatasetSource

    settings = TrainSettings(model=MODEL, algo=algo, data=path)
    with closing(RecordStore()) as rows, closing(RecordStore()) as rendered:
        stored_examples = read_examples(settings.data, rows, settings, "data")
        if DatasetSource(
            stored_examples, rendered, len(stored_examples), get_renderer(), settings, Progress(quiet=True)
        ).too_long_count:
            raise SystemExit(f"Some of {path} were too long.")


def render_with_datasets(algo, path):
    """Tokenize the examples with the calls that TRL's trainers use, omitting their loss masks."""
    os.environ["HF_DATASETS_OFFLINE"] = "1"  # or it reports each load to the hub
    import datasets

    def tokenize_messages(messages, **options):
        return tokenizer.apply_chat_template(messages, **options)["input_ids"]

    def tokenize_pair(row):
        prompt = tokenize_messages(row["prompt"], add_generation_prompt=True)
        return {
            "ids": [
                prompt,
                *(tokenize_messages(row["prompt"] + row[side])[len(prompt) :] for side in ("chosen", "rejected")),
            ]
        }

    tokenizer = get_renderer().tokenizer
    datasets.disable_progress_bars()
    rows = datasets.load_dataset("json", data_files=path, split="train", cache_dir=tempfile.mkdtemp(dir="."))
    # An explicit fingerprint avoids hashing the tokenizer.
    return rows.map(
        tokenize_pair if algo == "dpo" else lambda row: {"ids": [tokenize_messages(row["messages"])]},
        new_fingerprint="ids",
    )


def benchmark_examples():
    """Time reading and rendering examples while scaling the rows, the turns or the words per message tenfold."""
    for algo, (rows, turns, word_count) in product(("sft", "dpo"), EXAMPLE_SIZES):
        if (rows, turns, word_count) == EXAMPLE_SIZES[0]:
            for job in (render_with_rollforge, render_with_datasets):  # imports
                job(algo, write_examples_file(algo, 2, 1, 5))
        path = write_examples_file(algo, rows, turns, word_count)
        rollforge_seconds, datasets_seconds = (
            time_call(partial(job, algo, path)) for job in (render_with_rollforge, render_with_datasets)
        )
        print(
            f"examples, {algo}: {rows:>5} rows of {turns:>2} turns of {word_count:>3} words  {rollforge_seconds:5.2f} s"
            f"  datasets with apply_chat_template {datasets_seconds:5.2f} s  "
            f"ratio {datasets_seconds / rollforge_seconds:.2f}",
            flush=True,
        )


def write_evaluation_run(grader, size, env_args=None):
    """Write an evaluation with one correct completion per task, after 200 words of reasoning. Return its path."""
    env = grader.partition(",")[0]
    (_, fields, answer) = GRADERS[grader]
    rows = [{"prompt": f"Question {index}", **fields} for index in range(size)]
    settings = CheckSettings(env=env, tasks=rows, env_args=env_args or {})
    directory = RunDirectory(tempfile.mkdtemp(dir="."))
    tasks = list(EnvMixture(settings).load_tasks(settings.tasks, "train", settings))
    tool_call_fields = {"tool_calls": [make_tool_call("c", **answer)]} if answer is CALL else {}
    completion = {"role": "assistant", "content": f"<think>{generate_text(200)}</think>\n{answer}"} | tool_call_fields
    directory.write_metadata(settings.to_record(), {})
    store_tasks(directory, tasks)
    directory.append_records(
        EPISODES, (Episode(task.id, 0, 0, 0, [*task.messages, completion], reward=1.0, env=env) for task in tasks)
    )
    return str(directory.path)


def prepare_grade_case(grader, url, size):
    env = grader.partition(",")[0]
    run = write_evaluation_run(grader, size, {"model": "m", "base_url": f"{url}/v1"} if env == "judge" else None)

    def score_run():
        summary = rollforge.score(run, env=env, quiet=True)
        if (summary["episodes"], summary["mean_reward"]) != (size, 1):
            raise SystemExit(f"{grader} did not score every completion as correct: {summary}")

    return ["score", run, "--env", env], score_run


def prepare_compare_case(size):
    run = write_evaluation_run("math", size)
    return ["compare", run, run], lambda: rollforge.compare(run, run)


def write_offline_dataset(suffix, size):
    """Write `size` steps, in episodes of 100 with 8 observation features, and return the path."""
    rng = np.random.default_rng(0)
    path = f"steps-{size}.{suffix}"
    columns = {name: rng.normal(size=size).round(5) for name in [*(f"obs_{n}" for n in range(8)), "action", "reward"]}
    columns |= {"episode": np.arange(size) // 100, "terminated": np.arange(size) % 100 == 99}
    if suffix == "jsonl":
        Path(path).write_text("\n".join(map(json.dumps, pa.table(columns).to_pylist())))
    else:
        (arrow_csv.write_csv if suffix == "csv" else parquet.write_table)(pa.table(columns), path)
    return path


def prepare_inspect_case(suffix, size):
    if suffix == "minari":
        path = rollforge.convert_data(write_offline_dataset("parquet", size), f"steps-{size}")["out"]
    else:
        path = write_offline_dataset(suffix, size)
    return ["data", "inspect", path], lambda: rollforge.inspect_data(path)


def prepare_convert_case(size):
    path = write_offline_dataset("parquet", size)
    names = (f"set-{size}-{index}" for index in count())
    return ["data", "convert", path, "--out", next(names)], lambda: rollforge.convert_data(path, next(names))


def time_call(job):
    start_time = time.perf_counter()
    job()
    return time.perf_counter() - start_time


def run_cli(arguments):
    result = subprocess.run(
        [sys.executable, "-m", "rollforge", *arguments], capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{result.stdout}{result.stderr}")


def benchmark_case(name, case):
    """Print the times of `case` at a small and a large size, and its growth."""
    small = max(2, case.typical_size // 100)
    large = 10 * case.typical_size
    cli_seconds = {}
    python_seconds = {}
    for size in (small, case.typical_size, large):
        arguments, function = case.prepare(size)
        if size == small:
            function()  # imports
        python_seconds[size] = time_call(function)
        if size != case.typical_size:
            cli_seconds[size] = time_call(partial(run_cli, [*arguments, "--json"]))
    item_seconds = {
        size: (python_seconds[size] - python_seconds[small]) / (size - small) for size in (case.typical_size, large)
    }
    print(
        f"{name:<26}{small:>6} and {large:>7}  command {cli_seconds[small]:5.2f} s, {cli_seconds[large]:5.2f} s"
        f"  Python {python_seconds[small]:5.3f} s, {python_seconds[large]:5.2f} s"
        f"  each {1e6 * item_seconds[large]:7.1f} us  "
        f"growth {item_seconds[large] / item_seconds[case.typical_size]:.1f}",
        flush=True,
    )


def benchmark_start_up():
    for arguments in (["--help"], ["train", "--help"], ["env", "list"]):
        print(
            f"start-up, {' '.join(arguments):<16}{min(time_call(partial(run_cli, arguments)) for _ in range(3)):5.2f} s"
        )
    code = [sys.executable, "-c", "from rollforge import evaluate, train"]
    print(
        f"start-up, {'import':<16}{min(time_call(partial(subprocess.run, code, check=True)) for _ in range(3)):5.2f} s"
    )


def benchmark_majority_vote():
    """Time the summary of 30 tasks whose wrong answers have a heavy-tailed distribution."""
    for samples in (16, 64, 256):
        rng = random.Random(0)
        episodes = []
        for task, sample in product(range(30), range(samples)):
            answer = "right" if rng.random() < task / 30 else str(int(rng.paretovariate(0.4)))
            episodes.append(asdict(Episode(str(task), 0, task, sample, [], reward=answer == "right", answer=answer)))
        print(
            f"cons@k, 30 tasks of {samples:>3} samples  "
            f"{time_call(partial(summarize_episodes, episodes, False)):5.2f} s"
        )


def benchmark_first_request(url):
    for size in (200, 20_000, 200_000):
        arguments = [
            "eval",
            "--env",
            "mcqa",
            "--tasks",
            write_task_file("jsonl", size),
            "--model",
            "m",
            "--out",
            f"eval-{size}",
        ]
        urlopen(f"{url}/times")
        start_time = time.time()
        with subprocess.Popen(
            [sys.executable, "-m", "rollforge", *arguments, "--base-url", f"{url}/v1", "--quiet"]
        ) as job:
            while not (times := json.load(urlopen(f"{url}/times"))):
                if job.poll():
                    raise SystemExit("The evaluation failed.")
                time.sleep(0.05)
            job.kill()
        print(f"first request of eval, {size:>7} rows  {times[0] - start_time:5.2f} s", flush=True)


def main(url):
    cases = {
        f"load {extension}": Case(10_000, partial(prepare_load_case, extension))
        for extension in ("jsonl", "json", "csv", "parquet")
    }
    cases["render"] = Case(1000, prepare_render_case)
    cases |= {
        f"grade {name}": Case(typical_size, partial(prepare_grade_case, name, url))
        for name, (typical_size, *_) in GRADERS.items()
    }
    cases["compare"] = Case(5000, prepare_compare_case)
    for suffix, typical_size in {"csv": 100_000, "parquet": 100_000, "jsonl": 20_000, "minari": 20_000}.items():
        cases[f"inspect {suffix}"] = Case(typical_size, partial(prepare_inspect_case, suffix))
    cases["convert"] = Case(50_000, prepare_convert_case)
    jobs = {
        "start-up": benchmark_start_up,
        "cons@k": benchmark_majority_vote,
        "examples": benchmark_examples,
        "first request": partial(benchmark_first_request, url),
    }
    for name, job in (jobs | {name: partial(benchmark_case, name, case) for name, case in cases.items()}).items():
        if any(pattern in name for pattern in sys.argv[1:] or [""]):
            job()


if __name__ == "__main__":
    with (
        subprocess.Popen([sys.executable, HERE / "endpoint_server.py"], stdout=subprocess.PIPE, text=True) as server,
        tempfile.TemporaryDirectory() as scratch,
        chdir(scratch),
    ):
        try:
            main(f"http://127.0.0.1:{server.stdout.readline().strip()}")
        finally:
            server.terminate()
