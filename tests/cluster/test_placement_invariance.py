"""Every registered algorithm gives the same result on two and three learners as on one."""

import os

import pytest
import torch
from support.language_jobs import make_job_settings
from support.mesh_runs import compare_with_one_learner
from support.offline_datasets import (
    FAST_TRAINING_SETTINGS,
    Slider,
    filter_algorithm_settings,
    make_corridor_dataset,
    make_slider_dataset,
)
from support.placement import assert_same_state, load_checkpoint_tensors, run_in_worker
from support.tiny_models import read_run_record
from transformers import AutoModelForCausalLM

import rollforge
from rollforge.cluster.learner_group import LEARNER, LearnerGroup
from rollforge.cluster.placement import Node
from rollforge.cluster.ray_cluster import RayCluster
from rollforge.cluster.ray_session import open_ray_session
from rollforge.config.algorithm_specs import CONTROL_ALGORITHMS, LANGUAGE_ALGORITHMS


@pytest.fixture(scope="module", params=[2, 3])
def learners(request):
    return request.param


@pytest.fixture(scope="module")
def ray(learners):
    with open_ray_session(None, Node("127.0.0.1", 4, 0)) as ray:
        yield ray


@pytest.fixture(scope="module")
def cached_workers(ray):
    return []


@pytest.fixture
def workers(ray, cached_workers, job, monkeypatch):
    """Actors that are reused across tests, because starting one takes far longer than these training steps."""
    create_workers = RayCluster.create_device_workers
    working_directory = os.getcwd()  # noqa: PTH109

    def reset_worker(objects):
        objects.pop("learner", None)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        os.chdir(working_directory)

    async def reuse_workers(cluster, names):
        cached_workers[:] = cached_workers or await create_workers(cluster, names)
        for worker in cached_workers:
            run_in_worker(ray, worker, reset_worker)
        return cached_workers

    monkeypatch.setattr(RayCluster, "create_device_workers", reuse_workers)
    monkeypatch.setattr(RayCluster, "release_workers", lambda *_: None)
    return cached_workers


@pytest.mark.parametrize(
    ("is_control", "algo"),
    [
        (registry is CONTROL_ALGORITHMS, name)
        for registry in (LANGUAGE_ALGORITHMS, CONTROL_ALGORITHMS)
        for name in registry
    ],
)
def test_learner_count_does_not_change_trained_state(ray, job, workers, monkeypatch, is_control, algo, learners):
    """With two learners, the batch does not divide evenly. With three, one learner has an empty batch."""
    if is_control:
        dataset = make_slider_dataset(5) if learners == 2 or algo == "cql" else make_corridor_dataset(20)
        job = (
            FAST_TRAINING_SETTINGS
            | {"data": dataset, "steps": 4, "log_every": 1}
            | filter_algorithm_settings(algo, lagrangian=True, bc_iters=2)
        )
        job |= {"batch_size": 7 if learners == 2 else 2}
    else:
        job = make_job_settings(algo, job | {"steps": 2, "micro_batch_tokens": 40}, rows=3 if learners == 2 else 2)
        job |= {"gather": "step" if learners == 2 else "layer", "eval_fraction": 0.2}
        job |= {"lora_rank": 2} if algo in ("dapo", "reinforce_pp", "bc") else {}
        job |= {"epochs_per_step": 2} if algo in ("gspo", "ppo") else {}
    replicas = []
    save = LearnerGroup.save_checkpoint

    def save_and_collect_replicas(group, checkpoint_directory):
        checksums = save(group, checkpoint_directory)
        for worker in workers:
            replicas.append(
                run_in_worker(
                    ray,
                    worker,
                    lambda objects: {
                        shard.name: shard.tensor
                        for shard in objects[LEARNER].learner.iter_state()
                        if shard.first_row is None
                    },
                )
            )

        return checksums

    (rows,) = rollforge.train(**job | {"algo": algo, "out": "one"})["rows_per_learner"]
    monkeypatch.setattr(LearnerGroup, "save_checkpoint", save_and_collect_replicas)
    row_counts = rollforge.train(**job | {"algo": algo, "out": "many", "learners": learners})["rows_per_learner"]
    assert (sum(row_counts), len(row_counts), len(replicas), min(row_counts) == 0) == (
        rows,
        learners,
        learners,
        learners == 3,
    )
    assert_same_state("many", "one", job["lr"])
    for replica in replicas[1:]:
        torch.testing.assert_close(replica, replicas[0], rtol=0, atol=0)


@pytest.mark.parametrize(("algo", "env_workers"), [("bc", 0), ("iql", 0), ("cql", 2)])
def test_placement_does_not_change_online_training(ray, workers, algo, env_workers, learners):
    """The run also resumes on another number of learners. With three, one has an empty batch."""
    settings = FAST_TRAINING_SETTINGS | {"algo": algo, "data": make_slider_dataset(5), "env": Slider, "steps": 2}
    settings |= {
        "batch_size": 7 if learners == 2 else 2,
        "online_envs": 3,
        "round_steps": 4,
        "eval_samples": 1,
        "eval_every": 2,
    }
    settings |= {"epochs_per_round": 1} if algo == "bc" else {}
    rollforge.train(**settings, online_steps=12, out="one")
    rollforge.train(**settings, online_steps=4, out="many")
    rollforge.train(
        **settings, online_steps=12, out="many", learners=learners, env_workers=env_workers * (learners == 2)
    )
    assert_same_state("many", "one", settings["lr"])


@pytest.mark.parametrize("learners", [2], indirect=True)
def test_trainer_calls_on_model_object_match_train_bit_for_bit(ray, job, workers, learners):
    job |= {"steps": 2, "learners": learners}
    rollforge.train(**job | {"out": "expected"})
    model = AutoModelForCausalLM.from_pretrained(job["model"])
    with rollforge.Trainer(**job | {"model": model}) as trainer:
        while not trainer.is_done:
            trainer.forward_backward(trainer.collect())
            trainer.optimizer_step()
    assert read_run_record("run") == read_run_record("expected")
    expected_model = AutoModelForCausalLM.from_pretrained("expected/model")
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("learners", [2], indirect=True)
def test_tensor_parallel_actors_sample_and_train_like_one_learner(ray, job, workers, learners):
    job |= {"steps": 2, "eval_tasks": "tasks.jsonl", "eval_every": 1, "max_new_tokens": 3}
    mesh = {"learners": learners, "tensor_parallel": 2}
    compare_with_one_learner(job | {"algo": "grpo"}, mesh, "mesh")
    # Here the best model is gathered while later steps are being sampled.
    assert rollforge.train(**job | mesh | {"out": "asynchronous", "max_staleness": 1})["steps"] == 2


def test_learner_count_does_not_change_accumulated_custom_loss(ray, job, workers, learners):
    """Sampling between the backward passes gathers the weights, which must neither lose gradients nor go stale."""

    def custom_loss(logprobs, tokens):
        return -(tokens.advantage + tokens.get_field("answer")) * logprobs - tokens.entropy

    job |= {"steps": 2, "gather": "step" if learners == 2 else "layer"}
    for out, learner_count in (("one", 1), ("many", learners)):
        with rollforge.Trainer(**job | {"out": out, "learners": learner_count}) as trainer:
            while not trainer.is_done:
                trainer.forward_backward(trainer.collect()[:3], custom_loss)
                trainer.forward_backward(trainer.collect())
                trainer.collect()
                trainer.optimizer_step()
    assert_same_state("many", "one", job["lr"])


def test_learner_count_does_not_change_muon_update(job, workers, learners):
    """Muon orthogonalizes in bfloat16, which amplifies the rounding of the gradients to a few percent of an update."""
    job = make_job_settings("sft", job | {"steps": 2, "optimizer": "muon"}, rows=3)
    rollforge.train(**job | {"out": "one"})
    rollforge.train(**job | {"out": "many", "steps": 1})
    rollforge.train(**job | {"out": "many", "learners": learners})
    expected = load_checkpoint_tensors("one")
    actual = load_checkpoint_tensors("many")
    assert actual.keys() == expected.keys()
    for name in expected:
        tolerance = 1e-3 * expected[name].abs().max() if name.startswith("optimiser") else job["lr"] / 20
        assert (actual[name] - expected[name]).abs().max() <= tolerance, name
