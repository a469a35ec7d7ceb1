"""Times saving and resuming a checkpoint, compared with TRL. docs/performance.md has the method and the results.

Each trainer runs two SFT steps on a few tokens, saving after each, and is then restarted for a third step.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from trainers import MODEL, format_flags, run_and_measure

ROW = {"prompt": "What is 2 + 3?", "completion": "5"}


def time_rollforge_save(model, directory, steps):
    """Train with Rollforge until `steps`, and return the formatted time to save a checkpoint."""
    Path(directory, "rows.jsonl").write_text(json.dumps(ROW) + "\n")
    job = {"algo": "sft", "model": model, "data": f"{directory}/rows.jsonl", "out": f"{directory}/out", "batch_size": 1}
    run_and_measure(
        [sys.executable, "-m", "rollforge", "train", *format_flags(job | {"steps": steps, "checkpoint_every": 1})]
    )
    first, second, *_ = map(json.loads, Path(directory, "out/metrics.jsonl").read_text().splitlines())
    step = sum(second[name] for name in second if name.endswith("_seconds"))
    return f"{second['elapsed'] - first['elapsed'] - step:.1f} s"


def make_trl_timer(python):
    """Return the equivalent of `time_rollforge_save` for TRL in the interpreter `python`."""

    def time_trl_save(model, directory, steps):
        output, _ = run_and_measure([python, __file__, "--as-trl", json.dumps([model, directory, steps])])
        return "{:.1f} s, or {:.1f} s until it is on the disk".format(*json.loads(output.splitlines()[-1]))

    return time_trl_save


def run_trl_job(model, directory, steps):
    """Train with TRL in this process, and print the first checkpoint's write time without and with fsync."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class SaveTimer(TrainerCallback):
        saves = ()

        def on_step_end(self, *_, **__):
            self.step_end_time = time.perf_counter()

        def on_save(self, *_, **__):
            write_end_time = time.perf_counter()
            os.sync()  # Rollforge syncs a checkpoint to disk before renaming it
            self.saves += ([write_end_time - self.step_end_time, time.perf_counter() - self.step_end_time],)

    options = {"save_steps": 1, "save_total_limit": 2, "use_cpu": True, "bf16": False, "report_to": "none"}
    settings = SFTConfig(directory, max_steps=steps, model_init_kwargs={"dtype": "float32"}, **options)
    trainer = SFTTrainer(model, settings, train_dataset=Dataset.from_list([ROW]), callbacks=[timer := SaveTimer()])
    os.sync()
    trainer.train(resume_from_checkpoint=steps > 2)
    trainer.save_model(f"{directory}/model")
    os.sync()
    print(f"\n{timer.saves[0]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", help="the Python of a virtual environment that has TRL")
    parser.add_argument("--models", nargs="+", default=[MODEL, MODEL.replace("135M", "360M")])
    parser.add_argument("--as-trl", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_trl:
        run_trl_job(*arguments.as_trl)
        return
    trainers = {"Rollforge": time_rollforge_save} | (
        {"TRL": make_trl_timer(arguments.trl_python)} if arguments.trl_python else {}
    )
    for model in arguments.models:
        for name, run in trainers.items():
            with tempfile.TemporaryDirectory() as directory:
                save_time = run(model, directory, 2)
                start_time = time.perf_counter()
                run(model, directory, 3)
                resume_seconds = time.perf_counter() - start_time
            print(
                f"{model}  {name:<10} the resumed command {resume_seconds:5.1f} s; a checkpoint {save_time}", flush=True
            )


if __name__ == "__main__":
    main()
