// The application: the list of runs, the tabs, and polling. Each part is drawn from the route and the loaded runs.

const POLL_MILLISECONDS = 2000;
const REFINE_POLL_MILLISECONDS = 50; // while a long log of metrics is being read
const INITIAL_RUN_COUNT = 4;
const ACTIVE_SECONDS = 120;

const isActive = (run) =>
  dataSource.isLive && !run.is_finished && !run.has_fatal_error && Date.now() / 1000 - run.written < ACTIVE_SECONDS;

class App {
  listed = [];
  details = new Map(); // by run name, with the curves of all steps
  zoomedDetails = new Map(); // by run name, with the curves of one `zoomKey`
  selectedRuns = new Map(); // the palette index of each selected run, by name
  zoom = null; // the route's zoom, once its curves have been requested
  connectionError = null;

  constructor() {
    this.tabs = {
      curves: new CurvesTab(this),
      episodes: new EpisodesTab(this),
      details: { show: () => this.showDetails() },
    };
    for (const button of document.querySelectorAll("[role=tab]"))
      button.onclick = () => this.update({ tab: button.dataset.tab });
    $("#run-filter").oninput = ({ target }) => this.update({ run_filter: target.value }, { replace: true });
    onpopstate = () => {
      this.tabs.episodes.signature = null; // discards filters that were typed but not yet applied
      this.applyRoute();
    };
    matchMedia("(prefers-color-scheme: dark)").onchange = () => location.reload();
    this.poll();
  }

  get route() {
    return readRoute();
  }

  get tab() {
    if (Object.hasOwn(this.tabs, this.route.tab)) return this.route.tab;
    const runs = this.getSelectedRuns();
    if (!runs.length || this.isLoading || runs.some(mayHaveCurves)) return "curves";
    return runs.some((run) => run.logs.length) ? "episodes" : "details";
  }

  /** Whether a selected run has not been fetched yet. */
  get isLoading() {
    return (
      !this.listed.length ||
      this.getSelectedRuns().length < this.listed.filter((run) => this.selectedRuns.has(run.name)).length
    );
  }

  /** The smallest fraction that has been read of a shown run's metrics. */
  get readFraction() {
    return Math.min(
      1,
      ...this.getSelectedRuns().flatMap((run) => [run.share_read, this.getZoomedDetails(run)?.share_read ?? 1]),
    );
  }

  /** Navigates to `route`. One that has no `show` keeps the selected runs. */
  go(route, { replace = false } = {}) {
    writeRoute(route, replace);
    return this.applyRoute();
  }

  /** Navigates to the current route with `changes`, in which null removes a key. */
  update(changes, options) {
    return this.go({ ...this.route, ...changes }, options);
  }

  /** Draws the route from the loaded runs, and again after fetching any that are missing. */
  async applyRoute() {
    if (!this.listed.length) return;
    this.selectRuns();
    if (!parseZoom(this.route)) this.zoom = null;
    this.show();
    const previousZoom = JSON.stringify(this.zoom);
    const hasFetched = await this.loadRuns().catch((error) => (this.connectionError = error));
    if (hasFetched || JSON.stringify(this.zoom) !== previousZoom) this.show();
  }

  /** Sets `selectedRuns` to the route's runs, with any of `newRuns` that fit, and stores the result in the route. */
  selectRuns(newRuns = []) {
    const { route } = this;
    const names = new Set(route.show ?? this.selectedRuns.keys());
    if (route.run) names.add(route.run);
    for (const { name } of newRuns) if (names.size < INITIAL_RUN_COUNT) names.add(name);
    for (const name of this.selectedRuns.keys()) if (!names.has(name)) this.selectedRuns.delete(name);
    for (const name of names) {
      const usedIndices = new Set(this.selectedRuns.values());
      if (!this.selectedRuns.has(name))
        this.selectedRuns.set(
          name,
          [...Array(usedIndices.size + 1).keys()].find((index) => !usedIndices.has(index)),
        );
    }
    writeRoute({ ...route, show: [...names] }, true);
  }

  /** Selects the runs in `names`. The zoom is reset, and so are the filters if their run is deselected. */
  setSelectedRuns(names) {
    const episodeChanges = names.includes(this.route.run) ? {} : { ...NO_FILTERS, run: null, log: null };
    this.update({
      ...NO_ZOOM,
      ...episodeChanges,
      show: names.filter((name) => this.listed.some((run) => run.name === name)),
    });
  }

  async poll() {
    if (!document.hidden || !this.listed.length) {
      try {
        const { folder, runs } = await dataSource.fetchRunList();
        const knownNames = new Set(this.listed.map((run) => run.name));
        // A run that appears later is selected too, unless the view is zoomed to the steps of others.
        const selectsNewRuns = knownNames.size ? !this.route.zoom : !this.route.show;
        this.listed = runs;
        document.title = `${folder} · Rollforge`;
        setChildren($("#folder"), folder);
        this.selectRuns(selectsNewRuns ? runs.filter((run) => !knownNames.has(run.name)) : []);
        this.showRuns();
        await this.loadRuns();
        this.connectionError = null;
      } catch (error) {
        this.connectionError = error;
      }
    }
    const isRefining = !this.connectionError && !document.hidden && this.readFraction < 1 && this.tab === "curves";
    if (dataSource.isLive) setTimeout(() => this.poll(), isRefining ? REFINE_POLL_MILLISECONDS : POLL_MILLISECONDS);
    if (!document.hidden || !this.hasDrawn) this.show();
  }

  /** Fetches the selected runs and the zoomed curves that are out of date. Returns whether there were any. */
  async loadRuns() {
    const zoom = parseZoom(this.route);
    const zoomKey = JSON.stringify(zoom);
    const isCurrent = (cached, { version }) => cached?.version === version && cached.share_read === 1;
    let hasFetched = false;
    try {
      for (const run of this.listed.filter(({ name }) => this.selectedRuns.has(name))) {
        if (!isCurrent(this.details.get(run.name), run)) {
          this.details.set(run.name, await dataSource.fetchRun(run.name));
          hasFetched = true;
        }
        const zoomed = this.zoomedDetails.get(run.name);
        if (
          zoom?.runType === getRunType(this.details.get(run.name)) &&
          !(zoomed?.zoomKey === zoomKey && isCurrent(zoomed, run))
        ) {
          this.zoomedDetails.set(run.name, { ...(await dataSource.fetchRun(run.name, zoom.range)), zoomKey });
          hasFetched = true;
        }
      }
    } finally {
      if (zoomKey === JSON.stringify(parseZoom(this.route))) this.zoom = zoom;
    }
    return hasFetched;
  }

  getZoomedDetails(run) {
    const zoomed = this.zoomedDetails.get(run.name);
    return zoomed?.zoomKey === JSON.stringify(this.zoom) ? zoomed : null;
  }

  /** Returns the curve of `metric` in the finest resolution that is loaded for the current zoom. */
  getCurve(run, metric) {
    const curves = this.getZoomedDetails(run)?.curves ?? {};
    return Object.hasOwn(curves, metric) ? curves[metric] : run.curves[metric];
  }

  getRunColor(name) {
    return getPaletteColor(this.selectedRuns.get(name));
  }

  getSelectedRuns() {
    const names = this.listed
      .map((run) => run.name)
      .filter((name) => this.selectedRuns.has(name) && this.details.has(name));
    return names.sort(compareNames).map((name) => this.details.get(name));
  }

  show() {
    this.hasDrawn = true;
    this.showStatus();
    this.showRuns();
    showFindings(this);
    if (this.tab !== this.shownTab) hideTooltip();
    this.shownTab = this.tab;
    for (const button of document.querySelectorAll("[role=tab]")) {
      button.ariaSelected = String(button.dataset.tab === this.tab);
      $(`#${button.dataset.tab}`).hidden = button.dataset.tab !== this.tab;
    }
    this.tabs[this.tab].show();
  }

  showStatus() {
    const error = this.connectionError?.message;
    const progress =
      this.readFraction < 1 ? `Refining the curves: ${Math.floor(100 * this.readFraction)}% read` : "Live";
    const status = error ?? (dataSource.isLive ? progress : "A saved report");
    let dotClass = dataSource.isLive ? "active" : "";
    if (error) dotClass = "lost";
    renderIfChanged($("#status"), status, () => [createElement(`i.dot.${dotClass}`), status]);
    const missingNames = this.listed.length
      ? [...this.selectedRuns.keys()].filter((name) => !this.listed.some((run) => run.name === name))
      : [];
    const alerts = [
      error && `${error} The page may be out of date.`,
      ...missingNames.map((name) => `There is no run named ${name} here.`),
    ].filter(Boolean);
    renderIfChanged($("#alerts"), alerts, () => alerts.map((alert) => createElement("p.alert", alert)));
  }

  showRuns() {
    const { run_filter = "" } = this.route;
    if ($("#run-filter").value !== run_filter) $("#run-filter").value = run_filter;
    const runs = this.listed
      .filter((run) => run.name.toLowerCase().includes(run_filter.toLowerCase()))
      .sort((left, right) => compareNames(left.name, right.name));
    $("#run-filter").hidden = this.listed.length < 8 && !run_filter;
    renderIfChanged(
      $("#runs"),
      runs.map((run) => [run.name, run.version, isActive(run), this.selectedRuns.get(run.name)]),
      () =>
        runs.map((run) => {
          const checked = this.selectedRuns.has(run.name);
          const details = [
            run.step != null && `step ${formatNumber(run.step)}`,
            run.headline && `${run.headline[0] === "loss" ? "loss" : "reward"} ${formatNumber(run.headline[1])}`,
            !run.is_finished && !isActive(run) && (run.has_fatal_error ? "failed" : "unfinished"),
          ];
          const onchange = ({ target }) =>
            this.setSelectedRuns(
              target.checked
                ? [...this.selectedRuns.keys(), run.name]
                : [...this.selectedRuns.keys()].filter((name) => name !== run.name),
            );
          return createElement(
            "li",
            createElement(
              "label",
              createElement("input", {
                type: "checkbox",
                name: `show ${run.name}`,
                checked,
                onchange,
                style: checked ? { "accent-color": this.getRunColor(run.name) } : {},
              }),
              createElement("span.name", { title: run.name }, run.name),
              createElement(
                "small",
                isActive(run) && createElement("i.dot.active", { title: "Being written to" }),
                details.filter(Boolean).join(" · "),
              ),
            ),
            this.listed.length > 1 &&
              createElement(
                "button.link.only",
                { name: `only ${run.name}`, onclick: () => this.setSelectedRuns([run.name]) },
                "only",
              ),
          );
        }),
    );
  }

  /** Renders the runs' results and settings side by side. Main results and differing settings come first. */
  showDetails() {
    const runs = this.getSelectedRuns();
    const renderTable = (title, field) => {
      const names = [...new Set(runs.flatMap((run) => Object.keys(run[field])))];
      const getValues = (name) => runs.map((run) => (Object.hasOwn(run[field], name) ? run[field][name] : null));
      const hasDifferentValues = (name) =>
        field === "settings" && new Set(getValues(name).filter((value) => value != null)).size > 1;
      const getRank = (name) => {
        if (hasDifferentValues(name) || (field === "summary" && /^(mean_|eval_|interval)/.test(name))) return 0;
        return name.includes("/") ? 2 : 1;
      };
      const rows = names
        .sort((left, right) => getRank(left) - getRank(right))
        .map((name) =>
          createElement(
            `tr.${hasDifferentValues(name) ? "differs" : ""}`,
            createElement("th", name),
            getValues(name).map((value) => renderNumber("td", value)),
          ),
        );
      const head = createElement(
        "tr",
        createElement("th", title),
        runs.map((run) => createElement("th", renderSwatch(this.getRunColor(run.name)), run.name)),
      );
      return createElement(
        "div.card",
        createElement("table", createElement("thead", head), createElement("tbody", rows)),
        !rows.length && createElement("p.empty", "None yet."),
      );
    };
    renderIfChanged(
      $("#details"),
      runs.map((run) => [run.name, run.summary, run.settings, this.selectedRuns.get(run.name)]),
      () => [renderTable("Results", "summary"), renderTable("Settings", "settings")],
    );
  }
}

const compareNames = new Intl.Collator("en", { numeric: true }).compare;
const app = new App();
