"""Times local evaluation of GSM8K, compared with batched `generate` from transformers on the same prompts."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from trainers import MODEL, run_and_measure
from transformers import AutoModelForCausalLM, AutoTokenizer


def time_generate(model, tokenizer, chats, batch_size, new_tokens):
    """Return the seconds and tokens of `generate` on `chats`, which are sorted by length to minimize padding.

    Model loading and grading are not timed.
    """
    start_time = time.perf_counter()
    tokens = 0
    for start in range(0, len(chats), batch_size):
        inputs = tokenizer.apply_chat_template(
            chats[start : start + batch_size], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        output = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=new_tokens)
        completions = output[:, inputs["input_ids"].shape[1] :]
        tokens += int(((completions == tokenizer.eos_token_id).cumsum(1) <= 1).sum())
    return time.perf_counter() - start_time, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", required=True, type=Path, help="GSM8K's train.jsonl, or its first 1,000 rows")
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 100, 200])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "rollforge", "eval", "--env", "math", "--tasks", arguments.gsm8k, "--json"]
        command += ["--model", MODEL, "--samples", "4", "--limit", str(arguments.questions), "--out", out]
        start_time = time.perf_counter()
        output, peak = run_and_measure([*command, "--max-new-tokens", str(arguments.new_tokens), "--device", "cpu"])
        rollforge_seconds = time.perf_counter() - start_time
        summary = json.loads(output)
        chats = [json.loads(line)["messages"] for line in Path(out, "task_rows.jsonl").read_text().splitlines()]
    print(
        f"Rollforge, whole command {rollforge_seconds:6.1f} s  {summary['sampled_tokens']} tokens  peak {peak:.1f} GiB",
        flush=True,
    )

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = sorted(chats * 4, key=lambda chat: len(tokenizer.encode(chat[-1]["content"])))
    for batch_size in arguments.batch_sizes:
        seconds, tokens = time_generate(model, tokenizer, chats, batch_size, arguments.new_tokens)
        print(
            f"generate, batch {batch_size:<8} {seconds:6.1f} s  {tokens} tokens  {seconds / rollforge_seconds:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
