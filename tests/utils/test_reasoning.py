"""Tests of the reasoning parser, on completions in the format of each model family's chat template."""

import pytest

from rollforge.utils.reasoning import get_final_text, split_message_reasoning, split_reasoning

HARMONY_ANALYSIS = "<|channel|>analysis<|message|>Try 8.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    "completion",
    [
        "<think>\nTry 8.\n</think>\n\nIt is 6.",
        "Try 8.</think> It is 6.",
        "<|channel>thought\nTry 8.\n<channel|>It is 6.",
        "Try 8.\n<channel|>It is 6.",
        "[THINK]Try 8.[/THINK]It is 6.",
        "<|channel>thought\n<channel|><think>Try 8.</think>It is 6.",
        HARMONY_ANALYSIS + "<|channel|>final<|message|>It is 6.",
        HARMONY_ANALYSIS + "<|channel|>final<|message|>It is 6.<|return|>",
        HARMONY_ANALYSIS + "<|channel|>final <|constrain|>json<|message|>It is 6.",
        " to=self<|message|>Try 8.<|eom|><|start|>assistant to=user<|message|>It is 6.",
        "<|content_thinking|>Try 8.<|end_message|><|message_model|><|content_text|>It is 6.<|end_message|>",
    ],
)
def test_finished_reasoning_is_split_from_final_text(completion):
    assert split_reasoning(completion) == ("Try 8.", "It is 6.")


@pytest.mark.parametrize(
    "completion",
    [
        "<think>Try 8.",
        "<|channel>thought\nTry 8.",
        "[THINK]Try 8.",
        "<|channel|>analysis<|message|>Try 8.",
        HARMONY_ANALYSIS + "<|channel|>fin",
        HARMONY_ANALYSIS + " to=functions.add<|channel|>commentary json<|message|>{}",
        " to=self<|message|>Try 8.",
        "<|content_thinking|>Try 8.",
    ],
)
def test_unfinished_reasoning_has_no_final_text(completion):
    assert split_reasoning(completion) == ("Try 8.", "")


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("  No markers, to=user or <b>tags</b>.\n", "  No markers, to=user or <b>tags</b>.\n"),
        ("<think>a</think>\n\n    return 1\n", "    return 1\n"),
        ("<think>a</think>8<think>b</think>6", "6"),
        ("<think>a</think>6<think>or 8", "6"),
        ("<think>Another family's [/THINK] closes nothing: 8", ""),
    ],
)
def test_final_text_follows_the_last_reasoning(completion, expected):
    assert get_final_text(completion) == expected


def test_message_reasoning_comes_from_a_field_and_from_the_content():
    message = {"role": "assistant", "reasoning_content": "", "thinking": "First.", "content": "<think>Next.</think>6"}
    assert split_message_reasoning(message) == ("First.\nNext.", "6")
