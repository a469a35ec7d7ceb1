"""Tests of option extraction in the `mcqa` environment, and of its supported row formats."""

import json

import pytest
from support.scripted_episodes import play_episode, play_episodes

from rollforge import InputError

OPTIONS = ["iron", "tin", "E. coli", "A and B", "cast iron", "Vitamin A", "12", "1", "gold", "-4"]
ROW = {"options": OPTIONS, "answer": "B"}
# Each case is a completion and the expected label.
STRICT_CASES = [
    *((rf"\boxed{{{box}}}", "B") for box in [
        "{B}", "**B**", "$B$", r"\textbf{(B)}", r"\mathrm{B}", r"\text{B}.", "B. tin", "B) tin", "(B) tin", "B tin",
        "B - tin", r"\text{B: } \text{tin}", r"\textbf{(B)}\ \text{tin}", "Option B", "\uff22", r"\boxed{B}",
    ]),
    *((rf"\boxed{{{box}}}", None) for box in [
        "B/A", "B, C", r"B \text{ or } C", "B) C)", "B. tin or A. iron", "B: tin, I: gold", "BC", "B^2", "25 B",
        "not B", "E. coli", "tin", "B + C",
    ]),
    (r"\boxed{D. A and B}", "D"),
    (r"\boxed{F: Vitamin A}", "F"),
    (r"$\boxed{A}$ or $\boxed{B}$", None),
    (r"\boxed{A}, \boxed{D}, \boxed{B}", None),
    (r"\boxed{232}, \boxed{B}", "B"),
]  # fmt: skip
LENIENT_BOXED_CASES = [
    (r"\boxed{\text{Tin}}", "B"),
    (r"\boxed{E. coli}", "C"),
    (r"\boxed{cast iron}", "E"),
    (r"\boxed{it is cast iron}", "E"),
    (r"\boxed{12}", "G"),
    (r"\boxed{15}", None),
    (r"\boxed{1.5}", None),
    (r"\boxed{platinum}", None),
    (r"\boxed{not tin}", None),
    (r"\boxed{tin or gold}", None),
]
ANSWER_LINE_CASES = [
    *((f"Answer: {line}", "B") for line in [
        "$B$", r"\(B\)", r"$\boxed{B}$", r"\text{B}", "Option B", "option (b)", "**B**", "`B`", "__B__", "[B]", "B.",
        "b", "B. tin", "B) tin", "(B) tin", "tin", "Tin.", "B, because A is too heavy", "B. A is too heavy.",
        "B, I think", "I think it is B", "A good choice is B", "The correct option is B.", "B, not C", "\nB",
        "B (tin)", "not A but B",
    ]),
    *((f"Answer: {line}", None) for line in [
        "B/A/C/D", "B, C", "B C", "B; C", "B & C", "B | C", "B or C", "b or c", "(B) or (C)", "B (or C)", "$B$, $C$",
        "**B** and **C**", "B or maybe C", "B. tin or A. iron", "B or gold", "Either B or C", "Option B or option C",
        "not B", "Both", "B-cell", "I do not know", "tin or gold", "B and C are right", "B-C", "B? C?",
        "B vs C", "B/Z", "Z or B", "B.C.D", "It can't be B", "anything but B", "all except B",
    ]),
    ("**Answer**: B", "B"),
    ("Answer: A and B", "D"),
    ("Answer: Vitamin A", "F"),
    ("Answer: E. coli", "C"),
    ("Answer: A because it is magnetic", "A"),
    ("Answer: I", "I"),
    ("Answer: -4", "J"),
]  # fmt: skip
LAST_ANSWER_LINE_CASES = [
    ("Answer: A. Wait, final answer: B", "B"),
    ("Answer: B\nWhy this answer: it melts first.", "B"),
    ("Answer: B\nAnswer: none of these", None),
    ("Answer: B\nAnswer: B/C", None),
]


def find_mismatches(row, table):
    """Return the cases in `table` whose extracted label or reward differs from the expected one."""
    episodes = play_episodes("mcqa", [(row, completion) for completion, _ in table])
    return [
        (completion, label, episode.answer)
        for (completion, label), episode in zip(table, episodes, strict=True)
        if (episode.answer, episode.reward) != (label, label == "B")
    ]


@pytest.mark.parametrize(
    ("mode", "table"),
    [
        ("strict_single_letter_boxed", STRICT_CASES),
        ("lenient_boxed", LENIENT_BOXED_CASES),
        ("lenient_answer_colon", ANSWER_LINE_CASES),
        ("lenient_answer_colon_md", ANSWER_LINE_CASES + LAST_ANSWER_LINE_CASES),
    ],
)
def test_each_grading_mode_extracts_expected_label(mode, table):
    assert find_mismatches(ROW | {"grading_mode": mode}, table) == []


@pytest.mark.parametrize("mode", ["strict_single_letter_boxed", "lenient_answer_colon_md"])
def test_answer_prefix_marks_chosen_option(mode):
    row = ROW | {"grading_mode": mode, "template_metadata": {"answer_prefix": "La réponse est"}}
    table = [("la réponse est (B).", "B"), ("La réponse est A. Non, la réponse est **B**", "B"), (r"\boxed{B}", "B")]
    assert find_mismatches(row, [*table, ("La réponse est B/C", None)]) == []


def test_output_regex_requires_single_complete_label():
    row = ROW | {"template_metadata": json.dumps({"output_regex": r"Choice:\s*(\w)\s*"})}
    table = [("Choice: B", "B"), ("Choice: B because", "B"), ("Choice: ب", "B"), ("Choice: B\nA is wrong", "B")]
    table += [("Choice: Both", None), ("Choice: B/A/C", None), ("Choice: B or C", None), ("Choice: B C", None)]
    assert find_mismatches(row, table) == []


METALS = {"text": ["iron", "tin", "gold"], "label": ["A", "B", "C"]}
METAL_RECORDS = [{"label": label, "text": text} for text, label in zip(*METALS.values(), strict=True)]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Which is Sn?", "choices": METALS, "answerKey": "B"},
        {"question": "Which is Sn?", "choices": json.dumps(METALS), "answer": "B"},
        {"question_stem": "Which is Sn?", "choices": METAL_RECORDS, "answerKey": "B"},
        {"question": {"stem": "Which is Sn?", "choices": METAL_RECORDS}, "answerKey": "B"},
    ],
)
def test_labeled_option_formats_are_parsed(row):
    correct, incorrect = play_episodes("mcqa", [(row | {"prompt": None}, rf"\boxed{{{label}}}") for label in "BC"])
    assert (correct.reward, incorrect.reward) == (1, 0)
    assert correct.messages[0]["content"].startswith("Which is Sn?\n\nA. iron\nB. tin\nC. gold\n")


def test_numbered_options_keep_their_labels():
    row = {"prompt": "Which is Sn?", "choices": METALS | {"label": ["1", "2", "3"]}, "answerKey": "2"}
    episodes = play_episodes("mcqa", [(row, rf"\boxed{{{label}}}") for label in ["2", "B", "3", "C", "2, 3"]])
    assert [episode.reward for episode in episodes] == [1, 1, 0, 0, 0]
    assert "2. tin" in episodes[0].messages[0]["content"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"choices": METALS | {"label": ["A", "A", "C"]}, "answer": "A"}, "should be distinct"),
        ({"choices": {"name": ["a", "b"], "key": ["A", "B"]}, "answer": "A"}, "should be distinct letters or numbers"),
        ({"choices": METALS, "answer": {"label": "B"}}, "should be text or a number"),
    ],
)
def test_ungradable_row_raises_input_error(row, message):
    with pytest.raises(InputError, match=message):
        play_episode("mcqa", row, r"\boxed{B}")
