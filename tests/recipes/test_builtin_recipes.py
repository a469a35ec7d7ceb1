from pathlib import Path

import pytest
from ruamel.yaml import YAML

from rollforge.recipes.loader import BUILTIN_RECIPES_DIRECTORY


@pytest.mark.parametrize("name", ["aime", "gpqa", "math-500"])
def test_reasoning_benchmarks_allow_as_many_tokens_as_lighteval(name):
    assert YAML(typ="safe").load(BUILTIN_RECIPES_DIRECTORY / "eval" / f"{name}.yaml")["max_new_tokens"] == 32768


def test_kuberay_example_installs_ray_dashboard():
    assert "'ray[default]'" in (Path(__file__).parents[2] / "examples/kuberay-job.yaml").read_text()
