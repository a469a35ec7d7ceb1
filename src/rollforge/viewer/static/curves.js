// The Curves tab: which metrics share a chart, and in what order. Any other metric gets a separate chart.

const HELD_OUT = /^(eval[_/]|held_out_)/;
const DASHES = [[], [6, 4], [2, 3], [10, 3, 2, 3]];
const RUN_TYPE_LABELS = { language: "Language models", control: "Control policies" };
const MAX_PANELS = 80;
const PANELS = [
  { title: "Reward", controlTitle: "Return", metrics: ["reward", "eval_reward"] },
  { title: "Q-values", subtitle: "in scaled rewards", metrics: ["q"] },
  { title: "Loss", metrics: ["loss", "eval_loss"] },
  { title: "Accuracy", metrics: ["accuracy", "eval_accuracy", "held_out_accuracy"] },
  { title: "Entropy", subtitle: "nats", metrics: ["entropy"] },
  { title: "KL", subtitle: "to the starting model", metrics: ["kl"] },
  { title: "Length", subtitle: "sampled tokens an episode", metrics: ["length"] },
  { title: "Sampler-learner gap", subtitle: "in a token's log-prob", metrics: ["logprob_gap"] },
  { title: "Time per phase", subtitle: "seconds a step", pattern: /(?<!\/.*)_seconds$/ },
  { title: "Groups with equal rewards", subtitle: "share", metrics: ["equal_group_share"] },
  { title: "Cut episodes", subtitle: "share", metrics: ["cut_share"] },
  { title: "Reward errors", subtitle: "episodes", metrics: ["reward_errors", "eval_reward_errors"] },
  { title: "Gradient norm", subtitle: "before clipping", metrics: ["grad_norm"] },
];

class CurvesTab {
  charts = new Map();
  headings = Object.fromEntries(
    Object.entries(RUN_TYPE_LABELS).map(([runType, label]) => [runType, createElement("h2", label)]),
  );

  constructor(app) {
    this.app = app;
    const applyInputs = () =>
      app.update(
        { metric: $("#metric-filter").value, smoothing: Number($("#smoothing").value) || null },
        { replace: true },
      );
    $("#metric-filter").oninput = $("#smoothing").oninput = debounce(applyInputs, 50);
    $("#unzoom").onclick = () => app.update(NO_ZOOM);
    $("#group-seeds").onchange = ({ target }) => {
      const groupedNames = findSeedGroups(app.listed).flatMap((runs) => runs.map((run) => run.name));
      const show = [...new Set([...app.selectedRuns.keys(), ...groupedNames])];
      app.update(target.checked ? { group_seeds: 1, show } : { group_seeds: null });
    };
  }

  show() {
    const { metric = "", smoothing = 0 } = this.app.route;
    if (this.inputs?.metric !== metric) $("#metric-filter").value = metric;
    if (this.inputs?.smoothing !== smoothing) $("#smoothing").value = Number(smoothing) || 0;
    this.inputs = { metric, smoothing };
    const shouldGroupSeeds = Boolean(this.app.route.group_seeds);
    $("#group-seeds").checked = shouldGroupSeeds;
    $("#seeds").hidden = !shouldGroupSeeds && !findSeedGroups(this.app.listed).length;
    const runs = this.app.getSelectedRuns();
    const searchText = metric.trim().toLowerCase();
    const runsByType = Object.keys(RUN_TYPE_LABELS).map((runType) =>
      runs.filter((run) => getRunType(run) === runType && Object.keys(run.curves).length),
    );
    const matching = runsByType
      .flatMap(buildPanels)
      .filter((panel) => [panel.title, ...panel.metrics].join(" ").toLowerCase().includes(searchText));
    const panels = matching.slice(0, MAX_PANELS);
    for (const [id, chart] of this.charts) {
      if (!panels.some((panel) => panel.id === id)) {
        chart.destroy();
        this.charts.delete(id);
      }
    }
    const hasHeadings = runsByType.every((runsOfType) => runsOfType.length);
    const elements = panels.flatMap((panel, index) => {
      const { element } = this.getChart(panel);
      element.dataset.metric = panel.metrics[0];
      element.classList.toggle(
        "flagged",
        panel.runs.some((run) =>
          run.findings.some((finding) => finding.is_warning && panel.metrics.includes(finding.metric)),
        ),
      );
      return hasHeadings && panel.runType !== panels[index - 1]?.runType
        ? [this.headings[panel.runType], element]
        : [element];
    });
    for (const heading of Object.values(this.headings)) if (!elements.includes(heading)) heading.remove();
    elements.forEach((element, index) => {
      if ($("#panels").children[index] !== element)
        $("#panels").insertBefore(element, $("#panels").children[index] ?? null);
    });
    const { zoom } = this.app;
    for (const panel of panels) {
      const range = zoom?.runType === panel.runType ? zoom.range : getFullStepRange(panel.runs);
      const lines = this.buildLines(panel, panel.runs);
      this.getChart(panel).show(shouldGroupSeeds ? mergeSeedLines(lines) : lines, {
        smoothing: Number($("#smoothing").value),
        range,
      });
    }
    $("#unzoom").hidden = !zoom;
    setChildren($("#no-curves"), this.getStatusMessage(runs, matching.length, searchText));
  }

  /** Returns the chart of `panel`, which is created on the first call. */
  getChart({ id, title, subtitle, runType }) {
    if (!this.charts.has(id)) {
      const onZoom = ([first, last]) =>
        this.app.update({
          zoom: `${Math.max(0, first)}-${Math.max(1, last)}`,
          zoom_type: runType === "control" ? runType : null,
        });
      this.charts.set(
        id,
        new Chart({
          title,
          subtitle,
          onZoom,
          onPointClick: (line, first, last) => this.openEpisodes(line, first, last),
        }),
      );
    }
    return this.charts.get(id);
  }

  getStatusMessage(runs, count, searchText) {
    if (count)
      return count > MAX_PANELS && `${formatCount(count - MAX_PANELS, "more chart")}: find them with the filter.`;
    if (!runs.length) return this.app.isLoading ? "" : "Choose a run.";
    if (searchText) return "No metric has that name.";
    return runs.some(mayHaveCurves)
      ? "No step has been logged."
      : "An evaluation has no curves. See its episodes and results.";
  }

  /** Returns the lines of `panel`. Color encodes the run and dashes the metric, but a single run's phases use color. */
  buildLines(panel, runs) {
    const runsWithMetric = runs.filter((run) => panel.metrics.some((metric) => Object.hasOwn(run.curves, metric)));
    return runsWithMetric.flatMap((run) =>
      panel.metrics.flatMap((metric, metricIndex) => {
        if (!Object.hasOwn(run.curves, metric)) return [];
        const isHeldOut = HELD_OUT.test(metric);
        const isColoredByMetric = panel.pattern && runs.length === 1;
        let name = "";
        if (panel.pattern) name = metric.replace(panel.pattern, "");
        else if (isHeldOut) name = "held out";
        else if (panel.metrics.length > 1) name = "training";
        const color = isColoredByMetric ? getPaletteColor(metricIndex) : this.app.getRunColor(run.name);
        const dash =
          isColoredByMetric || panel.metrics.length === 1 ? [] : DASHES[isHeldOut ? 1 : metricIndex % DASHES.length];
        const log = isHeldOut || !run.logs.includes("episodes") ? "held_out" : "episodes";
        const key = { label: name, dash, color: runs.length === 1 ? color : getCssVariable("--muted") };
        const label = [this.app.selectedRuns.size > 1 && run.name, name].filter(Boolean).join(", ") || metric;
        return {
          label,
          color,
          dash,
          key,
          run,
          metric,
          log,
          curve: this.app.getCurve(run, metric),
          isSparse: isHeldOut,
          isClickable: run.logs.includes(log),
        };
      }),
    );
  }

  openEpisodes({ run, log, isSparse }, first, last) {
    const evalCurve = this.app.getCurve(run, "eval_reward");
    if (log === "held_out" && !isSparse && evalCurve) {
      // A control run has episodes only where it was evaluated.
      const index = findNearestIndex(evalCurve.steps, first);
      [first, last] = [evalCurve.steps[index], (evalCurve.ends ?? evalCurve.steps)[index]];
    }
    this.app.update({
      ...NO_FILTERS,
      tab: "episodes",
      run: run.name,
      log,
      first_step: first,
      last_step: last,
      order: "oldest",
    });
  }
}

/** Returns whether `run` is a training run, or has no settings yet because it is still loading its model. */
const mayHaveCurves = (run) => run.is_training || !Object.keys(run.settings).length;

/** Returns the step range of all the curves of `runs`. All charts use it, so that they are aligned. */
function getFullStepRange(runs) {
  const curves = runs.flatMap((run) => Object.values(run.curves));
  return [0, curves.reduce((last, { steps, ends }) => Math.max(last, (ends ?? steps).at(-1)), 1)];
}

/** Returns the panels of `runs`, which are of one type. */
function buildPanels(runs) {
  if (!runs.length) return [];
  const unassignedMetrics = new Set(runs.flatMap((run) => Object.keys(run.curves)));
  const runType = getRunType(runs[0]);
  const predefinedPanels = PANELS.map((panel) => {
    const metrics = (panel.metrics ?? [...unassignedMetrics].filter((name) => panel.pattern.test(name))).filter(
      (name) => unassignedMetrics.delete(name),
    );
    const title = (runType === "control" && panel.controlTitle) || panel.title;
    const subtitle = panel.subtitle ?? (metrics.length === 1 && HELD_OUT.test(metrics[0]) ? "held out" : "");
    return { ...panel, metrics, title, subtitle };
  });
  const isVarying = (name) =>
    runs.some((run) => Object.hasOwn(run.curves, name) && new Set(run.curves[name].values).size > 1);
  const getRank = (name) => {
    if (/^(eval\/|(eval_)?reward\/)/.test(name)) return 0;
    if (name.endsWith("loss")) return 1;
    return name !== "elapsed" && isVarying(name) ? 2 : 3;
  };
  const isHeldOutCounterpart = (name) => name.startsWith("eval_") && unassignedMetrics.has(name.slice("eval_".length));
  const otherMetrics = [...unassignedMetrics]
    .filter((name) => !isHeldOutCounterpart(name))
    .sort((left, right) => getRank(left) - getRank(right) || left.localeCompare(right));
  const panels = [
    ...predefinedPanels.filter((panel) => panel.metrics.length),
    ...otherMetrics.map((name) => ({
      title: name,
      metrics: unassignedMetrics.has(`eval_${name}`) ? [name, `eval_${name}`] : [name],
    })),
  ];
  return panels.map((panel) => ({
    ...panel,
    runs,
    runType,
    id: JSON.stringify([runType, panel.title, panel.subtitle ?? null]),
  }));
}
