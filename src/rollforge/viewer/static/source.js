// The data source: the server, or the report embedded in this page. Both have the same interface.

const REQUEST_TIMEOUT_MILLISECONDS = 20_000;

class ServerSource {
  isLive = true;

  fetchRunList() {
    return this.fetchJson("runs", {});
  }

  fetchRun(name, zoom) {
    return this.fetchJson("run", { run: name, first_step: zoom?.[0], last_step: zoom?.[1] });
  }

  /** Returns one slice of a search. `form` is "rows", "whole" or "points". */
  search(form, query) {
    return this.fetchJson(form, query);
  }

  /** Returns the data URL of an image of a run, or null if it is not available. */
  async fetchImage(name, imageHash) {
    return (await this.fetchJson(`image/${imageHash}`, { run: name })).url;
  }

  async fetchJson(path, query) {
    const parameters = Object.entries(query).filter(([, value]) => value != null && value !== "");
    const response = await fetch(`api/${path}?${new URLSearchParams(parameters)}`, {
      signal: AbortSignal.timeout(REQUEST_TIMEOUT_MILLISECONDS),
    }).catch(() => {
      throw new Error("No answer from rollforge view. Has it stopped?");
    });
    if (!response.ok) throw new Error((await response.json().catch(() => ({}))).detail ?? response.statusText);
    return response.json();
  }
}

class ReportSource {
  isLive = false;

  constructor(report) {
    this.report = report;
  }

  async fetchRunList() {
    return this.report;
  }

  async fetchRun(name) {
    return this.report.runs.find((run) => run.name === name);
  }

  async fetchImage(name, imageHash) {
    return (await this.fetchRun(name)).images[imageHash];
  }

  async search(form, query) {
    const log = (await this.fetchRun(query.run)).episodes[query.log] ?? { items: [] };
    const matches = log.items.filter((episode) => ReportSource.matches(episode, query));
    if (query.newest_first) matches.reverse();
    const start = query.cursor ?? 0;
    const end = form === "points" ? matches.length : start + 100;
    const items = matches
      .slice(start, end)
      .map((episode) => (form === "points" ? [episode.step, episode.reward] : episode));
    return {
      items,
      cursor: end < matches.length ? end : null,
      searched: end / matches.length,
      damaged: 0,
      isSample: log.is_sample,
    };
  }

  // A report has no server, so this duplicates Query.matches. A test checks that the two agree.
  static matches(episode, query) {
    const passesFilter = (name, test) => query[name] == null || query[name] === "" || test(query[name]);
    const blocks = [...(episode.prompt ?? []), ...(episode.messages ?? [])].flatMap((message) => message.blocks);
    return (
      passesFilter("first_step", (step) => episode.step >= step) &&
      passesFilter("last_step", (step) => episode.step <= step) &&
      passesFilter("task", (task) => episode.task_id === task) &&
      passesFilter("group", (group) => episode.group === Number(group)) &&
      passesFilter("sample", (sample) => episode.sample === Number(sample)) &&
      passesFilter("least_reward", (reward) => episode.reward != null && episode.reward >= reward) &&
      passesFilter("most_reward", (reward) => episode.reward != null && episode.reward <= reward) &&
      passesFilter("outcome", (outcome) => episode.outcomes.includes(outcome)) &&
      passesFilter("text", (searchText) =>
        [...blocks, { text: episode.traceback ?? "" }].some((block) => findMatches(block, searchText, 1).length),
      )
    );
  }
}

const embeddedReport = JSON.parse($("#report").textContent);
const dataSource = embeddedReport ? new ReportSource(embeddedReport) : new ServerSource();

/** Yields the slices of a search, fetching each on demand. It stops early once `isCurrent` returns false. */
async function* iterateSearchSlices(form, query, isCurrent) {
  let cursor = query.cursor;
  do {
    const slice = await dataSource.search(form, { ...query, cursor });
    if (!isCurrent()) return;
    yield slice;
    cursor = slice.cursor;
  } while (cursor != null && isCurrent());
}
