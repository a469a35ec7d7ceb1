"""A user's loop of `Trainer` calls, compared with the command and with plain PyTorch."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.language_jobs import make_job_settings
from support.placement import load_checkpoint_tensors
from support.reference_runs import Dialogue, save_model
from support.tiny_models import compute_reference_logprobs, format_flags, read_lines, read_run_record
from transformers import AutoModelForCausalLM

import rollforge
from rollforge import InputError
from rollforge.algorithms.grpo import Grpo
from rollforge.cli.main import main


@pytest.fixture
def job(job):
    return job | {"steps": 2, "quiet": True}


def read_first_gradients(run):
    """Return the gradient of a one-step run by parameter name. AdamW's first moment is a tenth of it."""
    prefix = "optimiser0.exp_avg.policy."
    tensors = load_checkpoint_tensors(run)
    return {name.removeprefix(prefix): 10 * tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def assert_gradients_match(run, network):
    expected = {name: parameter.grad for name, parameter in network.named_parameters()}
    assert max(gradient.abs().max() for gradient in expected.values()) > 1e-3
    torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    torch.testing.assert_close(read_first_gradients(run), expected, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("algo", "overrides"),
    [
        ("grpo", {"eval_tasks": "tasks.jsonl", "eval_every": 1}),
        ("ppo", {"minibatches": 2, "epochs_per_step": 2}),
        ("dpo", {}),
    ],
)
def test_loop_of_calls_matches_command_bit_for_bit(job, algo, overrides):
    settings = make_job_settings(algo, job) | overrides
    del settings["quiet"]
    assert main(["train", *format_flags(settings | {"out": "command"})]) == 0
    with rollforge.Trainer(**settings) as trainer:
        while not trainer.is_done:
            trainer.forward_backward(trainer.collect())
            trainer.optimizer_step()
    assert read_run_record("run") == read_run_record("command")


@pytest.mark.parametrize("algo", ["grpo", "gspo", "sft", "dpo"])
def test_accumulated_slices_give_gradient_of_whole_batch(job, algo):
    settings = make_job_settings(algo, job, rows=3) | {"steps": 1}
    rollforge.train(**settings | {"out": "whole"})
    with rollforge.Trainer(**settings) as trainer:
        batch = trainer.collect()
        for part in (batch[:1], [], batch[1:]):
            trainer.forward_backward(part)
        metrics = trainer.optimizer_step()
    torch.testing.assert_close(read_first_gradients("run"), read_first_gradients("whole"), atol=1e-5, rtol=1e-3)
    (expected,) = read_lines("whole/metrics.jsonl")
    for name in ("loss", "grad_norm", "tokens"):
        assert metrics[name] == pytest.approx(expected[name], abs=1e-5, rel=1e-4)


@pytest.mark.parametrize("algo", ["grpo", "sft"])
def test_custom_loss_gradient_matches_plain_pytorch(job, algo):
    def compute_losses(logprobs, token_ids, entropy, weight):
        return -(1 + weight) * (token_ids % 3) * logprobs - 5 * entropy

    def custom_loss(logprobs, tokens):
        weight = tokens.get_field("answer") if algo == "grpo" else 0
        return compute_losses(logprobs, tokens.token_ids, tokens.entropy, weight)

    temperature = 0.7 if algo == "grpo" else 1
    settings = job | {"temperature": temperature} if algo == "grpo" else make_job_settings(algo, job)
    with rollforge.Trainer(**settings) as trainer:
        batch = trainer.collect()[1:]
        metrics = trainer.forward_backward(batch, loss=custom_loss)
        trainer.optimizer_step()
    network = AutoModelForCausalLM.from_pretrained(job["model"])
    losses = []
    for item in batch:
        (sequence,) = item.sequences if algo == "grpo" else item.sides[0]
        token_ids = torch.tensor(sequence.token_ids)
        mask = torch.tensor(sequence.trained[1:], dtype=torch.bool)
        distribution = torch.distributions.Categorical(
            logits=network(token_ids[None]).logits[0, :-1][mask] / temperature
        )
        targets = token_ids[1:][mask]
        weight = float(item.row["answer"]) if algo == "grpo" else 0
        losses.append(compute_losses(distribution.log_prob(targets), targets, distribution.entropy(), weight))
    expected_loss = torch.cat(losses).mean()
    expected_loss.backward()
    assert metrics["loss"] == pytest.approx(expected_loss.item(), rel=1e-4)
    assert_gradients_match("run", network)


class LaterTurnsGrpo(Grpo):
    needs_entropy = True

    @classmethod
    def assign_advantages(cls, episodes, settings):
        for episode in episodes:
            scale = settings.algo_args["scale"] * (1 + int(episode.row["answer"]))
            episode.turn_advantages = [scale * turn_index for turn_index in range(episode.turns)]

    def policy_loss(self, logprobs, tokens):
        return -tokens.advantage * logprobs + 0 * tokens.entropy


def test_turn_advantages_reach_tokens_of_their_turn(job):
    model = save_model("dialogue-model", stop_ids=range(260, 300))
    overrides = {"model": model, "env": Dialogue, "max_new_tokens": 60, "max_turns": 3, "steps": 1}
    with rollforge.Trainer(**job | overrides, algo=LaterTurnsGrpo, algo_args={"scale": 0.5}) as trainer:
        batch = trainer.collect()
        trainer.forward_backward(batch)
        trainer.optimizer_step()
    assert max(episode.turns for episode in batch) > 1
    network = AutoModelForCausalLM.from_pretrained(model)
    losses = []
    for episode, record in zip(batch, read_lines("run/episodes.jsonl"), strict=True):
        (sequence,) = episode.sequences
        mask = torch.tensor(sequence.trained)
        turn_indices = (mask.diff(prepend=mask[:1]) == 1).cumsum(0)[mask == 1] - 1
        advantages = 0.5 * (1 + int(episode.row["answer"])) * turn_indices
        assert record["advantage"] == pytest.approx(advantages.mean().item())
        losses.append(-advantages * compute_reference_logprobs(network, sequence.token_ids, sequence.trained))
    torch.cat(losses).mean().backward()
    assert_gradients_match("run", network)


def test_token_advantages_on_copies_are_trained_on_and_logged(job):
    with rollforge.Trainer(**job) as trainer:
        batch = [
            replace(episode, advantage=0, token_advantages=torch.arange(episode.sampled_tokens) * 2.0)
            for episode in trainer.collect()[:3]
        ]
        trainer.forward_backward(batch)
        trainer.optimizer_step()
    network = AutoModelForCausalLM.from_pretrained(job["model"])
    losses = [
        -episode.token_advantages * compute_reference_logprobs(network, sequence.token_ids, sequence.trained)
        for episode in batch
        for sequence in episode.sequences
    ]
    torch.cat(losses).mean().backward()
    assert_gradients_match("run", network)
    records = read_lines("run/episodes.jsonl")
    assert len(records) == 8
    assert [record["advantage"] for record in records[:3]] == [episode.sampled_tokens - 1 for episode in batch]


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_reused_batch_is_clipped_against_sampler_logprobs(job, max_staleness):
    with rollforge.Trainer(**job | {"lr": 0.05, "steps": 4, "max_staleness": max_staleness}) as trainer:
        batch = trainer.collect()
        for _ in range(3):
            trainer.forward_backward(batch)
            metrics = trainer.optimizer_step()
        assert metrics["clipped_share"] > 0
        assert metrics["staleness_max"] == 2
        assert trainer.step()["staleness_max"] == 0


def test_several_batches_per_step_resume_bit_for_bit(job):
    def run_steps(out, step_count):
        with rollforge.Trainer(**job | {"out": out}) as trainer:
            for _ in range(step_count):
                for _ in range(2):
                    trainer.forward_backward(trainer.collect())
                trainer.optimizer_step(lr=0.01)

    run_steps("whole", 2)
    run_steps("run", 1)
    run_steps("run", 1)
    assert read_run_record("run") == read_run_record("whole")
    first_step = [episode for episode in read_lines("run/episodes.jsonl") if episode["step"] == 1]
    assert len({(episode["group"], episode["task_id"]) for episode in first_step}) == 4
    assert len({episode["task_id"] for episode in first_step}) == 4
    assert [(line["episodes"], line["lr"]) for line in read_lines("run/metrics.jsonl")] == [(16, 0.01)] * 2


def test_invalid_calls_raise_and_leave_run_unchanged(job):
    rollforge.train(**job | {"out": "expected"})
    trainer = rollforge.Trainer(**job)
    with pytest.raises(InputError, match="a Trainer that needs close"):
        rollforge.Trainer(**job)
    with pytest.raises(InputError, match="Call forward_backward"):
        trainer.optimizer_step()
    with pytest.raises(InputError, match="no step has finished"):
        trainer.save()
    with pytest.raises(InputError, match="needs a validation set"):
        trainer.evaluate()
    batch = trainer.collect()
    for invalid_batch, message in [
        (batch[0], "list of the TrainingEpisode"),
        ([replace(batch[0], advantage=[1, 2])], "set turn_advantages or token_advantages"),
        ([replace(batch[0], advantage=float("nan"))], "is nan, but should be finite"),
        ([replace(batch[0], turn_advantages=[1, 2])], "should be 1 finite numbers, one per turn"),
    ]:
        with pytest.raises(InputError, match=message):
            trainer.forward_backward(invalid_batch)
    trainer.forward_backward(batch)
    with pytest.raises(InputError, match="Finish that step"):
        trainer.step()
    with pytest.raises(
        InputError, match=r"(?s)Do not reduce the loss.*1 earlier forward_backward calls were discarded"
    ):
        trainer.forward_backward(batch, loss=lambda logprobs, _: logprobs.mean())
    for detached_loss in (
        lambda logprobs, tokens: logprobs.detach() * tokens.advantage,
        lambda logprobs, _: torch.zeros_like(logprobs, requires_grad=True),
    ):
        with pytest.raises(InputError, match="loss returned a tensor without a gradient"):
            trainer.forward_backward(batch, loss=detached_loss)
    with pytest.raises(InputError, match="has only the fields"):
        trainer.forward_backward(batch, loss=lambda _, tokens: tokens.get_field("level"))
    with pytest.raises(InputError, match="kl is 0, so no reference model"):
        trainer.forward_backward(batch, loss=lambda logprobs, tokens: logprobs - tokens.reference)
    trainer.forward_backward(batch)
    trainer.optimizer_step()
    assert trainer.save()["steps"] == 1
    trainer.step()
    assert not Path("run/summary.json").exists()
    with pytest.raises(InputError, match="all of its 2 steps"):
        trainer.collect()
    trainer.close()
    with pytest.raises(InputError, match="is closed"):
        trainer.step()
    assert read_run_record("run") == read_run_record("expected")


def test_callbacks_see_each_event_and_stop_run(job):
    events = []

    class Recorder:
        def on_step(self, trainer, metrics):
            events.append(("step", metrics["step"], metrics["reward"]))
            assert metrics["step"] == trainer.step_count
            if trainer.step_count == 3:
                trainer.request_stop("enough")

        def on_evaluation(self, trainer, metrics):
            events.append(("evaluation", trainer.step_count, metrics["eval_reward"]))
            assert metrics["step"] == trainer.step_count
            assert trainer.evaluate() == metrics

        def on_checkpoint(self, trainer, directory):
            events.append(("checkpoint", trainer.step_count, directory.name))

    overrides = {"steps": 9, "eval_tasks": "tasks.jsonl", "eval_every": 2, "checkpoint_every": 2}
    summary = rollforge.train(**job | overrides, callbacks=[Recorder()])
    rewards = [line["reward"] for line in read_lines("run/metrics.jsonl")]
    eval_rewards = [line["eval_reward"] for line in read_lines("run/eval_metrics.jsonl")]
    assert events == [
        ("evaluation", 0, eval_rewards[0]),
        ("step", 1, rewards[0]),
        ("step", 2, rewards[1]),
        ("checkpoint", 2, "step-000002"),
        ("evaluation", 2, eval_rewards[1]),
        ("step", 3, rewards[2]),
        ("checkpoint", 3, "step-000003"),
        ("evaluation", 3, eval_rewards[2]),
    ]
    assert (summary["steps"], summary["stop_reason"]) == (3, "enough")
    assert Path("run/model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (type("Callback", (), {"on_step_end": lambda *_: None})(), "on_step_end would never be called"),
        (lambda metrics: None, "should take two arguments"),
        (dict, "Give an instance"),
    ],
)
def test_invalid_callback_is_rejected(job, callback, message):
    with pytest.raises(InputError, match=message):
        rollforge.train(**job, callbacks=[callback])


def test_early_stopping_counts_evaluations_across_resume(job):
    """No reward in [0, 1] improves by 1, so the second scheduled evaluation after the baseline stops the run."""
    settings = job | {"eval_tasks": "tasks.jsonl", "eval_every": 2}
    settings |= {"early_stopping_evaluations": 2, "early_stopping_min_delta": 1}
    assert "stop_reason" not in rollforge.train(**settings | {"steps": 3})
    for _ in range(2):
        summary = rollforge.train(**settings | {"steps": 9})
        assert summary["steps"] == 4
        assert "eval_reward has not improved in 2 evaluations" in summary["stop_reason"]


def test_early_stopping_continues_while_loss_falls(job):
    settings = make_job_settings("sft", job) | {"eval_data": "data.jsonl", "steps": 3}
    assert rollforge.train(**settings, eval_every=1, early_stopping_evaluations=1)["steps"] == 3


def test_step_reuses_its_batch_after_an_error(job, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    rollforge.train(**job | {"out": "expected"})
    with rollforge.Trainer(**job) as trainer:
        with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
            patches.setattr(Grpo, "policy_loss", interrupt)
            trainer.step()
        trainer.train()
    assert read_run_record("run") == read_run_record("expected")


def test_trainer_without_out_starts_a_new_run(job):
    del job["out"]
    with rollforge.Trainer(**job) as first_trainer:
        first_trainer.step()
    with rollforge.Trainer(**job) as trainer:
        assert (trainer.step_count, trainer.out == first_trainer.out) == (0, False)
