"""Tests the page in Chromium on real training runs: a language model that calls tools, and a control policy."""

import json
import math
import re

import pytest
import torch
from playwright.sync_api import expect
from support.offline_datasets import FAST_TRAINING_SETTINGS, Slider, make_slider_dataset
from support.tiny_models import make_byte_tokenizer, make_tiny_network, read_lines
from support.viewer_page import (
    ROWS,
    export_report,
    get_axes,
    get_drawn_points,
    get_plot_area,
    get_point_position,
    select_only_run,
    zoom_to_steps,
)
from support.viewer_runs import CHROMIUM, start_viewer

import rollforge

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

STEP_COUNT = 20
CONTROL_STEP_COUNT = 200


class Lamp:
    def __init__(self, task):
        self.is_enabled = False

    @staticmethod
    def tasks(split):
        rooms = ["hall", "study", "cellar"] if split == "train" else ["attic", "porch"]
        return [{"prompt": f"Light the {room}."} for room in rooms]

    def switch(self, enabled: bool) -> str:
        """Switches the lamp."""
        self.is_enabled = enabled
        return "Lit." if enabled else "Dark."

    def reward(self, reply):
        return {"lit": float(self.is_enabled), "brief": -1e-5 * len(reply)}


def save_tool_calling_model(directory):
    """Save a tiny model that samples from five tokens, two of which are complete tool calls."""
    calls = [
        f"<tool_call>{json.dumps({'name': 'switch', 'arguments': {'enabled': enabled}})}</tool_call>"
        for enabled in (True, False)
    ]
    tokenizer = make_byte_tokenizer(added=calls)
    probabilities = {"<|end|>": 0.5, calls[0]: 0.12, calls[1]: 0.18, "o": 0.1, "k": 0.1}
    network = make_tiny_network(tie_word_embeddings=False)
    with torch.no_grad():
        # One large feature dominates every hidden state, so its column of the output layer sets the logits.
        network.model.embed_tokens.weight[:, 0] = 100
        network.model.norm.weight[0] = 1 / math.sqrt(network.config.hidden_size)
        network.lm_head.weight[:, 0] = -30
        for token, probability in probabilities.items():
            network.lm_head.weight[tokenizer.convert_tokens_to_ids(token), 0] = math.log(probability)
    network.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    rollforge.train(
        model=save_tool_calling_model(tmp_path_factory.mktemp("model")),
        env=Lamp,
        out=directory / "lamp",
        steps=STEP_COUNT,
        eval_every=5,
        eval_samples=2,
        eval_temperature=1,
        lr=3e-3,
        prompts_per_step=2,
        group_size=4,
        max_new_tokens=6,
        max_turns=3,
        device="cpu",
        quiet=True,
    )
    rollforge.train(
        algo="iql",
        data=make_slider_dataset(5),
        env=Slider,
        out=directory / "slider",
        steps=CONTROL_STEP_COUNT,
        log_every=10,
        eval_every=100,
        eval_samples=3,
        **FAST_TRAINING_SETTINGS,
    )
    return directory


@pytest.fixture(scope="module", params=["served", "exported"])
def url(request, runs_directory, tmp_path_factory):
    if request.param == "exported":
        yield export_report(runs_directory, tmp_path_factory.mktemp("report") / "report.html")
    else:
        with start_viewer(runs_directory) as viewer:
            yield viewer.url


def read_curves(run_directory):
    """Return the [step, value] pairs of each metric in a run's files."""
    curves = {}
    for line in read_lines(run_directory / "metrics.jsonl") + read_lines(run_directory / "eval_metrics.jsonl"):
        for name in line.keys() - {"step"}:
            curves.setdefault(name, []).append([line["step"], line[name]])
    return curves


@pytest.mark.parametrize(("run_name", "first_step", "last_step"), [("lamp", 13, 20), ("slider", 130, 200)])
def test_every_logged_metric_is_drawn_and_zoomed(page, url, runs_directory, run_name, first_step, last_step):
    page.goto(url)
    select_only_run(page, run_name)
    area = get_plot_area(page, "loss")
    metrics = page.locator("[data-metric]").evaluate_all("(figures) => figures.map((figure) => figure.dataset.metric)")
    drawn_curves = [points for metric in metrics for points in get_drawn_points(page, metric).values()]
    expected_curves = read_curves(runs_directory / run_name)
    assert len(drawn_curves) == len(expected_curves)
    for name, points in expected_curves.items():
        assert [[step, pytest.approx(value, rel=1e-12, abs=0)] for step, value in points] in drawn_curves, name

    zoom_to_steps(page, area, first_step, last_step)
    for metric in metrics:
        axes = get_axes(get_plot_area(page, metric))
        assert axes["steps"] == pytest.approx([first_step, last_step], rel=0.02)
        assert len(set(axes["labels"])) == len(axes["labels"]) >= 2, metric
        low, high = axes["values"]
        assert all(low <= value <= high for step, value in expected_curves[metric] if first_step <= step <= last_step)


def test_search_highlights_tool_call_arguments(page, url, runs_directory):
    def has_enabling_call(episode):
        calls = [call for message in episode["messages"] for call in message.get("tool_calls") or ()]
        return any(call["function"]["arguments"] == {"enabled": True} for call in calls)

    episodes = read_lines(runs_directory / "lamp/episodes.jsonl")
    expected_count = sum(has_enabling_call(episode) for episode in episodes if episode["step"] <= 6)
    assert 0 < expected_count < 48
    page.goto(f"{url}#tab=episodes&run=lamp&last_step=6")
    expect(page.locator(ROWS)).to_have_count(48)
    page.fill("[name=text]", '"enabled":true')
    expect(page.locator(ROWS)).to_have_count(expected_count)
    expect(page.locator(".sample.chosen .call mark").first).to_have_text('"enabled":true')


def test_held_out_point_opens_its_episodes_and_reload_keeps_the_view(page, url, runs_directory):
    page.goto(url)
    select_only_run(page, "lamp")
    step, reward = read_curves(runs_directory / "lamp")["eval_reward"][0]
    page.mouse.click(*get_point_position(page, "reward", step, reward))
    expect(page.locator(ROWS)).to_have_count(4)
    page.locator(ROWS).last.click()
    page.get_by_role("button", name="Log-probs").click()
    expect(page.locator(".sample.chosen .token.on").first).to_be_visible()

    page.reload()
    stored_episode = read_lines(runs_directory / "lamp/eval_episodes.jsonl")[3]
    expect(page.locator(".sample.chosen .token.on")).to_have_count(stored_episode["sampled_tokens"])
    expect(page.locator("#group h2")).to_contain_text(stored_episode["task_id"])
    expect(page.locator(ROWS).last).to_have_class(re.compile("chosen"))
    expect(page.locator("#runs input:checked")).to_have_count(1)


def test_control_and_language_runs_have_separate_axes(page, url):
    page.goto(url)
    expect(page.locator("#panels > h2")).to_have_text(["Language models", "Control policies"])
    assert get_drawn_points(page, "reward").keys() == {"lamp, training", "lamp, held out"}
    assert get_drawn_points(page, "eval_reward").keys() == {"slider, held out"}
    language_area = get_plot_area(page, "loss", 0)
    control_area = get_plot_area(page, "loss", 1)
    zoom_to_steps(page, control_area, 100, 150)
    assert get_axes(control_area)["steps"] == pytest.approx([100, 150], rel=0.02)
    assert get_axes(language_area)["steps"] == pytest.approx([0, STEP_COUNT], abs=0.5)
