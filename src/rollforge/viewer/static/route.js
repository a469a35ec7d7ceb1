// The route is the page's whole view state. It is stored in the URL fragment, so Back, Reload and links restore it.

const EPISODE_FILTERS = ["first_step", "last_step", "least_reward", "most_reward", "outcome", "task", "text"];
const MAX_STEP = 1e15;

const clearKeys = (keys) => Object.fromEntries(keys.map((key) => [key, null]));
// Changes to a route, each of which removes some of its keys.
const NO_FILTERS = clearKeys([...EPISODE_FILTERS, "order", "episode"]);
const NO_ZOOM = clearKeys(["zoom", "zoom_type"]);

/** Returns the current route. Its values are strings, except `show`, which is the list of the selected runs' names. */
function readRoute() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const route = Object.fromEntries(parameters);
  if (parameters.has("show")) route.show = parameters.getAll("show").filter(Boolean);
  return route;
}

/** Stores `route` without its empty values, in a new history entry unless `replace` is set. */
function writeRoute({ show, ...route }, replace) {
  const parameters = new URLSearchParams(Object.entries(route).filter(([, value]) => value != null && value !== ""));
  for (const name of show?.length === 0 ? [""] : (show ?? [])) parameters.append("show", name);
  const hash = `#${parameters}`;
  if (hash !== location.hash) history[replace ? "replaceState" : "pushState"](null, "", hash);
}

/** Returns `{range, runType}` from the route's `zoom=FIRST-LAST`, or null if that is absent or invalid. */
function parseZoom({ zoom, zoom_type }) {
  const [first, last] =
    /^(\d+)-(\d+)$/
      .exec(zoom ?? "")
      ?.slice(1)
      .map(Number) ?? [];
  return first < last && last < MAX_STEP
    ? { range: [first, last], runType: zoom_type === "control" ? "control" : "language" }
    : null;
}

/** Returns "control" or "language". Steps, rewards and losses are comparable only between runs of one type. */
const getRunType = (run) => (run.is_control ? "control" : "language");

/** Returns the key of an episode in a route. Unlike its offset in the log, it survives a resume. */
const getEpisodeKey = ({ step, task_id, group, sample }) =>
  JSON.stringify([step, task_id ?? null, group ?? null, sample ?? null]);

/** Returns the fields in a key from `getEpisodeKey`, or null if it is absent or invalid. */
function parseEpisodeKey(key) {
  try {
    const [step, task_id, group, sample] = JSON.parse(key);
    return typeof step === "number" ? { step, task_id, group, sample } : null;
  } catch {
    return null;
  }
}
