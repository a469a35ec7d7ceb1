"""Tests of reward functions: argument binding, answer comparison, file imports and code fingerprints."""

import functools
import re
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

import numpy as np
import pytest
from support.scripted_episodes import assert_rewards, play_episode, play_episodes
from support.servers import start_env_server

from rollforge import InputError
from rollforge.cli.main import main
from rollforge.envs.registry import resolve_environment
from rollforge.user_code.fingerprint import compute_code_fingerprint

ROW = {"prompt": "Capital?", "Answer": "Lima", "Size": "7", "text": "a passage", "weight": "9", "count": 4.0}
ROW["hard"] = "FALSE"


@pytest.fixture(autouse=True)
def isolated_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def wrap_with_varargs(function):
    return lambda *arguments, **keywords: function(*arguments, **keywords)


def score_typed_fields(reply, size: int, count: "str", hard: bool):
    return (reply, size, count, hard) == ("Lima", 7, "4", False)


class Example(TypedDict):
    answer: str


def score_dict_row(reply, example: dict):
    return reply == example["answer"]


def score_mapping_row(sample: "Mapping[str, object] | None", guess):
    return guess == sample["answer"]


def score_typed_dict_row(reply, example: Example):
    return reply == example["answer"]


def score_unresolved_annotation(reply, example: "dict[str, Undefined]"):  # noqa: F821
    return reply == example["answer"]


def score_answer_list(reply, answers: list[str]):
    return reply in answers


def score_metadata(reply, metadata: dict):
    return reply == metadata.get("answer")


@pytest.mark.parametrize(
    "reward",
    [
        lambda reply, task: reply == task["answer"],
        lambda task, reply: reply == task["answer"],
        lambda row, candidate: candidate == row["answer"],
        lambda answer, task: answer == task["answer"],
        lambda solution, answer: solution == answer,
        lambda reply: reply == "Lima",
        lambda reply, answer: reply == answer,
        lambda answer, output: output == answer,
        lambda guess, text: (guess, text) == ("Lima", "a passage"),
        lambda question, reply: (question, reply) == ("Capital?", "Lima"),
        lambda prompt, completion, *, answer: (prompt, completion) == ("Capital?", answer),
        lambda size, solution_str, answer, extra_info=None: (size, solution_str) == ("7", answer),
        lambda reply, task, weight=1: weight * (reply == task["answer"]),
        lambda reply, **row: reply == row["Answer"],
        lambda reply, task, messages: messages[-1]["content"] == reply == task["answer"],
        lambda messages: messages[-1]["content"] == "Lima",
        lambda messages, answer: messages[-1]["content"] == answer,
        lambda answer, messages: messages[-1]["content"] == answer,
        lambda text, messages: messages[-1]["content"] == text == "Lima",
        functools.partial(lambda reply, task, weight: weight * (reply == task["answer"]), weight=1),
        wrap_with_varargs(lambda reply, task: reply == task["answer"]),
        score_typed_fields,
        lambda model_answer, answer: model_answer == answer,
        lambda model_output, task: model_output == task["answer"],
        lambda guess, answer, output="text": guess == answer,
        score_dict_row,
        score_mapping_row,
        score_typed_dict_row,
        score_unresolved_annotation,
        wrap_with_varargs(lambda reply, answer: reply == answer),
        lambda prompt, reply, answer=None: reply == answer,
        lambda reply, task, answer=None: reply == answer,
        lambda reply, answer, hard=True: reply == answer and hard is False,
        lambda reply, answer, **others: reply == answer and others["Size"] == "7",
        functools.partial(lambda reply, answer, weight: weight * (reply == answer), weight=1),
        lambda size, response: (size, response) == ("7", "Lima"),
    ],
)
def test_reward_parameters_are_bound_by_name(reward):
    assert [play_episode(reward, ROW, reply).reward for reply in ("Lima", "Quito")] == [1, 0]


@pytest.mark.parametrize(
    ("reward", "row", "message"),
    [
        (lambda reply, answer: 0, {"solution": "4"}, r"row 1: lambda takes 'answer', .* fields \(prompt, solution\)"),
        (lambda reply, task, gold: 0, {}, "takes 'gold'"),
        (score_typed_fields, {"size": "big", "count": 1}, "takes 'size' as int, but it is 'big'"),
        (lambda task: 0, {}, "has no parameter for the completion"),
        (lambda expected, actual: 0, {}, "has no parameter for the completion"),
        (lambda reply, capital: 0, {"answer": "Lima"}, "takes 'capital', which is not one of the row's fields"),
        (lambda r, t: 0, {"answer": "Lima"}, "takes 't', .* the whole row as `task`"),
        (lambda reply, anwser: 0, {"answer": "Lima"}, "Did you mean 'answer'"),
        (lambda reply, finaltext: 0, {}, "Did you mean 'final_text'"),
        (lambda reply, ground_truth=None: 0, {"answer": "Lima"}, "takes 'ground_truth'"),
        (lambda solution, answer: 0, {"solution": "2 + 2 = 4", "answer": "4"}, "may be the model's text or a field"),
        (lambda text, completion: 0, {"text": "a", "completion": "b"}, "may be the model's text or a field"),
        (lambda capital, response: 0, {"response": "Quito"}, "may be the model's text or a field"),
        (lambda capital, messages: 0, {}, "may be the model's text or a field"),
        (lambda final_txt, task: 0, {}, "Did you mean 'final_text'"),
        (score_typed_fields, {"size": None, "count": 1}, "takes 'size' as int, but it is None"),
        (lambda *arguments: 0, {}, r"takes \*arguments"),
        (score_answer_list, {"answers": "Lima, Quito"}, "takes 'answers' as list"),
    ],
)
def test_unbindable_reward_function_is_rejected_before_rollout(reward, row, message):
    with pytest.raises(InputError, match=message):
        play_episode(reward, row, "")


def test_field_missing_from_one_row_is_rejected():
    with pytest.raises(InputError, match="row 2: 'metadata' is a field of some rows only"):
        play_episodes(score_metadata, [({"metadata": {"answer": "Lima"}}, "Lima"), ({}, "Lima")])


def test_first_parameter_binds_to_field_when_function_takes_messages():
    cases = [({"capital": "Lima"}, "Lima", 1), ({"capital": "Lima"}, "Quito", 0)]
    assert_rewards(lambda capital, messages: messages[-1]["content"] == capital, cases)


def test_task_parameter_annotated_as_str_binds_to_field():
    def reward(reply, task: str):
        return reply == task

    assert_rewards(reward, [({"task": "spell"}, "spell", 1)])


def test_annotation_imported_only_for_type_checking_is_accepted():
    Path("reward.py").write_text("def reward(reply, task: Row) -> Reward:\n    return reply == task['answer']\n")
    assert_rewards("reward.py:reward", [(ROW, "Lima", 1)])


REASONED_COMPLETIONS = [
    ("<think>Perhaps Lima.</think>I cannot say.", 0),
    ("<think>Perhaps Quito.</think>Lima", 1),
    ("[THINK]Perhaps Lima.[/THINK]Quito", 0),
    ("<|channel>thought\nPerhaps Lima.<channel|>Quito", 0),
    ("<think>Perhaps Lima, or", 0),
    ("Lima", 1),
]


class FinalTextEnvironment:
    def __init__(self, task):
        self.answer = task["answer"]

    def reward(self, final_text):
        return self.answer in final_text


class AllArgumentsEnvironment(FinalTextEnvironment):
    async def reward(self, messages, reply, *, final_text):
        return self.answer in final_text and reply.endswith(final_text) and messages[-1]["role"] == "assistant"


@pytest.mark.parametrize(
    "environment",
    [
        lambda final_text, task: task["answer"] in final_text,
        lambda answer, final_text: answer in final_text,
        FinalTextEnvironment,
        AllArgumentsEnvironment,
    ],
)
def test_final_text_excludes_reasoning(environment):
    assert_rewards(environment, [(ROW, completion, expected) for completion, expected in REASONED_COMPLETIONS])


def test_final_text_excludes_reasoning_when_served():
    Path("reward.py").write_text("def reward(answer, final_text):\n    return answer in final_text\n")
    with start_env_server("reward.py:reward") as server:
        assert_rewards(server.env, [(ROW, completion, expected) for completion, expected in REASONED_COMPLETIONS])


def test_reply_includes_reasoning_when_final_text_is_also_bound():
    def reward(reply, final_text):
        return {"format": reply == "<think>Hm.</think>Lima", "answer": final_text == "Lima"}

    assert play_episode(reward, ROW, "<think>Hm.</think>Lima").rewards == {"format": 1, "answer": 1}


VERL_ROW = {
    "data_source": "atlas",
    "prompt": [{"role": "user", "content": "Capital of Peru?"}],
    "reward_model": {"style": "rule", "ground_truth": "Lima"},
    "extra_info": {"split": "train", "index": 3},
    "score": 9,
}


def compute_score(data_source, solution_str, ground_truth, extra_info=None, score=1.0):
    assert (data_source, extra_info["index"]) == ("atlas", 3)
    return {"score": score * (solution_str == ground_truth), "length": len(solution_str), "pred": solution_str}


async def compute_score_async(solution_str, **arguments):
    return compute_score(arguments["data_source"], solution_str, arguments["ground_truth"], arguments["extra_info"])


@pytest.mark.parametrize("function", [compute_score, compute_score_async, functools.partial(compute_score, score=1)])
def test_verl_function_reward_uses_only_score_key(function):
    episodes = play_episodes(function, [(VERL_ROW, "Lima"), (VERL_ROW, "Montevideo")])
    assert [(episode.reward, episode.rewards) for episode in episodes] == [(1, {}), (0, {})]


def test_verl_function_runs_on_flat_rows_without_extra_info():
    def compute_score(data_source, solution_str, ground_truth, extra_info):
        return {"score": solution_str == ground_truth, "length": len(solution_str) + len(extra_info)}

    assert_rewards(compute_score, [({"data_source": "atlas", "ground_truth": "Lima"}, "Quito", 0)])


def test_verl_result_without_score_is_rejected():
    with pytest.raises(InputError, match=r"no 'score' \(its keys: acc, length\)"):
        play_episode(lambda data_source, solution_str: {"acc": 0, "length": 5}, VERL_ROW, "Quito")


COMPARISONS = [
    lambda text, answer: answer == text,
    lambda text, answer: text.strip().lower() == answer,
    lambda text, answer: (text.strip() != answer) is False,
    lambda text, answer: answer in text,
    lambda text, answer: answer in text.split(),
    lambda text, answer: text[:] in (answer,),
    lambda text, answer: re.findall(r"\d+", text) == [answer],
    lambda text, answer: int(text) == answer,
    lambda text, answer: answer == float(text),
    lambda text, answer: answer in [int(text)],
]
LOOKUPS = [
    lambda text, answer: answer in {text},
    lambda text, answer: text in {answer},
    lambda text, answer: answer in set(text.split()),
    lambda text, answer: {answer: 1}.get(text.strip(), 0),
    lambda text, answer: Counter(text.split())[answer],
]


@pytest.mark.parametrize("field", ["answer", "ground_truth", "target"])
@pytest.mark.parametrize("answer", ["12", 12, 12.0, np.int64(12)], ids=repr)
def test_answer_of_any_numeric_type_equals_completion_text(field, answer):
    def count_matches(reply, task):
        return sum(compare(reply, task[field]) for compare in COMPARISONS)

    cases = [({field: answer}, "12", len(COMPARISONS)), ({field: answer}, "13", 0)]
    assert_rewards(count_matches, cases)
    assert_rewards(lambda final_text, task: count_matches(final_text, task), cases)


@pytest.mark.parametrize("look_up", LOOKUPS)
def test_hash_lookup_matches_text_answer_and_rejects_numeric_answer(look_up):
    def reward(reply, answer):
        return look_up(reply, answer)

    assert_rewards(reward, [({"answer": "12"}, "12", 1), ({"answer": "12"}, "13", 0)])
    for answer in (12, 12.0):
        with pytest.raises(InputError, match=r"line \d+: the task's answer 12 is a number.* str\(answer\)"):
            play_episode(reward, {"answer": answer}, "12")


TEXT_COMPARISONS = [
    lambda text, value: value == text,
    lambda text, value: text.strip().lower() == value,
    lambda text, value: (value != text.rstrip(".")) is False,
    lambda text, value: value in text.split(),
    lambda text, value: text.partition("\n")[0].replace(",", "") in [value],
]


@pytest.mark.parametrize(
    ("row", "correct", "incorrect"),
    [
        ({"answer": True}, "True", "false"),
        ({"label": False}, "false", "0"),
        ({"year": 1969}, "1969", "1970"),
        ({"measured": {"mass": 2.5}}, "2.50", "2.05"),
    ],
)
def test_boolean_answer_and_number_in_any_field_equal_their_text(row, correct, incorrect):
    def count_matches(final_text, task):
        value = task[next(iter(row))]
        value = value["mass"] if isinstance(value, dict) else value
        assert type(value) in (bool, int, float)
        assert {final_text.strip(): 1}[str(final_text)]
        return sum(compare(final_text, value) for compare in TEXT_COMPARISONS)

    assert_rewards(count_matches, [(row, correct, len(TEXT_COMPARISONS)), (row, incorrect, 0)])


@pytest.mark.parametrize(("positive", "negative"), [("true", "false"), ("TRUE", "False"), ("1", "0"), (True, False)])
def test_boolean_like_answer_equals_python_bool(positive, negative):
    cases = [({"answer": positive}, "yes", 1), ({"answer": positive}, "no", 0), ({"answer": negative}, "no", 1)]
    assert_rewards(lambda final_text, answer: (final_text == "yes") == answer, cases)


@pytest.mark.parametrize("row", [{"answer": "Lima", "level": 3}, {"id": 7, "keywords": ["Lima"]}])
def test_completion_is_builtin_str_without_numeric_answer_field(row):
    assert_rewards(lambda final_text: type(final_text) is str, [(row, "Lima", 1)])


def test_env_check_reports_a_text_answer_looked_up_among_integers(capsys):
    Path("reward.py").write_text("def reward(reply, answer):\n    return reply.isdigit() and answer in {int(reply)}\n")
    Path("tasks.csv").write_text("prompt,answer\nLegs of a dog?,4\n")
    assert main(["env", "check", "reward.py:reward", "--tasks", "tasks.csv"]) == 1
    assert "the wrong answer earns 0, and the right one" in capsys.readouterr().out


def test_listed_nested_and_annotated_answers_equal_their_text():
    def score_annotated_answer(reply, answer: int):
        return reply.strip() == answer

    assert_rewards(score_annotated_answer, [({"answer": "12"}, "12", 1)])
    assert_rewards(lambda reply, answers: reply in answers, [({"answers": [3, 2.5]}, "2.50", 1)])
    assert_rewards(lambda reply, task: reply == task["meta"]["gold"], [({"meta": {"gold": 3}}, "3", 1)])


def test_numeric_answer_is_found_in_the_completions_of_a_trl_function():
    def reward(completions, answer):
        return [expected in completion for completion, expected in zip(completions, answer, strict=True)]

    assert_rewards(reward, [({"answer": 12}, "It is 12.", 1), ({"answer": 12}, "It is 13.", 0)])


def test_interactive_environment_can_hash_its_target():
    class Maze:
        def __init__(self, task):
            self.target = task["target"]

        def respond(self, reply):
            return None

        def reward(self, reply):
            return self.target in {3, 5}

    assert_rewards(Maze, [({"target": 5}, "", 1)])


@pytest.mark.parametrize("answer", ["4", 4, 4.0])
def test_numeric_and_text_answers_get_same_reward(answer):
    for reward in (lambda reply, task: task["answer"] in reply, lambda reply, answer: reply.strip() == answer):
        assert [play_episode(reward, {"answer": answer}, reply).reward for reply in (" 4", "5")] == [1, 0]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.array([0.5]), 0.5),
        (np.True_, 1),
        (np.array([1, 2]), "but is array"),
        (None, "Return 0 for an incorrect completion"),
        ({"right": 1, "why": "fine"}, "The reward 'why' should be"),
    ],
)
def test_return_value_converts_to_reward_or_reward_error(value, expected):
    episode = play_episode(lambda reply, task: value, {}, "")
    if isinstance(expected, str):
        assert expected in episode.reward_error
    else:
        assert episode.reward == expected


def test_traceback_has_only_user_frames_and_is_printed_once(capsys):
    Path("reward.py").write_text("def reward(reply, task):\n    return task['solution']\n")
    Path("tasks.csv").write_text("prompt,answer\na,1\nb,2\n")
    assert main(["env", "check", "reward.py:reward", "--tasks", "tasks.csv"]) == 1
    stdout = capsys.readouterr().out
    assert stdout.count("  File ") == 1
    assert "7 more failed in the same way" in stdout


@pytest.mark.parametrize(
    ("env", "hint"),
    [("shop.py", "'shop.py:Shop'"), ("localhost:8000", "'http://localhost:8000'"), ("code_gen", "here is 'code'")],
)
def test_unresolved_env_suggests_valid_reference(env, hint):
    Path("shop.py").write_text("def price(): ...\nclass Shop: ...\nclass _Cart: ...\n")
    with pytest.raises(InputError, match=hint):
        resolve_environment(env)


def test_same_named_modules_in_different_directories_do_not_collide():
    for version in (1, 2):
        Path(f"v{version}").mkdir()
        Path(f"v{version}/own_marks.py").write_text(f"MARK = {version}\n")
        Path(f"v{version}/reward.py").write_text("from own_marks import MARK\ndef reward(reply, task): return MARK\n")
    assert [play_episode(f"v{version}/reward.py:reward", {}, "").reward for version in (1, 2, 1)] == [1, 2, 1]


def test_file_fingerprint_covers_imported_modules():
    Path("marking").mkdir()
    files = {
        "reward.py": "import json\ndef reward(reply, task):\n    from marking import strict\n",
        "marking/__init__.py": "",
        "marking/strict.py": "from .words import WORDS\n",
        "marking/words.py": "WORDS = 1\n",
        "unrelated.py": "",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    fingerprints = [compute_code_fingerprint(resolve_environment("reward.py:reward")[0], True)]
    for name, text in files.items():
        Path(name).write_text(text + "# edited\n")
        fingerprints.append(compute_code_fingerprint(resolve_environment("reward.py:reward")[0], True))
    assert len(set(fingerprints)) == 5
    assert fingerprints[-1] == fingerprints[-2]  # unrelated.py is not imported


def test_function_fingerprint_covers_dependencies_but_not_mutable_state():
    script = """
import re
MIN_LENGTH = 3
calls = 0
def strip_text(text): return text.strip()
def make_reward(scale):
    def reward(reply, task):
        global calls
        calls += 1
        return scale * (len(strip_text(re.sub("a", "", reply))) > MIN_LENGTH)
    return reward
reward = make_reward(2)
"""

    def fingerprint_script(text):
        namespace = {"__name__": "__main__"}
        exec(text, namespace)
        return compute_code_fingerprint(namespace["reward"], False)

    edits = [("= 3", "= 4"), (".strip()", ".lower()"), ("make_reward(2)", "make_reward(1)")]
    assert len({fingerprint_script(script), *(fingerprint_script(script.replace(*edit)) for edit in edits)}) == 4
    assert fingerprint_script(script + "reward('', {})\nunused = 1") == fingerprint_script(script)
