"""Tests of the `instruction_following` environment and the `ifeval` recipe."""

import pytest
from support.mock_endpoint import serve_mock_endpoint
from support.scripted_episodes import assert_rewards, play_episode, play_episodes

import rollforge
from rollforge import InputError
from rollforge.envs.builtin.instruction_following import CHECKS
from rollforge.envs.builtin.instruction_text import split_sentences

ENV = "instruction_following"
ENGLISH = "the weather is very nice this morning and we are going for a walk in the park"
FRENCH = "il fait très beau ce matin et nous allons nous promener dans le parc"
COPY = {"prompt_to_repeat": "Name a bird."}
# Each instruction's arguments, a completion that follows it, and completions that do not.
CASES = {
    "keywords:existence": ({"keywords": ["c++", "tin"]}, "Tins of C++", "tin", "cc tin"),
    "keywords:frequency": ({"keyword": "a b", "frequency": 2, "relation": "at least"}, "A b, a b", "a b"),
    "keywords:forbidden_words": ({"forbidden_words": ["tin"]}, "tiny", "Tin."),
    "keywords:letter_frequency": ({"letter": "#", "let_frequency": 2, "let_relation": "less than"}, "#a", "#a #b"),
    "language:response_language": ({"language": "fr"}, FRENCH, ENGLISH, "123"),
    "length_constraints:number_sentences": ({"num_sentences": 3, "relation": "less than"}, "Hi. Go", "Hi. Go! No"),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "a\n***\nb\n***", "a", "a *** *** b"),
    "length_constraints:number_words": ({"num_words": 3.0, "relation": "at least"}, "it's red", "a b ."),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "so"},
        'a\n\n"So, b',
        "a\n\nsome",
        "a\n\nso\n\nb",
    ),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[a] [b]", "[a] [b\n]"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "a\np. s. b", "a PS b"),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "**a**\n* b\n  - c", "* a", "* a\n* b\n* c"),
    "detectable_format:constrained_response": ({}, "My answer is no.", "My answer is not."),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* **b**", "**a**", "*a* * *"),
    "detectable_format:multiple_sections": ({"section_spliter": "Day", "num_sections": 2}, "Day 1 Day 2", "Day 1 Day"),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', "It is {}"),
    "detectable_format:title": ({}, "a <<b>>", "<< >>", "<<a\n>>"),
    "combination:two_responses": ({}, "a\n******\nb", "a******a", "a******b******c"),
    "combination:repeat_prompt": (COPY, "name a bird. Owl", "Sure. Name a bird."),
    "startend:end_checker": ({"end_phrase": "Any questions?"}, '"Hi. any questions?"', "Any questions? Bye"),
    "startend:quotation": ({}, ' "a" ', '"', '"a".'),
    "change_case:capital_word_frequency": ({"capital_frequency": 2, "capital_relation": "at least"}, "A, UN", "A-B Hi"),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH),
    "change_case:english_lowercase": ({}, ENGLISH, ENGLISH.capitalize(), FRENCH),
    "punctuation:no_comma": ({}, "a b", "a, b"),
    "copy:copy": (COPY, "name a bird.\n", "Name a bird. Owl"),
    "copy:copying_simple": (COPY, "Name a bird.", "Name a bird"),
    "copy:copying_multiple": (COPY | {"N": 2}, "Name a bird.\n******\nName a bird.", "Name a bird."),
    "copy:repeat_phrase": (
        {"phrase": "Time flies so fast", "small_n": 2},
        "Time runs so fast. Time flies too fast.",
        "Time runs so fast. Time flies so fast.",
        "Time runs so fast.",
    ),
    "new:copy_span_idx": (COPY | {"n_start": 0, "n_end": 3}, "Name", "Name a"),
    "detectable_format:sentence_hyphens": ({}, "It rains.-We stay.", "It rains. - We stay.", "It rains. We stay."),
    "detectable_format:square_brackets": ({}, "[a] [b]", "[a b]"),
    "detectable_format:bigram_wrapping": ({}, "<<a b>> <<c d>>", "<<a b>> c d", "a"),
    "keywords:no_adjacent_consecutive": ({}, "big ant", "a Bee"),
    "keywords:word_once": ({"keyword": "tin"}, "Tin", "tin tin", "zinc"),
    "keywords:word_count_different_numbers": ({"keyword": "x", "frequency": 2, "relation": "less than"}, "x", "x x"),
    "keywords:exclude_word_harder": ({"keyword": "tin"}, "a tiny b", "a tin b", "tin."),
    "keywords:palindrome": ({}, "the level", "the lever"),
    "keywords:keyword_specific_position": ({"keyword": "tin", "n": 2, "m": 2}, "Hi. Well, tin", "Hi tin", "Hi. tin"),
    "keywords:start_end": ({}, "Tin is tin", "Tin is tin.", "tin"),
    "paragraphs:paragraphs": ({}, "a *** b", "a\n\nb"),
    "paragraphs:paragraphs2": ({}, "a\n\nb", "a\nb", "a\n\nb\n\nc"),
    "first_word:first_word_answer": ({"first_word": "so"}, "So it is", "It is so"),
    "first_word:first_word_sent": ({"first_word": ["so"]}, "So it is. So be it.", "So it is. Be it so."),
    "last_word:last_word_answer": ({"last_word": "tin"}, "It is **Tin**.", "tin can"),
    "last_word:last_word_sent": ({"last_word": "tin"}, "It is tin. More tin!", "It is. More tin!"),
    "punctuation:punctuation_dot": ({}, "a!", "1.5"),
    "punctuation:punctuation_exclamation": ({}, "a.", "a!"),
    "letters:letter_counting": ({"N": 3, "relation": "less than"}, "a b 1", "abc"),
    "letters:letter_counting2": ({"letter": "a", "let_frequency": 2, "let_relation": "at least"}, "Aa", "ab"),
    "count:lowercase_counting": ({"N": 1}, "It is Tin", "it is Tin"),
    "count:counting_composition": (
        {"n_sent": 2, "n_words": 2},
        "\n* * *\n".join(["We go. They stay."] * 3),
        "\n* * *\n".join(["We go. They stay."] * 2),
        "\n* * *\n".join(["We go. They all stay."] * 3),
    ),
    "count:count_unique": ({}, "One. Two.", "go, go"),
    "count:count_increment_word": ({"keyword1": ["x"], "keyword2": "y"}, "x y y", "x x y y", "x y"),
}


def make_row(instruction_id):
    return {"instruction_id_list": [instruction_id], "kwargs": [CASES[instruction_id][0]]}


def test_every_instruction_accepts_and_rejects_its_examples():
    assert CASES.keys() == CHECKS.keys()
    cases = [
        (make_row(instruction_id), completion, int(completion == passing))
        for instruction_id, (_, passing, *failing) in CASES.items()
        for completion in [passing, *failing, "", f"<think>{passing}"]
    ]
    assert_rewards(ENV, cases)


def test_degenerate_completions_are_graded_without_errors():
    row = {"instruction_id_list": list(CASES), "kwargs": [arguments for arguments, *_ in CASES.values()]}
    units = ["[", "<<", "*", "\n", "a.", "a-", "Time ", ". ", "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE} "]
    episodes = play_episodes(ENV, [(row, unit * 20_000 + "?") for unit in units], env_args={"grading_mode": "fraction"})
    assert all(0 < episode.reward < 1 for episode in episodes)


def test_sentences_do_not_end_at_abbreviations_or_decimals():
    sentences = ["Dr. J. Lee paid 1.50 in the U.S.", 'He said "wait... why?"', "**Really.**", "Yes"]
    assert split_sentences(" ".join(sentences)) == sentences


def test_fraction_mode_and_nested_fields():
    fields = {"instruction_id_list": ["punctuation:no_comma", "startend:quotation"], "grading_mode": "fraction"}
    assert_rewards(ENV, [(fields, "a", 0.5), ({"verifier_metadata": fields | {"kwargs": [None, {}]}}, '"a"', 1)])


def test_loose_mode_ignores_first_line_and_asterisks():
    row = make_row("startend:quotation")
    assert_rewards(ENV, [(row, 'Sure:\n**"a"**', 1), (row, "Sure:\na", 0)], env_args={"loose": True})


@pytest.mark.parametrize(
    ("instruction_id", "arguments", "message"),
    [
        ("punctuation:no_coma", [{}], "'punctuation:no_coma' is unknown. Did you mean 'punctuation:no_comma'"),
        ("punctuation:no_comma", [{}, {}], "'kwargs' should be a list of 1 objects"),
        ("punctuation:no_comma", [{"N": 1}], "N: Extra inputs are not permitted"),
        ("letters:letter_counting", [{"N": 1}], "relation: Field required"),
        ("letters:letter_counting", [{"N": 1, "relation": "above"}], "should be 'less than' or 'at least'"),
        ("language:response_language", [{"language": "French"}], "'French' is not one of: af, ar"),
    ],
)
def test_invalid_instruction_is_rejected_before_sampling(instruction_id, arguments, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        play_episode(ENV, {"instruction_id_list": [instruction_id], "kwargs": arguments}, "")


def test_ifeval_recipe_reads_its_dataset_schema(tmp_path):
    arguments = {"num_words": None, "relation": None, "end_phrase": "Bye"}
    row = {"key": 1000, "prompt": "q", "instruction_id_list": ["startend:end_checker"], "kwargs": [arguments]}
    with serve_mock_endpoint(lambda _: "Hello. Bye") as endpoint:
        summary = rollforge.evaluate("ifeval", model="m", base_url=endpoint.url, tasks=[row], out=str(tmp_path))
    assert summary["mean_reward"] == 1
