"""GRPO and SFT steps on one GPU, compared with TRL, and the throughput of `eval` and `serve model`.

It runs offline, on random weights. docs/performance.md has the method and the results.
"""

import argparse
import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import cycle, pairwise
from pathlib import Path
from statistics import median

import aiohttp
from tokenizers import Tokenizer
from trainers import HERE, format_flags, run_and_measure, run_trl

H100_BFLOAT16_FLOPS = 989e12  # dense, from the data sheet; the H200's is the same
STEP_COUNT = 4


@dataclass(frozen=True)
class Workload:
    shape: str
    prompt_count: int
    group_size: int
    new_tokens: int
    limit_seconds: float | None  # at 798 TFLOP/s and 3.0 TB/s, which an H100 reaches
    trl_options: dict
    prompt_tokens: int = 0  # 0 is a GSM8K question
    step_count: int = STEP_COUNT
    trl_step_count: int = 2
    settings: dict = field(default_factory=dict)


WORKLOADS = {
    "small": Workload("qwen2.5-1.5b", 32, 8, 256, 1.15, {"micro_batch": 64}),
    "long-prompts": Workload("qwen2.5-1.5b", 8, 16, 64, 0.72, {"micro_batch": 4}, prompt_tokens=4000),
    "long-completions": Workload("qwen2.5-1.5b", 8, 8, 4096, 12.8, {"micro_batch": 4}, step_count=2, trl_step_count=1),
    "large": Workload("qwen3-8b", 16, 8, 128, 1.38, {"micro_batch": 16}, settings={"lora_rank": 16}),
    "untuned": Workload("llama-3.2-1b", 21, 5, 300, None, {"micro_batch": 35}, prompt_tokens=700),
}
PARTS = [*WORKLOADS, "sft", "eval", "serve"]
SFT_BATCH_SIZE = 64
SFT_COMPLETION_TOKENS = 900


class Benchmark:
    def __init__(self, arguments):
        self.arguments = arguments
        self.problems = [json.loads(line) for line in arguments.gsm8k.read_text().splitlines()]
        self.tokenizer = Tokenizer.from_file(str(arguments.tokenizer / "tokenizer.json"))

    def get_shape(self, part):
        if self.arguments.tiny:
            return "tiny"
        return WORKLOADS[part if part in WORKLOADS else "untuned" if part in ("eval", "serve") else "small"].shape

    def get_model_path(self, part):
        return str(self.arguments.models / self.get_shape(part))

    def write_missing_checkpoints(self):
        shapes = {self.get_shape(part) for part in self.arguments.parts}
        if missing := [shape for shape in shapes if not (self.arguments.models / shape / "tokenizer.json").exists()]:
            script = HERE / "random_checkpoints.py"
            run_and_measure([sys.executable, script, self.arguments.tokenizer, self.arguments.models, *missing])

    def make_texts(self, text_count, token_count):
        """Return distinct texts of `token_count` tokens of solved problems, or one question each if that is 0."""
        problems = cycle(self.problems)
        if not token_count:
            return [next(problems)["question"] for _ in range(text_count)]
        texts = []
        for index in range(text_count):
            token_ids = self.tokenizer.encode(f"{index}. ").ids
            while len(token_ids) < token_count:
                token_ids += self.tokenizer.encode("{question}\n{answer}\n\n".format(**next(problems))).ids
            texts.append(self.tokenizer.decode(token_ids[:token_count]))
        return texts

    def get_trl_options(self, defaults):
        return [defaults | options for options in self.arguments.trl_options] if self.arguments.trl else []

    def benchmark_grpo(self, name):
        workload = WORKLOADS[name]
        if self.arguments.tiny:
            workload = replace(workload, prompt_count=2, new_tokens=4, prompt_tokens=workload.prompt_tokens // 40)
        texts = self.make_texts(workload.prompt_count * (workload.step_count + 1), workload.prompt_tokens)
        rows = [{"prompt": text, "answer": ""} for text in texts]
        settings = workload.settings | {
            "model": self.get_model_path(name),
            "prompts_per_step": workload.prompt_count,
            "group_size": workload.group_size,
            "max_new_tokens": workload.new_tokens,
            "lr": 1e-6,
            "seed": 0,
        }
        reward = {"env": f"{HERE / 'rewards.py'}:compute_hash_reward"}
        steps = train_for_steps(workload.step_count, "tasks", rows, settings | reward)
        if any(step["equal_group_share"] for step in steps):
            print("  A group had equal rewards, so Rollforge did less work than TRL would.")
        seconds = get_step_seconds(steps)
        sampling, training = (median(step[f"{part}_seconds"] for step in steps[1:]) for part in ("sample", "train"))
        sampled_tokens = workload.prompt_count * workload.group_size * steps[-1]["length"]
        limit = f", {seconds / workload.limit_seconds:.2f}x the limit" if workload.limit_seconds else ""
        print(f"  Rollforge {seconds:.2f} s a step{limit}: {sampling:.2f} sampling, {training:.2f} training")
        print(
            f"    {sampled_tokens / sampling:,.0f} tokens/s in sampling, length {steps[-1]['length']:.0f}, "
            f"grad_norm {steps[-1]['grad_norm']:.3g}, "
            f"token_mult_prob_error {max(step['token_mult_prob_error'] for step in steps):.4f}"
        )
        for options in self.get_trl_options(workload.trl_options):
            micro_batch = options.pop("micro_batch")
            with suppress_failure():
                trl_steps = run_trl(
                    sys.executable,
                    micro_batch,
                    rows,
                    "compute_hash_reward",
                    **settings | {"steps": workload.trl_step_count, "trl": options},
                ).steps
                trl_seconds = get_step_seconds(trl_steps)
                print(
                    f"  TRL {trl_seconds:.2f} s a step, {trl_seconds / seconds:.2f}x: micro-batch {micro_batch} "
                    f"{options}, length {trl_steps[-1]['length']:.0f}, grad_norm {trl_steps[-1]['grad_norm']:.3g}"
                )

    def benchmark_sft(self):
        batch_size, token_count = (4, 20) if self.arguments.tiny else (SFT_BATCH_SIZE, SFT_COMPLETION_TOKENS)
        row_count = batch_size * STEP_COUNT
        texts = zip(self.make_texts(row_count, 0), self.make_texts(row_count, token_count), strict=True)
        rows = [{"prompt": prompt, "completion": completion} for prompt, completion in texts]
        settings = {"algo": "sft", "model": self.get_model_path("sft"), "batch_size": batch_size, "lr": 1e-6}
        steps = train_for_steps(STEP_COUNT, "data", rows, settings)
        seconds = get_step_seconds(steps)
        step_tokens = sum(len(self.tokenizer.encode(text).ids) for row in rows for text in row.values()) / STEP_COUNT
        config = json.loads(Path(settings["model"], "config.json").read_text())
        utilization = step_tokens * count_training_flops(config, token_count) / seconds / H100_BFLOAT16_FLOPS
        print(
            f"  Rollforge {seconds:.2f} s a step, {step_tokens / seconds:,.0f} tokens/s, {utilization:.1%} MFU, "
            f"grad_norm {steps[-1]['grad_norm']:.3g}"
        )
        for options in self.get_trl_options({"micro_batch": batch_size // 4}):
            with tempfile.TemporaryDirectory() as directory, suppress_failure():
                job = settings | {"data": write_rows(directory, rows), "out": directory}
                job["trl"] = options | {"max_length": None}
                output, _ = run_and_measure([sys.executable, str(HERE / "trl_from_data.py"), json.dumps(job)])
                trl_seconds = get_step_seconds(json.loads(output.splitlines()[-1])["steps"])
                print(f"  TRL {trl_seconds:.2f} s a step, {trl_seconds / seconds:.2f}x: {options}")

    def benchmark_eval(self):
        task_count, new_tokens = (4, 4) if self.arguments.tiny else (900, 400)
        with tempfile.TemporaryDirectory() as directory:
            rows = [{"prompt": text, "answer": ""} for text in self.make_texts(task_count, 0)]
            settings = {"model": self.get_model_path("eval"), "tasks": write_rows(directory, rows), "samples": 3}
            settings |= {"env": f"{HERE / 'rewards.py'}:compute_hash_reward", "max_new_tokens": new_tokens}
            command = [sys.executable, "-m", "rollforge", "eval", "--json", "--out", f"{directory}/out"]
            start_time = time.perf_counter()
            output, _ = run_and_measure(command + format_flags(settings))
        seconds = time.perf_counter() - start_time
        token_count = json.loads(output)["sampled_tokens"]
        print(
            f"  {token_count:,} tokens in {seconds:.1f} s for the whole command, {token_count / seconds:,.0f} a second"
        )

    async def benchmark_server(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        model = self.get_model_path("serve")
        new_tokens = 4 if self.arguments.tiny else 300
        start_time = time.perf_counter()
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

            async def request_completion(text):
                body = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": new_tokens}
                url = f"http://127.0.0.1:{port}/v1/chat/completions"
                async with session.post(url, json=body, raise_for_status=True) as response:
                    return (await response.json())["usage"]["completion_tokens"]

            with start_rollforge("serve", "model", model, "--port", str(port)) as require_running:
                while True:
                    require_running()
                    with suppress(aiohttp.ClientConnectionError):
                        await request_completion("Hello")
                        break
                    await asyncio.sleep(0.1)
                print(f"  first response after {time.perf_counter() - start_time:.1f} s")
                texts = iter(self.make_texts(1000, 0))
                for request_count in (1, 20, 200):
                    rates = []
                    for _ in range(2):
                        start_time = time.perf_counter()
                        counts = await asyncio.gather(*(request_completion(next(texts)) for _ in range(request_count)))
                        rates.append(sum(counts) / (time.perf_counter() - start_time))
                    print(f"  {request_count} at once: {rates[1]:,.0f} tokens/s ({rates[0]:,.0f} the first time)")

    def run_part(self, part):
        if part in WORKLOADS:
            self.benchmark_grpo(part)
        elif part == "sft":
            self.benchmark_sft()
        elif part == "eval":
            self.benchmark_eval()
        else:
            asyncio.run(self.benchmark_server())


def count_training_flops(config, sequence_length):
    """Return the floating-point operations per token of a forward and a backward pass, with causal attention."""
    width = config["hidden_size"]
    kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
    layer_multiplications = width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"] + sequence_length)
    return 6 * (config["num_hidden_layers"] * layer_multiplications + width * config["vocab_size"])


def get_step_seconds(steps):
    """Return the median duration of the steps after the first, or that of the only step."""
    return median([after["elapsed"] - before["elapsed"] for before, after in pairwise(steps)] or [steps[0]["elapsed"]])


def write_rows(directory, rows):
    path = Path(directory, "rows.jsonl")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def train_for_steps(step_count, data_setting, rows, settings):
    """Return the metrics of a run's first `step_count` steps. The run is then killed, so that it saves no model."""
    with tempfile.TemporaryDirectory() as directory:
        settings = settings | {data_setting: write_rows(directory, rows), "out": f"{directory}/out", "steps": 1000}
        metrics_path = Path(settings["out"], "metrics.jsonl")
        start_time = time.perf_counter()
        lines = []
        with start_rollforge("train", *format_flags(settings)) as require_running:
            while len(lines) < step_count:
                require_running()
                time.sleep(0.05)
                lines = metrics_path.read_text().split("\n")[:-1] if metrics_path.exists() else []
        steps = [json.loads(line) for line in lines]
    startup_seconds = time.perf_counter() - start_time - steps[-1]["elapsed"]
    print(f"  Rollforge starts in {startup_seconds:.1f} s, and its first step takes {steps[0]['elapsed']:.1f} s")
    return steps


@contextmanager
def start_rollforge(*arguments):
    """Run a command in the background, and yield a function that raises SystemExit if it has ended."""
    with (
        tempfile.NamedTemporaryFile("w+") as log,
        subprocess.Popen(
            [sys.executable, "-m", "rollforge", *arguments], stdout=log, stderr=log, start_new_session=True
        ) as process,
    ):

        def require_running():
            if process.poll() is not None:
                raise SystemExit(f"rollforge {arguments[0]} ended:\n{Path(log.name).read_text()[-3000:]}")

        try:
            yield require_running
            for line in Path(log.name).read_text().splitlines():
                if "float" in line or "kernels" in line:  # the device, the precision and any fallback
                    print(f"  | {line}")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def suppress_failure():
    """Print a failed measurement's error, so that the remaining measurements still run."""
    try:
        yield
    except SystemExit as error:
        print(f"  FAILED: {error}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", required=True, type=Path, help="GSM8K's train.jsonl, or its first 1,000 rows")
    parser.add_argument("--tokenizer", required=True, type=Path, help="a directory with a chat model's tokenizer")
    parser.add_argument("--models", required=True, type=Path, help="a directory for 22 GB of random checkpoints")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--trl", action=argparse.BooleanOptionalAction, default=True, help="also run TRL")
    parser.add_argument(
        "--trl-options", nargs="+", type=json.loads, default=[{}], help="JSON objects of TRL settings to try in turn"
    )
    parser.add_argument("--tiny", action="store_true", help="check the script with a tiny model, on any device")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    benchmark = Benchmark(arguments)
    benchmark.write_missing_checkpoints()
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["TRITON_CACHE_DIR"] = cache_directory  # the first part compiles every kernel that it needs
        for part in arguments.parts:
            print(f"{part} ({benchmark.get_shape(part)})")
            with suppress_failure():
                benchmark.run_part(part)


if __name__ == "__main__":
    main()
