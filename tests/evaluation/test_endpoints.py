"""Evaluation through an OpenAI-compatible endpoint: summaries, retries, API keys, resuming, `score` and `compare`."""

import asyncio
import json
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from aiohttp import web
from support.mock_endpoint import serve_mock_endpoint
from support.tiny_models import format_flags, read_lines

import rollforge
from rollforge import InputError, RollforgeError
from rollforge.openai_api import transport

KEY = "sk-very-secret"
COUNTER = "rollforge.cli.env.scaffold:Counter"


@pytest.fixture
def quiz(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transport, "_INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(transport, "_MAX_BACKOFF_SECONDS", 0.01)
    rows = [{"question": f"Q{index}", "options": ["x", "y"], "answer": "AB"[index % 4 == 0]} for index in range(200)]
    Path("quiz.json").write_text(json.dumps(rows))
    return {"env": "mcqa", "tasks": "quiz.json", "model": "m", "out": "run"}


def generate_option_a(messages):
    return r"\boxed{A}"


def make_fixed_response_fault(status, text="", **options):
    async def inject_fault(request):
        return web.Response(status=status, text=text, **options)

    return inject_fault


def read_episode_keys(run_directory="run"):
    return sorted(
        (int(episode["task_id"]), episode["sample"]) for episode in read_lines(f"{run_directory}/episodes.jsonl")
    )


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_summary_reports_reward_statistics_and_token_counts(quiz, api):
    completions = iter([r"\boxed{A}", r"\boxed{B}", "cut", r"\boxed{A}"] * 8)
    with serve_mock_endpoint(lambda _: next(completions)) as endpoint:
        summary = rollforge.evaluate(
            **quiz, base_url=endpoint.url, api=api, limit=8, samples=4, concurrency=1, temperature=0.5
        )
    assert (summary["episodes"], summary["tasks"], summary["failed"]) == (32, 8, 0)
    assert summary["mean_reward"] == (6 * 0.5 + 2 * 0.25) / 8
    assert summary["interval"] == pytest.approx([0.3407, 0.5343], abs=1e-4)
    assert (summary["pass_at_k"]["1"], summary["pass_at_k"]["4"], summary["cons_at_k"]["4"]) == (0.4375, 1, 0.75)
    assert (summary["cut_share"], summary["unparsed_share"]) == (0.25, 0.25)
    assert (summary["prompt_tokens"], summary["sampled_tokens"]) == (32 * 7, 32 * 3)
    assert (endpoint.requests[0]["temperature"], endpoint.requests[0]["authorization"]) == (0.5, None)


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_tool_episode_is_evaluated_and_rescored(quiz, api):
    def complete_with_tools(messages):
        if len(messages) == 1:
            return [("add", "{broken"), ("add", {"amount": 40})]
        return "Done."

    with serve_mock_endpoint(complete_with_tools) as endpoint:
        summary = rollforge.evaluate(env=COUNTER, model="m", base_url=endpoint.url, api=api, out="run", concurrency=1)
    assert (summary["mean_reward"], summary["mean_turns"]) == (0.1, 2)
    *_, broken, added = endpoint.requests[1]["messages" if api == "chat" else "input"]
    assert "JSON object" in str(broken)
    assert (added.get("tool_call_id") or added["call_id"], added.get("content") or added["output"]) == ("id1", "40")
    assert "How much to add" in json.dumps(endpoint.requests[0]["tools"])
    assert rollforge.score("run", env=COUNTER)["mean_reward"] == 0.1
    assert rollforge.score("run", env=lambda reply, task: reply == "Done.")["mean_reward"] == 1


def test_all_episodes_are_scored_when_30_percent_of_requests_fail(quiz):
    rng = random.Random(0)

    async def inject_fault(request):
        fault_type = rng.choice([429, 500, 503, "drop", "hang", "garbage"]) if rng.random() < 0.3 else None
        if fault_type == "drop":
            request.transport.abort()
        if fault_type in ("drop", "hang"):
            await asyncio.sleep(60)
        return fault_type and web.Response(status=200 if fault_type == "garbage" else fault_type, text="<html>")

    with serve_mock_endpoint(generate_option_a, inject_fault) as endpoint:
        summary = rollforge.evaluate(**quiz, base_url=endpoint.url, samples=3, request_timeout=1, concurrency=64)
    assert (summary["episodes"], summary["failed"], summary["mean_reward"]) == (600, 0, 0.75)
    assert len(endpoint.requests) > 780
    assert read_episode_keys() == [(task, sample) for task in range(200) for sample in range(3)]


def test_retry_waits_for_retry_after_header(quiz):
    times = []

    async def inject_fault(request):
        times.append(time.monotonic())
        return web.Response(status=429, headers={"Retry-After": "1"}) if len(times) == 1 else None

    with serve_mock_endpoint(generate_option_a, inject_fault) as endpoint:
        rollforge.evaluate(**quiz, base_url=endpoint.url, limit=1)
    assert times[1] - times[0] >= 1


@pytest.mark.parametrize(
    ("status", "text", "message"),
    [
        (401, f"Incorrect API key: {KEY}", r"refused the key \(HTTP 401: Incorrect API key: \[key\]"),
        (404, "The model `m` does not exist.", "does not exist.*Check the model's name"),
        (400, "Invalid model name passed", "Invalid model name"),
        (429, '{"code": "insufficient_quota"}', "insufficient_quota"),
        (307, "", "HTTP 307"),
    ],
)
def test_invalid_key_or_model_fails_without_retries(quiz, monkeypatch, status, text, message):
    monkeypatch.setenv("MY_KEY", KEY)
    with (
        serve_mock_endpoint(generate_option_a, make_fixed_response_fault(status, text)) as endpoint,
        pytest.raises(InputError, match=message),
    ):
        rollforge.evaluate(**quiz, base_url=endpoint.url, api_key_env="MY_KEY", concurrency=4)
    assert len(endpoint.requests) <= 4
    with serve_mock_endpoint(generate_option_a) as endpoint:  # the same run directory accepts the corrected settings
        assert rollforge.evaluate(**quiz | {"model": "right"}, base_url=endpoint.url)["episodes"] == 200


def test_unreachable_or_always_failing_server_fails_run(quiz):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="cannot be reached"):
            rollforge.evaluate(**quiz, base_url=f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
    with (
        serve_mock_endpoint(generate_option_a, make_fixed_response_fault(500)) as endpoint,
        pytest.raises(RollforgeError, match="All 5 episodes failed"),
    ):
        rollforge.evaluate(**quiz, base_url=endpoint.url, limit=5)


def test_failed_episodes_are_retried_on_resume_and_api_key_is_redacted(quiz, monkeypatch, capsys):
    monkeypatch.setenv("MY_KEY", KEY)

    async def inject_fault(request):
        return web.Response(status=400, text=f"too long for {KEY}") if "Q4\\n" in await request.text() else None

    with serve_mock_endpoint(generate_option_a, inject_fault) as endpoint:
        first = rollforge.evaluate(**quiz, base_url=endpoint.url, api_key_env="MY_KEY", limit=8)
    assert endpoint.requests[0]["authorization"] == f"Bearer {KEY}"
    assert (first["episodes"], first["failed"], first["mean_reward"]) == (7, 1, 6 / 7)
    with serve_mock_endpoint(generate_option_a) as endpoint:
        second = rollforge.evaluate(**quiz, base_url=endpoint.url, limit=10)
    assert (second["episodes"], second["failed"], len(endpoint.requests)) == (10, 0, 3)
    assert read_episode_keys() == [(task, 0) for task in range(10)]
    assert "too long" in read_lines("run/superseded/episodes.jsonl")[0]["error"]
    stored_text = "".join(path.read_text() for path in Path("run").rglob("*") if path.is_file())
    assert KEY not in stored_text + str(capsys.readouterr())
    for overrides, expected_message in [
        ({"model": "other"}, "model was"),
        ({"limit": 5}, "can only grow"),
        ({"temperature": 0}, "temperature"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            rollforge.evaluate(**quiz | {"limit": 10} | overrides, base_url=endpoint.url)


def test_api_key_is_sent_only_to_configured_endpoint(quiz, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serve_mock_endpoint(generate_option_a) as policy, serve_mock_endpoint(lambda _: "[[A=B]]") as judge:
        rollforge.evaluate(**quiz, base_url=policy.url, limit=1)
        arguments = {"model": "j", "base_url": judge.url}
        rollforge.evaluate(
            env="judge", env_args=arguments, model="m", base_url=policy.url, api_key_env="OPENAI_API_KEY"
        )
    assert [request["authorization"] for request in policy.requests + judge.requests] == [
        None,
        f"Bearer {KEY}",
        None,
        None,
    ]
    for settings in ({"base_url": f"http://me:{KEY}@127.0.0.1/v1"}, {"base_url": policy.url, "api_key_env": KEY}):
        with pytest.raises(InputError, match=r"base_url|api_key_env") as caught:
            rollforge.evaluate(**quiz, **settings)
        assert KEY not in str(caught.value)


def test_resume_after_sigkill_stores_each_episode_once_without_importing_torch(quiz):
    async def delay_response(request):
        await asyncio.sleep(0.02)

    script = "import sys; from rollforge.cli.main import main; main(sys.argv[1:]);"
    script += "assert not {'torch', 'transformers'} & set(sys.modules)"
    with serve_mock_endpoint(generate_option_a, delay_response) as endpoint:
        command = [
            sys.executable,
            "-c",
            script,
            "eval",
            *format_flags(quiz | {"base_url": endpoint.url, "concurrency": 4}),
            "--json",
        ]
        with subprocess.Popen(command) as process:
            while process.poll() is None and len(endpoint.requests) < 60:
                time.sleep(0.005)
            process.kill()
        with Path("run/episodes.jsonl").open("a") as episodes_file:
            episodes_file.write('{"task_id": "half a li')
        summary = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert (summary["episodes"], summary["mean_reward"]) == (200, 0.75)
    assert read_episode_keys() == [(task, 0) for task in range(200)]
    assert len(endpoint.requests) <= 204


def test_compare_reports_difference_after_rescoring(quiz):
    with serve_mock_endpoint(lambda _: "Answer: A") as endpoint:
        assert rollforge.evaluate(**quiz, base_url=endpoint.url, limit=8)["mean_reward"] == 0
    before = Path("run/episodes.jsonl").read_bytes()
    Path("quiz.json").unlink()
    lenient = rollforge.score("run", env="mcqa", env_args={"grading_mode": "lenient_answer_colon"}, out="lenient")
    assert (lenient["episodes"], lenient["mean_reward"], lenient["sampled_tokens"]) == (8, 0.75, 24)
    assert Path("run/episodes.jsonl").read_bytes() == before
    result = rollforge.compare("run", "lenient")
    assert (result["tasks"], result["difference"]) == (8, 0.75)
    assert result["interval"] == pytest.approx([0.363, 1.137], abs=1e-3)
    assert {task["task_id"] for task in result["changed"]} == set("123567")
    assert result["settings_differ"] == {"env_args": [{}, {"grading_mode": "lenient_answer_colon"}]}
    with pytest.raises(InputError, match="already contains a run"):
        rollforge.score("run", env="mcqa", out="run")


def test_compare_pairs_tasks_by_row_content(quiz):
    rows = json.loads(Path("quiz.json").read_text())
    with serve_mock_endpoint(generate_option_a) as endpoint:
        for out, tasks in [("first", rows[:6]), ("second", rows[8:1:-1]), ("other", rows[50:52])]:
            rollforge.evaluate(**quiz | {"out": out, "tasks": tasks}, base_url=endpoint.url)
    result = rollforge.compare("first", "second")
    assert (result["tasks"], result["only_in_first"], result["only_in_second"], result["changed"]) == (4, 2, 3, [])
    with pytest.raises(InputError, match="no scored task in common"):
        rollforge.compare("first", "other")


GPQA = {"Question": "q", "Correct Answer": "yes ", **{f"Incorrect Answer {n}": f"no{n}" for n in (1, 2, 3)}}
RECIPE_ROWS = {
    "gsm8k": ({"question": "q", "answer": "2 + 2 = <<2+2=4>>4\n#### 1,004"}, "1004"),
    "math-500": ({"problem": "q", "solution": "...", "answer": r"\frac{1}{2}", "level": 2, "unique_id": "t/1"}, "0.5"),
    "aime": ({"id": 60, "problem": "q", "solution": "...", "answer": "025", "year": "2024"}, "25"),
    "gpqa": (GPQA, None),
    "mmlu": ({"question": "q", "subject": "s", "choices": ["2", "0", "yes", "1"], "answer": 2}, None),
    "mmlu-pro": (
        {"question_id": 7, "question": "q", "options": [*"abcdefghi", "yes"], "answer": "J", "answer_index": 9},
        None,
    ),
}


@pytest.mark.parametrize("recipe", RECIPE_ROWS)
def test_each_recipe_reads_its_dataset_schema(quiz, recipe):
    row, answer = RECIPE_ROWS[recipe]

    def generate_correct_answer(messages):
        return rf"\boxed{{{answer or messages[0]['content'].partition('. yes')[0][-1]}}}"

    with serve_mock_endpoint(generate_correct_answer) as endpoint:
        assert rollforge.evaluate(recipe, model="m", base_url=endpoint.url, tasks=[row])["mean_reward"] == 1


def test_gpqa_options_are_shuffled_by_seed(quiz):
    rows = [GPQA | {"Question": f"q{index}"} for index in range(200)]
    with serve_mock_endpoint(generate_option_a) as endpoint:
        means = [
            rollforge.evaluate("gpqa", model="m", base_url=endpoint.url, tasks=rows, samples=1, seed=seed, out=f"r{n}")[
                "mean_reward"
            ]
            for n, seed in enumerate((0, 0, 1))
        ]
    assert means[0] == means[1] != means[2]
    assert 0.15 < means[0] < 0.35


def test_changed_reward_or_server_does_not_reuse_stored_score(quiz):
    settings = {"env": "reward.py:reward", "tasks": [{"prompt": "?"}], "model": "m"}
    with serve_mock_endpoint(generate_option_a) as first, serve_mock_endpoint(lambda _: "no") as second:
        for body, url, expected in [("1", first.url, 1), ("len(reply)", first.url, 9), ("len(reply)", second.url, 2)]:
            Path("reward.py").write_text(f"def reward(reply, task):\n    return {body}\n")
            assert rollforge.evaluate(**settings, base_url=url)["mean_reward"] == expected


def test_server_outage_fails_run_and_preserves_scored_episodes(quiz):
    async def inject_fault(request):
        return web.Response(status=502) if len(endpoint.requests) > 10 else None

    with (
        serve_mock_endpoint(generate_option_a, inject_fault) as endpoint,
        pytest.raises(RollforgeError, match="has stopped answering"),
    ):
        rollforge.evaluate(**quiz, base_url=endpoint.url)
    assert sum(episode["reward"] is not None for episode in read_lines("run/episodes.jsonl")) == 10


def test_context_overflow_after_first_turn_truncates_episode(quiz):
    async def inject_fault(request):
        error = {"message": "It exceeds the context window of this model.", "type": "invalid_request_error"}
        return web.json_response({"error": error}, status=400) if len((await request.json())["messages"]) > 1 else None

    with serve_mock_endpoint(lambda _: "0", inject_fault) as endpoint:
        summary = rollforge.evaluate(env="guess_number", model="m", base_url=endpoint.url, limit=2)
    assert (summary["episodes"], summary["cut_share"]) == (2, 1)
