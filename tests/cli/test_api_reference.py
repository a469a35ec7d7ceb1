import inspect
from pathlib import Path

import pytest
from docstring_parser import DocstringStyle, parse

import rollforge
from rollforge.cli.api_reference import build_api_reference

PUBLIC_FUNCTIONS = [name for name in rollforge.__all__ if name.islower()]


def test_api_reference_matches_docstrings():
    assert (Path(__file__).parents[2] / "docs/api.md").read_text() == build_api_reference(), "Run `make docs`."


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_public_function_documents_every_parameter(name):
    function = getattr(rollforge, name)
    documented = {parameter.arg_name.lstrip("*") for parameter in parse(function.__doc__, DocstringStyle.GOOGLE).params}
    assert documented == inspect.signature(function).parameters.keys()
