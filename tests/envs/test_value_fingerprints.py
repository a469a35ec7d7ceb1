"""Tests that a callable's fingerprint depends on the values that it can reach, in any container type."""

import re
from collections import deque
from dataclasses import dataclass
from datetime import timedelta
from string import Template
from types import MappingProxyType

import numpy as np
import pytest
import torch

from rollforge.user_code.value_fingerprints import walk_values


@dataclass(slots=True)
class SlottedScorer:
    weight: int

    def __call__(self, reply):
        return self.weight


class Network(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.scale = 1
        self.head = make_layer(weight)

    def forward(self, features):
        return self.scale * self.head(features)


def make_layer(weight):
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, weight)
    return layer


def make_lookup(value):
    weights = {"easy": 1, "hard": value}
    return lambda task: weights.get(task["level"], weights["easy"])


def make_nested_lookup(value):
    config = {"weights": {"level": 1, "hard": value}}
    return lambda task: config["weights"][task["level"]]


def fingerprint_closure(value):
    return walk_values(lambda: value, "reward").digests


@pytest.mark.parametrize(
    "make_value",
    [
        SlottedScorer,
        Network,
        make_layer,
        make_lookup,
        make_nested_lookup,
        timedelta,
        lambda value: deque([value]),
        lambda value: bytearray([value]),
        lambda value: MappingProxyType({"weight": value}),
        lambda value: {"weight": value}.get,
        lambda value: re.compile("x" * 300 + str(value)).search,
        lambda value: Template(f"$reply {value}"),
        lambda value: np.array([0] * 5000 + [value]),
        lambda value: np.array([{"weight": value}]),
        lambda value: torch.tensor([value], dtype=torch.bfloat16),
    ],
)
def test_fingerprint_changes_with_captured_value(make_value):
    assert fingerprint_closure(make_value(1)) == fingerprint_closure(make_value(1))
    assert fingerprint_closure(make_value(1)) != fingerprint_closure(make_value(2))


def test_dict_indexed_by_constants_ignores_its_other_keys():
    def make_reward(config):
        return lambda reply: config["weight"] * len(reply) + config.get("offset", 0)

    first, second = (walk_values(make_reward({"weight": 1, "epochs": epochs}), "reward").digests for epochs in (1, 2))
    assert first == second
