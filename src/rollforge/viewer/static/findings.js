// The findings above the tabs, and the notices on runs that did not finish.

const INITIAL_FINDING_COUNT = 4;
const FINDING_FILTERS = {
  failed: { outcome: "failed" },
  eval_failed: { outcome: "failed", log: "held_out" },
  reward_errors: { outcome: "reward_error" },
  eval_reward_errors: { outcome: "reward_error", log: "held_out" },
  cut_share: { outcome: "cut" },
  unparsed_share: { outcome: "unparsed" },
};
const FINDING_CLASSES = ["problem", "", "calm"]; // by getFindingRank
const SETTING_NAME_PATTERN = /(\b[a-z]+(?:_[a-z]+)+\b|\b[a-z]+(?= \(now ))/;

function showFindings(app) {
  const runs = app.getSelectedRuns();
  const renderRunName = (run) =>
    app.listed.length > 1 && createElement("span.run", renderSwatch(app.getRunColor(run.name)), run.name);
  // A killed process records no error.
  const inactiveRuns = runs.filter((run) => !run.is_finished && !run.has_fatal_error && !isActive(run));
  const content = runs.map((run) => [
    run.name,
    run.findings,
    run.problems,
    run.is_finished,
    inactiveRuns.includes(run),
    app.selectedRuns.get(run.name),
  ]);
  const isFinished = runs.every((run) => run.is_finished);
  $("#findings").classList.toggle("unfinished", !isFinished);
  renderIfChanged($("#findings"), [content, app.isLoading], () => {
    const findings = runs.flatMap((run) => [
      ...run.problems.map((message) => ({
        rank: 1,
        element: createElement(
          "div.finding.problem",
          createElement("div", renderRunName(run)),
          createElement("p", message),
        ),
      })),
      ...run.findings.map((finding) => ({
        rank: getFindingRank(finding),
        element: renderFinding(app, run, finding, renderRunName(run)),
      })),
    ]);
    const elements = findings.sort((left, right) => left.rank - right.rank).map(({ element }) => element);
    const collapsed = elements.splice(INITIAL_FINDING_COUNT + (elements.length === INITIAL_FINDING_COUNT + 1 ? 1 : 0));
    const hasNoFindings = runs.length > 0 && !findings.length && !app.isLoading;
    return [
      elements,
      collapsed.length > 0 && renderExpandButton(formatCount(collapsed.length, "more finding"), () => collapsed),
      hasNoFindings &&
        createElement(
          "div.finding.calm.muted",
          createElement(
            "p",
            `No findings${isFinished ? "" : " so far"}: nothing in the latest numbers points to a known problem.`,
          ),
        ),
      inactiveRuns.length > 0 &&
        createElement(
          "p.notice",
          `Unfinished, with no recorded error: ${inactiveRuns.map(describeLastWrite).join("; ")}.`,
        ),
    ];
  });
}

const isFatal = (finding) => finding.metric === "fatal_error" || finding.title === "Every episode failed";

/** Returns the sort order of a finding: 0 for a fatal error, 1 for a warning, and otherwise 2. */
function getFindingRank(finding) {
  if (isFatal(finding)) return 0;
  return finding.is_warning ? 1 : 2;
}

const describeLastWrite = ({ name, written }) =>
  written ? `${name}, last written ${new Date(1000 * written).toLocaleString()}` : name;

function renderFinding(app, run, finding, runName) {
  const showEpisodes = () =>
    app.update({ ...NO_FILTERS, tab: "episodes", run: run.name, log: null, ...FINDING_FILTERS[finding.metric] });
  return createElement(
    `div.finding.${FINDING_CLASSES[getFindingRank(finding)]}`,
    createElement("div", createElement("b", finding.title), runName),
    createElement(
      "p",
      `${finding.evidence} `,
      finding.advice.split(SETTING_NAME_PATTERN).map((part, index) => (index % 2 ? createElement("code", part) : part)),
      finding.traceback.includes("\n") && [
        " ",
        renderExpandButton("Full error", () => renderTraceback(finding.traceback)),
      ],
    ),
    Object.hasOwn(FINDING_FILTERS, finding.metric) &&
      createElement("button.link", { name: `${finding.title} ${run.name}`, onclick: showEpisodes }, "Read them"),
  );
}
