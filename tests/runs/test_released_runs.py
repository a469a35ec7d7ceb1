"""Run directories that an earlier release wrote, on an older Python with older libraries, must stay usable."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from recorded.record_runs import JOBS, load_user_object, run_job
from safetensors.torch import load_file
from support.released_sampling import use_released_uniforms
from support.tiny_models import read_lines
from transformers import AutoModelForCausalLM

import rollforge

ARCHIVE = Path(__file__).parent.parent / "recorded/released_runs.tar.xz"


@pytest.fixture(autouse=True)
def extracted_archive(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def released_uniforms():
    with use_released_uniforms():
        yield


@pytest.mark.parametrize(("job_name", "weights"), [("sums", "model"), ("file", "model"), ("cql", "policy")])
def test_interrupted_run_resumes_to_recorded_weights(job_name, weights):
    first_line = Path(f"runs/interrupted_{job_name}/metrics.jsonl").read_text().splitlines()[0]
    assert run_job(f"interrupted_{job_name}")["steps"] == 4
    assert Path(f"runs/interrupted_{job_name}/metrics.jsonl").read_text().startswith(first_line)
    actual, expected = (
        load_file(f"runs/{state}_{job_name}/model/{weights}.safetensors") for state in ("interrupted", "finished")
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [name for name in JOBS if name.startswith("finished")])
def test_finished_run_is_reused_and_extended(name):
    summary = json.loads(Path("runs", name, "summary.json").read_text())
    metrics = Path("runs", name, "metrics.jsonl").read_text()
    assert run_job(name) == summary
    assert run_job(name, steps=5)["steps"] == 5
    assert Path("runs", name, "metrics.jsonl").read_text().startswith(metrics)


@pytest.mark.parametrize("name", [name for name in JOBS if name.startswith("eval")])
def test_extended_evaluation_keeps_existing_episodes(name):
    episodes = read_lines(f"runs/{name}/episodes.jsonl")
    run_job(name, samples=4)
    extended_episodes = read_lines(f"runs/{name}/episodes.jsonl")
    assert extended_episodes[: len(episodes)] == episodes
    assert {episode["sample"] for episode in extended_episodes} == {0, 1, 2, 3}


def test_config_extends_a_copied_run_from_another_directory(tmp_path_factory, monkeypatch):
    copy = shutil.copytree("runs/finished_file", Path("runs/copy").resolve())
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    assert rollforge.train(copy / "config.yaml", steps=6)["out"] == str(copy)
    rates = [line["lr"] for line in read_lines(copy / "metrics.jsonl")]
    assert rates == sorted(rates, reverse=True)
    assert [line["step"] for line in read_lines(copy / "eval_metrics.jsonl")] == [0, 2, 4, 6]


def test_truncated_files_without_checksums_are_recovered():
    for path in ("model/model.safetensors", "checkpoints/step-000004/learner.safetensors"):
        os.truncate(f"runs/finished_sums/{path}", 5000)
    with pytest.raises(rollforge.RollforgeError, match=r"learner\.safetensors is truncated"):
        run_job("finished_sums")
    weights = load_file("runs/finished_file/model/model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    os.truncate("runs/finished_file/model/model.safetensors", 5000)
    run_job("finished_file")
    torch.testing.assert_close(load_file("runs/finished_file/model/model.safetensors"), weights, atol=0, rtol=0)


def test_stored_episodes_are_scored_and_compared():
    summary = json.loads(Path("runs/eval_file/summary.json").read_text())
    rescored = rollforge.score("runs/eval_file", env="user_code.py:reward", out="rescored")
    assert rescored["mean_reward"] == pytest.approx(summary["mean_reward"])
    assert rollforge.score("runs/finished_file", env="user_code.py:reward")["episodes"] == 32
    run_job("eval_file", out="fresh")
    comparison = rollforge.compare("runs/eval_file", "fresh")
    assert (comparison["tasks"], comparison["difference"], comparison["settings_differ"]) == (4, 0, {})


@pytest.mark.parametrize("name", ["finished_sft", "finished_dpo"])
def test_merged_model_and_adapter_load(name):
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("tiny"), f"runs/{name}/adapter")
    merged = AutoModelForCausalLM.from_pretrained(f"runs/{name}/model")
    token_ids = torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(adapted(token_ids).logits, merged(token_ids).logits)
    assert run_job("eval_file", model=f"runs/{name}", out="fresh")["episodes"] == 8


@pytest.mark.parametrize("name", ["finished_bc", "finished_cql", "finished_iql"])
def test_policy_returns_recorded_actions(name):
    encoder = load_user_object("build_encoder") if "encoder" in JOBS[name] else None
    policy = rollforge.load_policy(f"runs/{name}", encoder=encoder)
    actions = [policy.act(observation) for observation in np.load(JOBS[name]["data"])["observations"][::4]]
    np.testing.assert_allclose(actions, json.loads(Path("actions.json").read_text())[name], atol=1e-5)
