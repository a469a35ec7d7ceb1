"""Reads and operates the viewer's page through Playwright."""

from playwright.sync_api import expect

from rollforge.cli.main import main

ROWS = "#list tbody tr"

# Runs `body` with the `chart` of a plot area.
_WITH_CHART = """(area, argument) => {
    const chart = [...app.tabs.curves.charts.values()].find((chart) => chart.plot.over === area);
    const { plot, lines } = chart;
    %s
}"""


def get_plot_area(page, metric, index=None):
    """Return the plot area of the only chart of `metric` or, if it has several, of the one at `index`."""
    area = page.locator(f'[data-metric="{metric}"] .u-over')
    area = area if index is None else area.nth(index)
    expect(area).to_be_visible()
    return area


def get_drawn_points(page, metric, index=None):
    """Return the [step, value] pairs plotted in the chart of `metric`, keyed by series label."""
    body = """
        const getPoints = (index) => plot.data[0].map((step, at) => [step, plot.data[4 * index + 4][at]]);
        const getDefinedPoints = (index) => getPoints(index).filter(([, value]) => value != null);
        return Object.fromEntries(lines.map((line, index) => [line.label, getDefinedPoints(index)]));"""
    return get_plot_area(page, metric, index).evaluate(_WITH_CHART % body)


def get_point_position(page, metric, step, value):
    """Return the page coordinates of a point in the chart of `metric`."""
    area = get_plot_area(page, metric)
    area.scroll_into_view_if_needed()
    body = 'return [plot.valToPos(argument[0], "x"), plot.valToPos(argument[1], "y")];'
    x, y = area.evaluate(_WITH_CHART % body, [step, value])
    return area.bounding_box()["x"] + x, area.bounding_box()["y"] + y


def get_axes(area):
    """Return a plot area's step range, value range and value labels."""
    body = """
        const { x, y } = plot.scales;
        return { steps: [x.min, x.max], values: [y.min, y.max], labels: plot.axes[1]._values };"""
    return area.evaluate(_WITH_CHART % body)


def zoom_to_steps(page, area, first_step, last_step):
    """Drag across a plot area, and wait for the zoom."""
    area.scroll_into_view_if_needed()
    body = 'return argument.map((step) => plot.valToPos(step, "x"));'
    left, right = area.evaluate(_WITH_CHART % body, [first_step + 0.2, last_step - 0.2])  # the page rounds outwards
    box = area.bounding_box()
    page.mouse.move(box["x"] + left, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + right, box["y"] + 20, steps=3)
    page.mouse.up()
    expect(page.locator("#unzoom")).to_be_visible()


def select_only_run(page, name):
    page.locator("#runs li", has=page.get_by_title(name, exact=True)).get_by_role("button", name="only").click()


def export_report(directory, report_path):
    """Export the runs in `directory`, and return the report's URL."""
    assert main(["view", str(directory), "--export", str(report_path)]) == 0
    return report_path.as_uri()
