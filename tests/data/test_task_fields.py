"""Tests that a task's prompt fields reach the model or the environment's code, or that the task is rejected."""

import functools

import pytest

from rollforge import InputError
from rollforge.config.evaluation import EvalSettings
from rollforge.envs.mixture import EnvMixture

ROW = {"prompt": "Who rang?", "context": "The baker rang twice.", "answer": "1"}
JUDGE_TEMPLATE = "Is it supported by {context}?"


def score_answer(reply, task):
    return task["answer"] in reply


def get_source_text(task):
    return task["Context"]


class Grounded:
    def __init__(self, task):
        self.task = task

    def reward(self, reply):
        return reply in get_source_text(self.task)


def read_prompts(rows, env=score_answer, **options):
    settings = EvalSettings(model="unused", env=env, tasks=rows, **options)
    return [task.messages[-1]["content"] for task in EnvMixture(settings).load_tasks(settings.tasks, "train", settings)]


@pytest.mark.parametrize("env", [score_answer, "math"])
@pytest.mark.parametrize(
    "fields",
    [{"context": "A baker."}, {"documents": [{"title": "Bell", "text": "A baker."}]}, {"history": [["Hi!", "Yes?"]]}],
)
def test_unused_prompt_field_is_rejected(env, fields):
    (name,) = fields
    rows = [{"prompt": "Who rang?", "answer": "1"} | fields]
    with pytest.raises(InputError, match=f"row 1, field '{name}' would not reach the model"):
        read_prompts(rows, env)
    assert read_prompts(rows, env, columns={name: ""}) == ["Who rang?"]


def test_mapped_question_with_unused_choices_is_rejected():
    rows = [{"question": "Who rang?", "choices": ["baker", "miller"], "answer": "1"}]
    with pytest.raises(InputError, match="field 'choices' would not reach the model"):
        read_prompts(rows, columns={"prompt": "question"})


@pytest.mark.parametrize(
    "env",
    [
        lambda reply, context: reply in context,
        lambda reply, task: len(JUDGE_TEMPLATE.format(**task)),
        functools.partial(lambda reply, task, name: reply in task[name], name="context"),
        Grounded,
    ],
)
def test_context_used_by_reward_is_not_added_to_prompt(env):
    assert read_prompts([ROW], env) == ["Who rang?"]


def test_context_in_prompt_or_template_is_accepted():
    assert read_prompts([ROW], prompt_template="{context} {prompt}") == ["The baker rang twice. Who rang?"]
    assert len(read_prompts([ROW | {"prompt": "Text: The baker\nrang twice. Who rang?"}])) == 1


def test_task_template_variables_must_match_run_settings():
    rows = [{"prompt": "Who rang?", "chat_template_kwargs": {"enable_thinking": False, "xml_tools": []}}]
    with pytest.raises(InputError, match=r"""--chat-template-kwargs '{"enable_thinking": false}'"""):
        read_prompts(rows)
    assert read_prompts(rows, chat_template_kwargs={"enable_thinking": False}) == ["Who rang?"]


def test_tool_call_under_unknown_message_key_is_rejected():
    call = {"role": "assistant", "content": "", "function_calls": "ring()"}
    with pytest.raises(InputError, match="a message has 'function_calls', which is not read"):
        read_prompts([{"prompt": [{"role": "user", "content": "Ring."}, call, {"role": "user", "content": "Who?"}]}])
