"""The viewer's mean curves over seeds."""

import pytest
from playwright.sync_api import expect
from support.viewer_runs import CHROMIUM, add_steps, create_run_directory, start_viewer

from rollforge.evaluation.statistics import compute_mean_interval, compute_t_quantile

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

READ_LINES = """() => [...app.tabs.curves.charts.values()].find((chart) => chart.element.dataset.metric === "loss")
    .lines.map(({ label, curve }) => ({ label, ...curve }))"""


def test_group_seeds_draws_the_mean_and_interval_of_common_steps(page, tmp_path):
    losses = [0.31, 0.42, 0.38]
    for lr in (0.1, 0.2):
        for seed, loss in enumerate(losses):
            run_directory = create_run_directory(tmp_path / f"lr={lr}" / f"seed={seed}", lr=lr, seed=seed)
            add_steps(run_directory, range(1, 3 + seed), loss=loss + lr)
    with start_viewer(tmp_path) as viewer:
        page.goto(viewer.url)
        page.get_by_label("Group seeds").check()
        expect(page.locator("#runs input:checked")).to_have_count(6)
        page.evaluate("app.applyRoute().then(() => app.show())")
        first, second = page.evaluate(READ_LINES)
        assert (first["label"], first["steps"]) == ("lr=0.1, mean of 3 seeds", [1, 2])
        expected_interval = compute_mean_interval([loss + 0.2 for loss in losses])
        assert [second["lows"][0], second["highs"][0]] == pytest.approx(expected_interval)
        quantiles = page.evaluate("[...Array(40).keys()].map((index) => getTQuantile(index + 1))")
        assert quantiles == pytest.approx([compute_t_quantile(index + 1) for index in range(40)], abs=1e-3)
