"""The URL stores the entire view state, and the page never shows data from a previous URL."""

import re

import pytest
from playwright.sync_api import expect
from support.viewer_page import ROWS, export_report, get_axes, get_plot_area, select_only_run, zoom_to_steps
from support.viewer_runs import CHROMIUM, add_steps, create_run_directory, make_episode, start_viewer

from rollforge.runs.directory import EPISODES

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    add_steps(create_run_directory(directory / "long"), range(1, 41), reply="Long")
    add_steps(create_run_directory(directory / "short"), range(1, 4), reply="Short")
    with start_viewer(directory) as viewer:
        yield viewer.url


def test_back_restores_the_run_of_its_url(page, url):
    page.goto(f"{url}#tab=episodes&run=long")
    expect(page.locator(f"{ROWS} .reply").first).to_have_text("Long 40.1.3")
    page.get_by_role("tab", name="Curves").click()
    select_only_run(page, "short")
    page.get_by_role("tab", name="Episodes").click()
    expect(page.locator(f"{ROWS} .reply").first).to_have_text("Short 3.1.3")
    while "run=long" not in page.url or "tab=episodes" not in page.url:
        page.go_back()
    expect(page.locator(f"{ROWS} .reply").first).to_have_text("Long 40.1.3")
    expect(page.locator("#runs input:checked")).to_have_count(2)


@pytest.mark.parametrize(
    ("fragment", "message"),
    [("run=deleted", "There is no run named deleted"), ("run=long&log=held_out", "no episodes in that log")],
)
def test_missing_run_or_log_is_not_replaced_by_another(page, url, fragment, message):
    page.goto(f"{url}#tab=episodes&{fragment}")
    expect(page.locator("#searched")).to_contain_text(message)
    expect(page.locator(f"{ROWS}, .sample")).to_have_count(0)


def test_back_and_reload_restore_an_episode_beyond_the_first_page(page, url):
    def expect_restored_view():
        expect(page.locator(f"{ROWS}.chosen .reply")).to_have_text("Long 22.0.1")
        expect(page.locator(f"{ROWS}.chosen")).to_be_in_viewport()
        expect(page.locator("#group h2")).to_contain_text("Step 22")
        expect(page.locator(".sample.chosen header")).to_contain_text("#1")
        expect(page.get_by_role("button", name="Trained tokens")).to_have_attribute("aria-pressed", "true")

    page.goto(f"{url}#tab=episodes&run=long")
    page.locator(ROWS).nth(99).scroll_into_view_if_needed()
    page.locator(ROWS, has_text="Long 22.0.1").click()
    page.get_by_role("button", name="Trained tokens").click()
    expect_restored_view()
    page.get_by_role("button", name="Follow this task").click()
    expect(page.locator("#trail canvas")).to_be_visible()
    page.go_back()
    expect_restored_view()
    page.reload()
    expect_restored_view()


def test_reload_restores_the_runs_and_the_chart_options(page, url):
    page.goto(url)
    select_only_run(page, "long")
    page.fill("#metric-filter", "entropy")
    expect(page.locator("figcaption b")).to_have_text(["Entropy"])
    page.locator("#smoothing").fill("0.5")
    zoom_to_steps(page, get_plot_area(page, "entropy"), 10, 20)
    page.reload()
    expect(page.locator("#runs li:has(:checked) .name")).to_have_text(["long"])
    expect(page.locator("figcaption b")).to_have_text(["Entropy"])
    expect(page.locator("#smoothing")).to_have_value("0.5")
    assert get_axes(get_plot_area(page, "entropy"))["steps"] == pytest.approx([10, 20], abs=0.3)

    page.locator("#runs input:checked").click()
    page.reload()
    expect(page.locator("#no-curves")).to_have_text("Choose a run.")


def test_zoom_is_reset_for_another_run(page, url):
    page.goto(url)
    select_only_run(page, "long")
    zoom_to_steps(page, get_plot_area(page, "reward"), 20, 30)
    select_only_run(page, "short")
    expect(page.locator("#unzoom")).to_be_hidden()
    assert get_axes(get_plot_area(page, "reward"))["steps"] == pytest.approx([0, 3], abs=0.1)


@pytest.mark.parametrize("control", ["menu", "sidebar"])
def test_step_filter_is_reset_for_another_run(page, url, control):
    page.goto(f"{url}#tab=episodes&run=long&first_step=30&last_step=30")
    expect(page.locator("#searched")).to_have_text("8 episodes.")
    if control == "menu":
        page.select_option("[name=run]", "short")
    else:
        select_only_run(page, "short")
    expect(page.locator("#searched")).to_have_text("24 episodes.")
    expect(page.locator("[name=first_step]")).to_have_value("")


def test_invalid_url_values_are_ignored(page, url):
    page.goto(f"{url}#zoom=7-7&smoothing=x&view=__proto__&episode=%7B&tab=constructor&run=long")
    assert get_axes(get_plot_area(page, "reward"))["steps"] == pytest.approx([0, 40], abs=1)
    page.get_by_role("tab", name="Episodes").click()
    expect(page.locator(".sample.chosen .text")).to_have_text("Long 40.1.3")


def test_stopped_server_leaves_no_stale_results(page, tmp_path):
    with start_viewer(add_steps(create_run_directory(tmp_path), [1, 2]).path) as viewer:
        page.goto(f"{viewer.url}#tab=episodes")
        expect(page.locator(".sample")).to_have_count(4)
    page.locator(ROWS).last.click()
    expect(page.locator("#group")).to_have_text(re.compile("^This episode could not be loaded. No answer"))
    page.fill("[name=least_reward]", "1")
    expect(page.locator(f"{ROWS}, .sample")).to_have_count(0)
    expect(page.locator("#searched")).to_contain_text("The search failed. No answer from rollforge view.")
    expect(page.get_by_role("alert")).to_contain_text("may be out of date")


def test_failed_search_is_retried_when_server_recovers(page, url):
    page.goto(f"{url}#tab=episodes&run=short")
    expect(page.locator(ROWS)).to_have_count(24)
    page.route("**/api/**", lambda route: route.abort("connectionrefused"))
    page.fill("[name=least_reward]", "1")
    expect(page.locator(ROWS)).to_have_count(0)
    page.unroute("**/api/**")
    expect(page.locator(ROWS)).to_have_count(12)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_selected_sample_is_shown_in_a_group_above_the_sample_limit(page, tmp_path):
    create_run_directory(tmp_path, group_size=400).append_records(
        EPISODES, [make_episode(sample=index) for index in range(400)]
    )
    page.goto(f"{export_report(tmp_path, tmp_path / 'report.html')}#tab=episodes")
    expect(page.locator(".sample.chosen header")).to_contain_text("#399")
