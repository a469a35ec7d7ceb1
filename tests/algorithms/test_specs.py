"""The capability flags of each algorithm agree with its objective class."""

import subprocess
import sys

import pytest

from rollforge.algorithms.distill import Distill
from rollforge.algorithms.grpo import Grpo
from rollforge.algorithms.ppo import Ppo
from rollforge.algorithms.preference import PreferenceObjective
from rollforge.algorithms.registry import get_base_algorithm, load_language_objective
from rollforge.config.algorithm_specs import LANGUAGE_ALGORITHMS
from rollforge.config.train import TrainSettings


@pytest.mark.parametrize("algo", LANGUAGE_ALGORITHMS)
def test_flags_match_objective_class(algo):
    spec = LANGUAGE_ALGORITHMS[algo]
    objective = load_language_objective(algo)
    assert spec.is_online == hasattr(objective, "assign_advantages")
    assert spec.is_policy_gradient == issubclass(objective, Grpo)
    assert spec.has_critic == issubclass(objective, Ppo)
    assert spec.has_teacher == issubclass(objective, Distill)
    assert spec.trains_on_pairs == issubclass(objective, PreferenceObjective)
    assert spec.precomputes_reference == hasattr(objective, "compute_reference_logprobs")


def test_custom_objective_has_spec_of_base_algorithm():
    class CustomPpo(Ppo):
        pass

    settings = TrainSettings(algo=CustomPpo, model="m", env="e").resolve_for_algorithm(get_base_algorithm(CustomPpo))
    assert settings.algorithm_spec is LANGUAGE_ALGORITHMS["ppo"]


def test_specs_do_not_import_torch():
    code = "import sys, rollforge.config.algorithm_specs; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
