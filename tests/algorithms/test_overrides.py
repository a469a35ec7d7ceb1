"""Tests that a custom objective with a member that training would ignore is rejected before any model loads."""

import pytest

import rollforge
from rollforge import InputError
from rollforge.algorithms.registry import get_base_algorithm, load_language_objective


def make_objective(base_name, source):
    namespace = {"Base": load_language_objective(base_name), "__name__": __name__}
    exec(f"class Custom(Base):\n    {source}", namespace)
    return namespace["Custom"]


@pytest.mark.parametrize(
    ("base_name", "source", "message"),
    [
        ("grpo", "@staticmethod\n    def advantage(rewards): return Base.advantage(rewards)", "mean 'advantages'"),
        (
            "grpo",
            "def advantage(self): ...\n    def policy_loss(self, logprobs, tokens): return tokens.advantage",
            "mean 'advantages'",
        ),
        ("grpo", "def _advantages(self, rewards): ...", "mean 'advantages'"),
        ("dapo", "def compute_loss(self, logprobs, tokens): ...", "Custom.compute_loss overrides nothing in Dapo"),
        ("grpo", "def token_loss(self, logprobs, advantages): ...", "Custom.token_loss overrides nothing in Grpo"),
        ("sft", "def token_los(self, logprobs, advantages): ...", "mean 'token_loss'"),
        ("dpo", "def pairloss(self, chosen, rejected): ...", "mean 'pair_loss'"),
        ("grpo", "meanover = 'episodes'", "mean 'mean_over'"),
        ("grpo", "mean_over = 'episode'", "should be one of: tokens, episodes, limit"),
        ("grpo", "clip_high = 0.3", "give it as --clip-high"),
        ("grpo", "clip_hihg = 0.3", "give it as --clip-high"),
        ("grpo", "def __init__(self, *args): self.clip_low = 0.1", "give it as --clip-low"),
        ("grpo", "def __init__(self, *args): self.advantages = sorted", "advantages is called on the class"),
        ("grpo", "def advantages(self, rewards): return rewards", "advantages is called on the class"),
        ("sft", "mean_over = 'episodes'", "Custom.mean_over would have no effect"),
        ("gdpo", "advantages = staticmethod(sorted)", "Custom.advantages would have no effect"),
        (
            "cispo",
            "def compute_clipped_loss(self, ratio, tokens): ...",
            "Custom.compute_clipped_loss would have no effect",
        ),
    ],
)
def test_ignored_member_is_refused(base_name, source, message, tmp_path):
    with pytest.raises(InputError, match=message):
        rollforge.train(algo=make_objective(base_name, source), model=tmp_path / "absent", env="sums")


@pytest.mark.parametrize(
    ("base_name", "source"),
    [
        ("grpo", "@staticmethod\n    def advantages(rewards): return rewards"),
        ("ppo", "def policy_loss(self, logprobs, tokens): return logprobs"),
        ("rloo", "def compute_clipped_loss(self, ratio, tokens): return super().compute_clipped_loss(ratio, tokens)"),
        (
            "grpo",
            "@staticmethod\n    def advantage(reward): ...\n"
            "    @classmethod\n    def advantages(cls, rewards): return [cls.advantage(item) for item in rewards]",
        ),
        ("sft", "gamma = 2\n    def token_loss(self, logprobs, advantages): return logprobs * self.gamma"),
        ("grpo", "@staticmethod\n    def center(rewards): ...\n    advantages = center"),
        ("grpo", "def advantages(rewards): return rewards"),
        ("grpo", "def scale(this): ...\n    def policy_loss(this, logprobs, tokens): return this.scale()"),
        (
            "grpo",
            "def __init__(self, *args): self.kl = self.last_advantages = self.step = 0\n"
            "    def policy_loss(self, logprobs, tokens): return self.kl",
        ),
        ("dpo", "citation = 'IPO'\n    def _unused(self): ...\n    def pair_loss(self, chosen, rejected): ..."),
    ],
)
def test_overrides_and_helpers_are_accepted(base_name, source):
    assert get_base_algorithm(make_objective(base_name, source)) == base_name


def test_helper_of_local_class_is_accepted():
    class Centered(load_language_objective("grpo")):
        @staticmethod
        def center(rewards):
            return rewards

        @staticmethod
        def advantages(rewards):
            return Centered.center(rewards)

    assert get_base_algorithm(Centered) == "grpo"


@pytest.mark.parametrize(
    ("base_name", "method_name", "row"),
    [
        ("grpo", "policy_loss", None),
        ("sft", "token_loss", {"prompt": "a", "completion": "b"}),
        ("dpo", "pair_loss", {"prompt": "a", "chosen": "b", "rejected": "c"}),
    ],
)
def test_reduced_loss_is_refused(base_name, method_name, row, job):
    source = f"def {method_name}(self, *args): return super().{method_name}(*args).mean()"
    settings = {"model": job["model"], "data": [row] * 2, "batch_size": 2} if row else job
    with pytest.raises(
        InputError, match=rf"{method_name} should return a tensor with the shape .* returned shape \(\)"
    ):
        rollforge.train(**settings | {"algo": make_objective(base_name, source), "steps": 1})
