"""Tests that the page displays search matches, small values and errors from the run's files, and no secrets."""

import io
import os
import re

import pytest
from PIL import Image
from playwright.sync_api import expect
from support.viewer_page import ROWS, export_report, get_axes, get_plot_area, get_point_position, zoom_to_steps
from support.viewer_runs import CHROMIUM, add_steps, create_run_directory, make_episode, start_viewer

from rollforge.images.references import store_image
from rollforge.runs.directory import EPISODES, EVAL_METRICS, METRICS
from rollforge.types import TokenSequence

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture
def open_report(page, tmp_path):
    """Return a function that exports the run in `tmp_path`, and opens the report at a URL fragment."""
    return lambda fragment="": page.goto(f"{export_report(tmp_path, tmp_path / 'report.html')}#{fragment}")


def test_axes_have_distinct_labels_for_any_magnitude_and_variation(page, tmp_path, open_report):
    curves = {
        f"offset {offset}, increment {increment}": [offset * (1 + increment * (step % 3)) for step in range(12)]
        for offset in (1, -1, 3e-7, 1e-30, 1e-200, 7e9, -1e40)
        for increment in (0, 3e-16, 1e-9, 1e-7, 1)
    }
    curves["zero"] = [0] * 12
    curves["spike"] = [1e30] + [1e-3] * 11
    lines = [{"step": step + 1} | {name: values[step] for name, values in curves.items()} for step in range(12)]
    create_run_directory(tmp_path).append_records(METRICS, lines)
    open_report()
    zoom_to_steps(page, get_plot_area(page, "zero"), 4, 9)
    page.locator("#smoothing").fill("0.9")
    expect(page).to_have_url(re.compile("smoothing"))
    for name, values in curves.items():
        axes = get_axes(get_plot_area(page, name))
        low, high = axes["values"]
        assert low <= min(values[3:9]) <= max(values[3:9]) <= high, name
        ticks = [float(label.replace(",", "")) for label in axes["labels"]]
        assert len(set(ticks)) == len(ticks) >= 2, name
        assert [tick for tick in ticks if not low - (high - low) / 1000 <= tick <= high + (high - low) / 1000] == []


@pytest.fixture(scope="module", params=["served", "exported"])
def search_url(request, tmp_path_factory):
    def make_call(arguments):
        call = {"id": "c", "type": "function", "function": {"name": "run", "arguments": arguments}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    filler = [{"role": role, "content": "Next."} for _ in range(100) for role in ("assistant", "user")]
    lines = "line\n" * 300
    messages_by_task = {
        "flags": [make_call({"dry_run": False, "cwd": None, "limits": {"memory_gib": 2.0}})],
        "code": [make_call({"source": 'print("a\\b")\n' + "pass\n" * 30, "seed": 2**63 + 1})],
        "late": [*filler, {"role": "assistant", "content": "Walrus."}, *filler],
        "last": [*filler[:40], {"role": "assistant", "content": "Gannet."}],
        "tall": [{"role": "assistant", "content": f"{lines}Heron.{lines * 20}Heron again.{lines * 20}"}],
        "prompt": [{"role": "system", "content": f"{lines}Otter."}, {"role": "assistant", "content": "Yes."}],
        "named": [{"role": "assistant", "name": "planner", "content": "Yes."}],
    }
    run = create_run_directory(tmp_path_factory.mktemp("search"), group_size=1)
    for group, (task, messages) in enumerate(messages_by_task.items()):
        turn_count = sum(message["role"] == "assistant" for message in messages)
        run.append_records(EPISODES, [make_episode(group=group, task=task, messages=messages, turns=turn_count)])
    if request.param == "exported":
        yield export_report(run.path, run.path / "report.html")
    else:
        with start_viewer(run.path) as viewer:
            yield viewer.url


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(
            [
                ("DRY_RUN", "flags", ["dry_run"]),
                ('print("a\\b")', "code", ['print(\\"a\\\\b\\")']),
                ("false", "flags", ["false"]),
                ("9223372036854775809", "code", ["9223372036854775809"]),
                ('false, "cwd": null', "flags", ['false,"cwd":null']),
                ('"seed":9', "code", ['"seed": 9']),
                ('run({"dry', "flags", ['run({"dry']),
                ("planner", "named", ["planner"]),
                ('memory_gib":2.0', "flags", ['memory_gib":2.0']),
            ],
            id="arguments",
        ),
        pytest.param(
            [
                ("gannet", "last", ["Gannet"]),
                ("walrus", "late", ["Walrus"]),
                ("heron", "tall", ["Heron"] * 2),
                ("otter", "prompt", ["Otter"]),
            ],
            id="collapsed",
        ),
    ],
)
def test_each_match_is_found_marked_and_in_view(page, search_url, cases):
    page.goto(f"{search_url}#tab=episodes")
    expect(page.locator(ROWS)).to_have_count(7)
    for search_text, expected_task, expected_marks in cases:
        page.fill("[name=text]", search_text)
        expect(page.locator(f"{ROWS} .task")).to_have_text([expected_task])
        expect(page.locator("mark")).to_have_text(expected_marks)
        expect(page.locator("mark").first).to_be_in_viewport()


def test_rounding_hides_no_small_value(page, tmp_path, open_report):
    run = create_run_directory(tmp_path)
    sequence = TokenSequence([5, 6], [0, 1], [0.0, -3.2e-5], [-1, 0])
    rewards = [2.0, 2.0004, 1.99997, -0.0, 1234.25, 0.1 + 0.2]
    episodes = [make_episode(sample=index, reward=reward, sequences=[sequence]) for index, reward in enumerate(rewards)]
    run.append_records(EPISODES, episodes)
    run.append_records(METRICS, [{"step": 1, "ratio": 1.0000000031}])
    open_report("tab=episodes&order=oldest")
    page.get_by_role("button", name="Log-probs").click()
    page.locator(".token.on").first.hover()
    expect(page.locator("#tip")).to_contain_text("log-prob -3.2e-5, probability 0.99997")
    expect(page.locator(f"{ROWS} td:nth-child(4)")).to_have_text(["2", "2.0004", "1.99997", "0", "1,234.3", "0.3"])
    page.get_by_role("tab", name="Curves").click()
    page.mouse.move(*get_point_position(page, "ratio", 1, 1))
    expect(page.locator("#tip .number")).to_have_text("1.000000003")


def test_named_held_out_reward_shares_the_chart_of_its_training_reward(page, tmp_path, open_report):
    run = add_steps(create_run_directory(tmp_path), [1, 2], **{"reward/format": 0.5})
    run.append_records(EVAL_METRICS, [{"step": 2, "eval_reward": 0.1, "eval_reward/format": 0.25}])
    open_report()
    expect(page.locator('[data-metric="reward/format"] .key span')).to_have_text(["training", "held out"])


def test_reward_errors_are_reported_filtered_and_shown(page, tmp_path, open_report):
    run = add_steps(create_run_directory(tmp_path), [1], reward_errors=1)
    traceback = (
        'Traceback (most recent call last):\n  File "r.py", line 2, in reward\nValueError: not a digit\nSee docs'
    )
    run.append_records(EPISODES, [make_episode(group=2, reward=0.0, reward_error=traceback)])
    open_report()
    expect(page.locator(".finding")).to_contain_text(re.compile("12% of the episodes.*ValueError: not a digit"))
    page.get_by_role("button", name="Read them").click()
    expect(page.locator(f"{ROWS} .reply")).to_have_text(["reward errorValueError: not a digit See docs"])
    expect(page.locator(".sample .error")).to_have_text(traceback)


def test_unfinished_run_without_a_recorded_error_is_not_shown_as_healthy(page, tmp_path, open_report):
    for path in add_steps(create_run_directory(tmp_path), [1, 2]).path.iterdir():
        os.utime(path, (1e9, 1e9))
    open_report()
    expect(page.locator("#findings")).to_contain_text(re.compile("Unfinished, with no recorded error: .*2001"))


def test_image_is_shown_live_and_in_report(page, tmp_path):
    buffer = io.BytesIO()
    Image.new("RGB", (37, 11), "red").save(buffer, "PNG")
    run_directory = create_run_directory(tmp_path / "run")
    run_directory.append_records(EPISODES, [make_episode(question=f"{store_image(buffer.getvalue())}What is it?")])
    with start_viewer(tmp_path) as viewer:
        for url in (viewer.url, export_report(tmp_path, tmp_path / "report.html")):
            page.goto(f"{url}#tab=episodes")
            expect(page.locator(ROWS).first).to_contain_text("[image]What is it?")
            page.locator(ROWS).first.click()
            expect(page.locator(".prompt img")).to_have_js_property("naturalWidth", 37)
