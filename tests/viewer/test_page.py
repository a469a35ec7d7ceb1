"""The viewer's page in Chromium."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect
from support.mock_endpoint import serve_mock_endpoint
from support.offline_datasets import FAST_TRAINING_SETTINGS, Slider, make_slider_dataset
from support.tiny_models import read_lines
from support.viewer_page import ROWS, get_drawn_points, get_point_position
from support.viewer_runs import CHROMIUM, add_steps, create_run_directory, make_episode, start_viewer

import rollforge
from rollforge.cli.main import main
from rollforge.runs.directory import EPISODES, EVAL_EPISODES, EVAL_METRICS, METRICS, RunDirectory
from rollforge.types import TokenSequence

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

MARKUP = '</script><img src=x onerror="window.ran=1"><script>window.ran=1</script><!--'


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs")
    add_steps(create_run_directory(path / "fast", lr=1e-3), range(1, 11), cut_share=0.9, reward=0.9, brand_new=3)
    slow = add_steps(create_run_directory(path / "slow"), range(1, 21))
    call = {"id": "call-9", "type": "function", "function": {"name": "lookup", "arguments": {"city": "Zürich"}}}
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call-9", "name": "lookup", "content": "Rain"},
        {"role": "assistant", "content": "Wet."},
    ]
    failed = make_episode(21, 0, 1, "weather", reward=None, error="Traceback:\n  line 3\nKeyError: 'town'")
    slow.append_records(
        EPISODES, [make_episode(21, 0, 0, "weather", messages=messages, turns=2, stop_reason="turns"), failed]
    )
    slow.append_records(EVAL_EPISODES, [make_episode(step, reply=f"Held out at {step}") for step in (0, 20)])
    slow.append_records(EVAL_METRICS, [{"step": 0, "eval_reward": 0.4}, {"step": 20, "eval_reward": 0.6}])
    return path


@pytest.fixture(scope="module")
def viewer(runs_directory):
    with start_viewer(runs_directory) as running:
        yield running


@pytest.fixture(params=["served", "exported"])
def url(request, runs_directory, tmp_path):
    if request.param == "served":
        return request.getfixturevalue("viewer").url
    assert main(["view", str(runs_directory), "--export", str(tmp_path / "report.html")]) == 0
    return (tmp_path / "report.html").as_uri()


def test_curves_are_overlaid_and_a_point_opens_its_episodes(page, url):
    page.goto(url)
    assert get_drawn_points(page, "reward") == {
        "fast, training": [[step, 0.9] for step in range(1, 11)],
        "slow, training": [[step, step / 100] for step in range(1, 21)],
        "slow, held out": [[0, 0.4], [20, 0.6]],
    }
    titles = page.locator("figcaption b").all_inner_texts()
    assert titles[:7] == ["Reward", "Loss", "Entropy", "KL", "Length", "Sampler-learner gap", "Time per phase"]
    assert "brand_new" in titles
    expect(page.locator(".finding")).to_have_text([re.compile("Most completions are truncated.*fast.*max_new_tokens")])

    page.mouse.move(*get_point_position(page, "reward", 7, 0.07))
    expect(page.locator("#tip .nearest")).to_have_text("slow, training0.07")
    page.mouse.click(*get_point_position(page, "reward", 7, 0.07))
    expect(page.locator(f"{ROWS} .reply")).to_have_text(
        [f"Reply 7.{group}.{sample}" for group in range(2) for sample in range(4)]
    )
    expect(page.locator("[name=run]")).to_have_value("slow")
    page.locator(ROWS).nth(5).click()
    expect(page.locator(".sample .text")).to_have_text([f"Reply 7.1.{sample}" for sample in range(4)])
    expect(page.locator(".sample.chosen header")).to_contain_text("reward 0advantage -0.5")
    assert len({card.bounding_box()["y"] for card in page.locator(".sample").all()}) == 1

    page.go_back()
    page.mouse.click(*get_point_position(page, "reward", 20, 0.6))
    expect(page.locator(f"{ROWS} .reply")).to_have_text(["Held out at 20"])
    page.get_by_role("tab", name="Results and settings").click()
    expect(page.locator(".differs")).to_have_text(["lr0.0015e-06"])


def test_filters_select_matching_episodes(page, url):
    page.goto(f"{url}#tab=episodes&run=slow")
    for filters, count, first in [
        ({"first_step": "3", "last_step": "4", "least_reward": "0.5"}, 8, "Reply 4.1.3"),
        ({"most_reward": "0", "task": "task-2"}, 16, "Reply 17.0.1"),
        ({"text": "REPLY 12.1"}, 4, "Reply 12.1.3"),
        ({"outcome": "failed"}, 1, "KeyError: 'town'"),
        ({"text": "line 3"}, 1, "KeyError: 'town'"),
        ({"outcome": "cut", "text": "zÜrich"}, 1, "lookup Zürich | Wet."),
        ({"text": "call-9"}, 0, ""),
    ]:
        page.get_by_role("button", name="Clear").click()
        for name, value in filters.items():
            (page.select_option if name == "outcome" else page.fill)(f"[name={name}]", value)
        expect(page.locator("#searched")).to_have_text(re.compile(f"^{count or 'No'} episode"))
        expect(page.locator(ROWS)).to_have_count(count)
        expect(page.locator("#list tbody")).to_contain_text(first)

    page.get_by_role("button", name="Clear").click()
    expect(page.locator(".sample .call")).to_have_text('lookup({"city":"Zürich"})')
    expect(page.locator(".sample .message.tool")).to_contain_text("Rain")
    expect(page.locator(".sample .error")).to_contain_text("line 3")


def test_following_task_plots_its_reward_across_steps(page, viewer):
    page.goto(f"{viewer.url}#tab=episodes&run=slow&first_step=3&last_step=3&order=oldest")
    page.get_by_role("button", name="Follow this task").click()
    expect(page.locator("#trail canvas")).to_be_visible()
    expect(page.locator(ROWS)).to_have_count(32)
    curve = page.evaluate("app.tabs.episodes.taskChart.lines[0].curve")
    assert curve == {"steps": [2, 3, 7, 8, 12, 13, 17, 18], "values": [0.5] * 8, "lows": [0] * 8, "highs": [1] * 8}
    area = page.locator("#trail .u-over")
    area.click(position={"x": area.bounding_box()["width"] * 12 / 20, "y": 20})
    expect(page.locator(".sample .text")).to_have_text([f"Reply 12.1.{sample}" for sample in range(4)])
    page.locator("#scroller").press("ArrowDown")
    expect(page.locator(".sample.chosen .text")).to_have_text("Reply 12.1.1")
    assert "fast: Most completions are truncated. 90% of" in viewer.stderr_text


def test_page_updates_when_runs_grow_rewind_or_appear(page, tmp_path):
    run = add_steps(create_run_directory(tmp_path / "first"), [1, 2])
    checkpoint = run.get_log_lengths()
    add_steps(run, [3], reply="Lost")
    for log in (METRICS, EPISODES):
        with (run.path / log).open("ab") as file:
            file.write(b'{"step": 4, "rew')
    with start_viewer(tmp_path) as viewer:
        page.goto(f"{viewer.url}#tab=episodes")
        expect(page.locator("#searched")).to_have_text("24 episodes.")
        expect(page.locator(".finding")).to_have_class("finding calm muted")
        run.rewind_logs(checkpoint)
        add_steps(run, [3, 4], reply="Again", cut_share=1, loss=0.5)
        create_run_directory(tmp_path / "sft", algo="sft").append_records(METRICS, [{"step": 1, "loss": 2.5}])
        expect(page.locator("#searched")).to_have_text("32 episodes.")
        expect(page.locator("#list")).not_to_contain_text("Lost")
        expect(page.locator(".finding")).to_contain_text("Most completions are truncated")
        page.select_option("[name=run]", "sft")
        expect(page.locator("#searched")).to_have_text("This run has no episodes.")
        page.get_by_role("tab", name="Curves").click()
        assert get_drawn_points(page, "loss") == {
            "first": [[1, 0.01], [2, 0.01], [3, 0.5], [4, 0.5]],
            "sft": [[1, 2.5]],
        }


def test_long_run_is_downsampled_zoomable_and_paginated(page, tmp_path):
    run = create_run_directory(tmp_path)
    run.append_records(METRICS, [{"step": step, "reward": step % 2} for step in range(1, 5001)])
    run.append_records(EPISODES, [make_episode(step) for step in range(1, 5001)])
    with start_viewer(tmp_path) as viewer:
        page.goto(viewer.url)
        assert {value for _, value in get_drawn_points(page, "reward")["reward"]} == {0.5}
        page.mouse.move(*get_point_position(page, "reward", 2000, 0.5))
        page.mouse.down()
        page.mouse.move(*get_point_position(page, "reward", 2400, 0.5), steps=3)
        page.mouse.up()
        expect(page.locator("#unzoom")).to_be_visible()
        assert [2201, 1] in get_drawn_points(page, "reward")["reward"]
        page.get_by_role("tab", name="Episodes").click()
        expect(page.locator("#searched")).to_contain_text("The first")
        row_count = page.locator(ROWS).count()
        page.locator(ROWS).last.scroll_into_view_if_needed()
        expect(page.locator(ROWS).nth(row_count).locator("td").first).to_have_text(f"{5000 - row_count:,}")


def test_large_log_is_refined_until_spike_is_drawn(page, tmp_path):
    lines = ({"step": step, "q": 99 * (step == 1234), "note": "-" * 1000} for step in range(1, 3001))
    create_run_directory(tmp_path).append_records(METRICS, lines)
    with start_viewer(tmp_path) as viewer:
        with page.expect_response(re.compile(r"api/run\?")) as first:
            page.goto(viewer.url)
        assert first.value.json()["share_read"] < 1
        expect(page.locator("#status")).to_have_text("Live")
        assert [1233, 99 / 8] in get_drawn_points(page, "q")["q"]


def test_keyboard_focus_is_preserved_on_rerender(page, viewer):
    page.goto(f"{viewer.url}#tab=episodes&run=slow")
    page.get_by_role("button", name="Log-probs").press("Enter")
    expect(page.locator(".tokens.logprob").first).to_be_visible()
    expect(page.get_by_role("button", name="Log-probs")).to_be_focused()
    checkbox = page.locator("#runs li", has_text="fast").get_by_role("checkbox")
    checkbox.press("Space")
    expect(page.locator(".finding")).to_contain_text("No findings")
    expect(checkbox).to_be_focused()


def test_completion_column_fits_narrow_viewport(page, viewer):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{viewer.url}#tab=episodes&run=slow")
    reply = page.locator(f"{ROWS} .reply").first.bounding_box()
    assert reply["width"] > 100
    assert reply["x"] + reply["width"] <= page.evaluate("document.documentElement.scrollWidth") == 390


def test_huge_episode_is_collapsed_searchable_and_grouped_with_distant_sample(page, tmp_path):
    (run := RunDirectory(tmp_path)).write_metadata({"samples": 2}, {})
    turns = [{"role": role, "content": "Go on."} for _ in range(500) for role in ("user", "assistant")]
    run.append_records(EPISODES, [make_episode(0, sample=0, messages=turns, turns=500)])
    run.append_records(EPISODES, [make_episode(0, 1, task="other", reply="-" * 5_000_000)])
    run.append_records(
        EPISODES, [make_episode(0, 2, task="long", reply="hay " * 100_000 + "needle" + " hay" * 100_000)]
    )
    run.append_records(EPISODES, [make_episode(0, sample=1)])
    with start_viewer(tmp_path) as viewer:
        page.goto(viewer.url)
        expect(page.locator(".sample")).to_have_count(2)
        page.get_by_role("button", name="940 more messages").click()
        expect(page.locator(".sample").first.locator(".message")).to_have_count(180)
        page.fill("[name=text]", "NEEDLE")
        expect(page.locator("mark")).to_have_text("needle")
        assert len(page.locator("#group").inner_text()) < 7000


def test_logged_markup_is_rendered_as_text(page, tmp_path):
    name = "<img src=x onerror=ran=1>"
    run = add_steps(
        create_run_directory(tmp_path / "runs" / name, max_new_tokens=MARKUP), [1], cut_share=1, **{MARKUP: 1}
    )
    run.append_records(METRICS, [{"step": 2, "__proto__": 1, "constructor": 2}])
    call = {"function": {"name": MARKUP, "arguments": {MARKUP: MARKUP}}}
    messages = [{"role": MARKUP, "content": {"innerHTML": MARKUP}}, {"role": "assistant", "tool_calls": [call]}]
    messages[1] |= {"content": f"{MARKUP}\x1b[31m\u202e", MARKUP: MARKUP}
    texts = {"task": MARKUP, "error": MARKUP, "answer": MARKUP, "env": MARKUP, "rewards": {MARKUP: 1}}
    run.append_records(EPISODES, [make_episode(2, messages=messages, **texts)])
    run.write_json("summary.json", {MARKUP: MARKUP})
    assert main(["view", str(run.path), "--export", str(tmp_path / "report.html")]) == 0
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#runs .name")).to_have_text(name)
    for tab, part in [("Curves", "#panels"), ("Results and settings", "#details"), ("Episodes", "#list")]:
        page.get_by_role("tab", name=tab).click()
        expect(page.locator(part)).to_contain_text(MARKUP)
    expect(page.locator(".sample .text:not(.aside)")).to_have_text(MARKUP + r"\x1b[31m\u202e")
    page.get_by_role("button", name="Follow this task").click()
    expect(page.locator("#trail")).to_contain_text(MARKUP)
    assert (page.locator("img").count(), page.locator("script").count(), page.evaluate("window.ran")) == (0, 2, None)


def test_tokens_are_colored_by_logprob_and_shown_as_ids_without_tokenizer(page, tmp_path):
    sequence = TokenSequence([11, 12, 13, 14], [0, 1, 1, 0], [0.0, -0.01, -5.0, 0.0], [-1, 0, 0, -1])
    create_run_directory(tmp_path).append_records(EPISODES, [make_episode(sequences=[sequence], advantage=1.0)])
    assert main(["view", str(tmp_path), "--export", str(tmp_path / "report.html")]) == 0
    page.goto(f"{(tmp_path / 'report.html').as_uri()}#tab=episodes")

    def get_token_opacities(mode):
        page.get_by_role("button", name=mode).click()
        expect(page.locator(".token")).to_have_text(["11", "12", "13", "14"])
        colors = page.locator(".token").evaluate_all("(all) => all.map((t) => getComputedStyle(t).backgroundColor)")
        return [float(re.findall(r"[\d.]+", color)[3]) for color in colors]

    prompt_opacity, likely, unlikely, _ = get_token_opacities("Trained tokens")
    assert prompt_opacity == 0 < likely == unlikely
    prompt_opacity, likely, unlikely, _ = get_token_opacities("Log-probs")
    assert prompt_opacity == 0 < likely < unlikely / 4
    page.locator(".token").nth(2).hover()
    expect(page.locator("#tip")).to_contain_text("id 13trained, log-prob -5, probability 0.00674")


def test_page_shows_real_training_evaluation_and_control_runs(page, job):
    def reward(reply, task):
        return float(task["answer"] == reply)

    def run_evaluation():
        with serve_mock_endpoint(lambda messages: "2") as server:
            rollforge.evaluate(
                model="m", base_url=server.url, env=reward, tasks="tasks.jsonl", samples=3, out="runs/eval"
            )

    rollforge.train(**job | {"out": "runs/grpo", "steps": 2, "quiet": True})
    with ThreadPoolExecutor() as threads:  # the browser's driver has this thread's event loop
        threads.submit(run_evaluation).result()
    control = rollforge.train(
        algo="iql",
        data=make_slider_dataset(5),
        env=Slider,
        out="runs/iql",
        steps=20,
        eval_samples=3,
        **FAST_TRAINING_SETTINGS,
    )
    with start_viewer("runs") as viewer:
        page.goto(f"{viewer.url}#tab=episodes&run=grpo&order=oldest")
        page.get_by_role("button", name="Trained tokens").click()
        page.locator(".sample.chosen .unfold").click()
        stored = read_lines("runs/grpo/episodes.jsonl")[0]
        prompt_tokens = page.locator(".sample.chosen .token:not(.on)").all_text_contents()
        assert "".join(prompt_tokens) == f"<|user|>{stored['messages'][0]['content']}<|end|>↵\n<|assistant|>"
        expect(page.locator(".sample.chosen .token.on")).to_have_count(stored["sampled_tokens"])

        page.select_option("[name=run]", "eval")
        page.fill("[name=least_reward]", "1")
        expect(page.locator(f"{ROWS} .question")).to_have_text(["What is 1 and 1?"] * 3)
        expect(page.locator(".sample .body")).to_contain_text(["has no token ids"] * 3)
        page.get_by_role("tab", name="Results and settings").click()
        expect(page.locator("#details tr", has_text="mean_reward").locator("td").first).to_have_text("0.25")

        page.locator("#runs li", has_text="iql").get_by_role("button", name="only").click()
        page.get_by_role("tab", name="Curves").click()
        expect(page.locator("[data-metric=entropy]")).to_have_count(0)
        logged = read_lines("runs/iql/metrics.jsonl")
        assert get_drawn_points(page, "q")["q"] == [
            [line["step"], pytest.approx(line["q"], rel=1e-5)] for line in logged
        ]
        (_, _), (step, mean_return) = get_drawn_points(page, "eval_reward")["held out"]
        assert mean_return == pytest.approx(control["eval_after"], rel=1e-5)
        page.mouse.click(*get_point_position(page, "q", step, logged[-1]["q"]))
        expect(page.locator("[name=first_step]")).to_have_value("20")
        expect(page.locator("#list th")).to_contain_text(["Return", "Length"])
        expect(page.locator(f"{ROWS} .reply")).to_have_text(["truncated"] * 3)
