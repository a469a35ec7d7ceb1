// The Episodes tab: the filters, the list, and one task's reward across training.

const ROWS_PER_PAGE = 100;
const MAX_RESTORED_ROWS = 2000; // loaded at once to reach the route's episode
const TEXT_COLUMNS = [
  ["Step", "number", (row) => formatNumber(row.step)],
  ["Task", "task", (row) => row.task_id],
  ["Sample", "number.minor", (row) => formatNumber(row.sample)],
  ["Reward", "number", (row) => renderNumber("span", row.reward)],
  [
    "Advantage",
    "number.advantage.minor",
    (row) => renderNumber(`span.${getSignClass(row.advantage)}`, row.advantage, formatSigned),
  ],
  ["Tokens", "number.minor", (row) => formatNumber(row.length)],
  ["Prompt", "question", (row) => row.question],
  ["Reply", "reply", (row) => [renderBadges(row), row.error || row.reply]],
];
const CONTROL_COLUMNS = [
  ["Step", "number", (row) => formatNumber(row.step)],
  ["Sample", "number.minor", (row) => formatNumber(row.sample)],
  ["Seed", "number.minor", (row) => row.seed],
  ["Return", "number", (row) => renderNumber("span", row.reward)],
  ["Length", "number", (row) => formatNumber(row.length)],
  ["End", "reply", (row) => [renderBadges(row), row.error || (row.terminated ? "terminated" : "truncated")]],
];

const getGroupSize = ({ settings }, log) =>
  Number(log === "held_out" ? settings.eval_samples : (settings.group_size ?? settings.samples));

class EpisodesTab {
  form = $("#filters");
  body = $("#list tbody");

  constructor(app) {
    this.app = app;
    this.group = new GroupView(
      (row) => app.update({ ...NO_FILTERS, ...this.location, task: row.task_id, order: "oldest" }),
      (mode, row) => this.selectEpisode(row, { view: mode === "messages" ? null : mode }),
    );
    const applyFiltersDebounced = debounce(() => this.hasEditedFilters && this.applyFilters());
    this.form.oninput = ({ target }) => {
      this.hasEditedFilters = true;
      if (target.name === "run") this.switchRun(target.value);
      else if (target.name === "log") this.applyFilters({ log: target.value }, { replace: false });
      else if (target.tagName === "SELECT") this.applyFilters();
      else applyFiltersDebounced();
    };
    // Leaving a field applies it at once, or a click on another tab would discard it.
    this.form.onchange = () => this.hasEditedFilters && this.applyFilters();
    this.form.onsubmit = (event) => event.preventDefault();
    $("#clear").onclick = () => app.update(NO_FILTERS);
    $("#more").onclick = () => this.loadRows();
    $("#fresh").onclick = () => this.search();
    $("#scroller").onscroll = ({ target }) =>
      target.scrollTop + 2 * target.clientHeight > target.scrollHeight && !$("#more").hidden && this.loadRows();
    $("#scroller").onkeydown = (event) => {
      const next = {
        ArrowDown: this.selectedRow?.nextElementSibling,
        ArrowUp: this.selectedRow?.previousElementSibling,
      }[event.key];
      if (!next) return;
      event.preventDefault();
      next.scrollIntoView({ block: "nearest" });
      this.selectEpisode(next.row);
    };
  }

  applyFilters(changes = {}, { replace = true } = {}) {
    const { run, log, ...filters } = Object.fromEntries(new FormData(this.form));
    const { route } = this.app;
    this.hasEditedFilters = false;
    // Matches are marked only in the Messages view.
    const view = filters.text && filters.text !== route.text ? null : route.view;
    this.app.update({ ...this.location, ...filters, view, episode: null, ...changes }, { replace });
  }

  /** Lists the run `name`. The step filters are reset, and the others are kept if the run is of the same type. */
  switchRun(name) {
    const run = this.app.details.get(name);
    const isSameType = this.run && getRunType(run) === getRunType(this.run);
    const log = run.logs.includes(this.location.log) && isSameType ? this.location.log : null;
    this.applyFilters(
      { ...(isSameType ? { first_step: null, last_step: null } : NO_FILTERS), run: name, log },
      { replace: false },
    );
  }

  selectEpisode(row, changes = {}) {
    this.app.update({ ...this.location, episode: getEpisodeKey(row), ...changes }, { replace: true });
  }

  /** Returns the name of the run to list for a route that names none, or undefined until the selected runs are loaded. */
  getDefaultRunName() {
    const runs = this.app.getSelectedRuns();
    return this.app.isLoading ? undefined : (runs.find((run) => run.logs.length) ?? runs[0])?.name;
  }

  show() {
    const runs = this.app.getSelectedRuns();
    const runName = this.app.route.run ?? this.getDefaultRunName();
    const route = { ...this.app.route, tab: "episodes", run: runName };
    if (runName) writeRoute(route, true);
    const run = (this.run = runs.find(({ name }) => name === runName));
    const log = route.log ?? run?.logs[0];
    this.location = { run: runName, log };

    const labels = { episodes: run?.is_training ? "training" : "evaluation", held_out: "held out" };
    const fields = this.form.elements;
    const buildOptions = (pairs) => [
      pairs,
      () => pairs.map(([value, label]) => createElement("option", { value }, label)),
    ];
    renderIfChanged(fields.run, ...buildOptions(runs.map(({ name }) => [name, name])));
    renderIfChanged(fields.log, ...buildOptions((run?.logs ?? []).map((name) => [name, labels[name]])));
    for (const name of ["run", "log"]) {
      fields[name].value = this.location[name] ?? "";
      fields[name].parentElement.hidden = [...fields[name].options].every((option) => option.selected);
    }
    fields.task.parentElement.hidden = Boolean(run?.is_control) && !route.task;

    const query = {
      ...this.location,
      ...Object.fromEntries(EPISODE_FILTERS.map((name) => [name, route[name]])),
      newest_first: !route.order,
    };
    const signature = JSON.stringify([query, this.getUnavailableReason()]);
    if (signature !== this.signature) {
      for (const name of [...EPISODE_FILTERS, "order"]) {
        if (fields[name].value !== (route[name] ?? "")) fields[name].value = route[name] ?? "";
      }
      if (runName !== this.query?.run || log !== this.query?.log) this.clear();
      Object.assign(this, { query, signature, hasEditedFilters: false });
      this.search();
    } else if (this.hasFailed && !this.app.connectionError) {
      this.search();
    } else {
      this.showSelection();
      if (run?.version === this.version) return;
      // Refresh a live run's list only if the user is not reading it, and no filter would restart a long search.
      const isIdle =
        !route.episode && !$("#scroller").scrollTop && !$("#episodes").matches(":has(#list:hover, #group:hover)");
      if (isIdle && EPISODE_FILTERS.every((name) => !query[name])) this.search();
      else $("#fresh").hidden = false;
    }
  }

  /** Returns why the route's log cannot be searched, or null if it can. */
  getUnavailableReason() {
    const { run, log } = this.location;
    if (run && !this.app.listed.some(({ name }) => name === run)) return `There is no run named ${run} here.`;
    if (!this.run) return this.app.connectionError?.message ?? (this.app.isLoading ? "Loading." : "Choose a run.");
    if (!this.run.logs.length) return "This run has no episodes.";
    return this.run.logs.includes(log) ? null : "This run has no episodes in that log.";
  }

  clear(message) {
    this.selectedRow = null;
    setChildren(this.body);
    this.group.clear();
    setChildren($("#searched"), message);
    $("#list").classList.remove("pending");
  }

  async search() {
    Object.assign(this, {
      version: this.run?.version,
      request: {},
      cursor: null,
      damaged: 0,
      isStale: true,
      hasFailed: false,
    });
    this.group.signature = null; // the log may have changed
    $("#fresh").hidden = true;
    const isApplicable = ([label]) => this.run?.is_training || !["Step", "Advantage"].includes(label);
    this.columns = (this.run?.is_control ? CONTROL_COLUMNS : TEXT_COLUMNS).filter(isApplicable);
    $("#list").classList.toggle("tall", Boolean(this.run?.is_control));
    $("#list").classList.add("pending");
    setChildren(
      $("#list thead"),
      createElement(
        "tr",
        this.columns.map(([label, className]) => createElement(`th.${className}`, label)),
      ),
    );
    await Promise.all([this.loadRows(), this.loadTaskChart().catch(() => this.clearTaskChart())]);
  }

  /** Appends a page of rows. On a new search, it continues until the route's episode is among them. */
  async loadRows() {
    const { request } = this;
    const isCurrent = () => this.request === request;
    $("#more").hidden = true;
    const unavailableReason = this.getUnavailableReason();
    if (unavailableReason) return this.clear(unavailableReason);
    const isRestoring = this.isStale;
    let addedCount = 0;
    try {
      for await (const slice of iterateSearchSlices("rows", { ...this.query, cursor: this.cursor }, isCurrent)) {
        addedCount += slice.items.length;
        this.cursor = slice.cursor;
        this.damaged += slice.damaged;
        this.appendRows(slice.items);
        const isFull = addedCount >= (isRestoring && !this.selectedRow ? MAX_RESTORED_ROWS : ROWS_PER_PAGE);
        this.showProgress(slice, slice.cursor != null && !isFull);
        if (isFull) {
          $("#more").hidden = slice.cursor == null;
          break;
        }
      }
    } catch (error) {
      if (!isCurrent()) return;
      this.hasFailed = this.isStale = true;
      this.clear(`The search failed. ${error.message}`);
    }
  }

  /** Appends `rows`. The previous search's rows are removed only now, so that the page does not flicker. */
  appendRows(rows) {
    if (this.isStale) {
      setChildren(this.body);
      $("#scroller").scrollTop = 0;
      $("#list").classList.remove("pending");
    }
    this.isStale = false;
    for (const row of rows) {
      const previous = this.body.lastElementChild?.row;
      const startsGroup = previous && (previous.step !== row.step || previous.task_id !== row.task_id);
      const properties = { row, key: getEpisodeKey(row), onclick: () => this.selectEpisode(row) };
      this.body.append(
        createElement(
          `tr.${startsGroup ? "opens" : ""}`,
          properties,
          this.columns.map(([, className, renderCell]) => createElement(`td.${className}`, renderCell(row))),
        ),
      );
    }
    this.showSelection();
  }

  showProgress({ cursor, searched, isSample }, isSearching) {
    const rowCount = this.body.children.length;
    const notices = [
      rowCount
        ? `${cursor == null ? "" : "The first "}${formatCount(rowCount, "episode")}.`
        : !isSearching && "No episode matches.",
      isSearching && `Searching: ${Math.floor(100 * searched)}%`,
      this.damaged > 0 && `${formatCount(this.damaged, "damaged line")} left out.`,
      isSample && "This report holds only evenly spaced groups from this log.",
    ];
    setChildren($("#searched"), notices.filter(Boolean).join(" "));
  }

  /** Highlights the route's episode, or else the first row, and opens its group. */
  showSelection() {
    if (this.isStale) return;
    const { episode: key, view } = this.app.route;
    const routeEpisode = parseEpisodeKey(key);
    const element = routeEpisode
      ? [...this.body.children].find((child) => child.key === key)
      : this.body.firstElementChild;
    if (element !== this.selectedRow) {
      this.selectedRow?.classList.remove("chosen");
      element?.classList.add("chosen");
      const scroller = $("#scroller");
      const isOutOfView =
        element &&
        (element.offsetTop < scroller.scrollTop || element.offsetTop > scroller.scrollTop + scroller.clientHeight);
      if (isOutOfView) scroller.scrollTop = element.offsetTop - scroller.clientHeight / 2;
      this.selectedRow = element;
    }
    const row = element?.row ?? routeEpisode;
    if (!row) return this.group.clear();
    const mode = Object.hasOwn(MODES, view) ? view : "messages";
    this.group.open({
      location: this.location,
      groupSize: getGroupSize(this.run, this.location.log),
      row,
      searchText: this.query.text,
      mode,
    });
  }

  clearTaskChart() {
    this.taskChartSignature = null;
    this.taskChart?.destroy();
    $("#trail").hidden = true;
  }

  /** Plots the filtered task's mean reward and sample range at each step, ignoring the other filters. */
  async loadTaskChart() {
    const { run, log, task } = this.query;
    const signature = JSON.stringify([run, log, task, this.version]);
    if (signature === this.taskChartSignature) return;
    this.clearTaskChart();
    if (!task || this.getUnavailableReason() || !this.run.is_training) return;
    this.taskChartSignature = signature;
    const onPointClick = (_, step) => this.app.update({ first_step: step, last_step: step, episode: null });
    const taskChart = (this.taskChart = new Chart({
      title: `Task ${task} across training`,
      subtitle: "mean reward, and the range of the samples",
      height: 120,
      onPointClick,
    }));
    setChildren($("#trail"), taskChart.element);
    const steps = new Map();
    for await (const { items, cursor, searched } of iterateSearchSlices(
      "points",
      { run, log, task },
      () => this.taskChart === taskChart && this.taskChartSignature === signature,
    )) {
      for (const [step, reward] of items.filter(([, reward]) => reward != null)) {
        const { sum = 0, count = 0, low = reward, high = reward } = steps.get(step) ?? {};
        steps.set(step, {
          sum: sum + reward,
          count: count + 1,
          low: Math.min(low, reward),
          high: Math.max(high, reward),
        });
      }
      if (!steps.size) continue;
      const aggregates = [...steps.values()];
      const curve = {
        steps: [...steps.keys()],
        values: aggregates.map(({ sum, count }) => sum / count),
        lows: aggregates.map(({ low }) => low),
        highs: aggregates.map(({ high }) => high),
      };
      $("#trail").hidden = false;
      taskChart.show([{ label: "mean reward", color: this.app.getRunColor(run), curve, isClickable: true }], {
        range: [0, Math.max(1, this.run.step, curve.steps.at(-1))],
      });
      setChildren(
        taskChart.key,
        cursor == null ? `Scored in ${formatCount(steps.size, "step")}` : `Searching: ${Math.floor(100 * searched)}%`,
      );
    }
  }
}
