// Merges the lines of runs that differ only in their seed into a mean with a 95% Student's t interval.

// The 97.5% quantiles of Student's t distribution, from 1 degree of freedom.
const T_QUANTILES = [12.7062, 4.3027, 3.1824, 2.7764, 2.5706, 2.4469, 2.3646, 2.306, 2.2622, 2.2281];
// Beyond the table, a series in 1 / degrees is accurate to 1e-3.
const getTQuantile = (degrees) =>
  T_QUANTILES[degrees - 1] ?? 1.95996 + 2.37227 / degrees + 2.8225 / degrees ** 2 + 2.5559 / degrees ** 3;

const meanCurves = new WeakMap(); // by a group's first curve, so that an unchanged chart is not redrawn

/** Returns the groups of `runs` that have several seeds. A repeated seed is no independent sample, and is skipped. */
function findSeedGroups(runs) {
  const groupedRuns = Map.groupBy(
    runs.filter((run) => run.seed_group),
    (run) => run.seed_group,
  );
  return [...groupedRuns.values()]
    .map((group) => [...Map.groupBy(group, (run) => run.seed).values()].map(([run]) => run))
    .filter((group) => group.length > 1);
}

/** Returns the mean of `curves`, with its interval as `lows` and `highs`, at the points that all of them have. */
function computeMeanCurve(curves) {
  const cached = meanCurves.get(curves[0]);
  if (cached?.curves.length === curves.length && cached.curves.every((curve, index) => curve === curves[index]))
    return cached.meanCurve;
  const getPointKey = ({ steps, ends = steps }, index) => `${steps[index]}-${ends[index]}`;
  const valueMaps = curves.map((curve) => new Map(curve.values.map((value, index) => [getPointKey(curve, index), value])));
  const meanCurve = { steps: [], ends: [], values: [], lows: [], highs: [] };
  curves[0].steps.forEach((step, index) => {
    const values = valueMaps.map((valueMap) => valueMap.get(getPointKey(curves[0], index)));
    if (values.includes(undefined)) return;
    const mean = values.reduce((sum, value) => sum + value) / values.length;
    const variance = values.reduce((sum, value) => sum + (value - mean) ** 2, 0) / (values.length - 1);
    const margin = getTQuantile(values.length - 1) * Math.sqrt(variance / values.length);
    meanCurve.steps.push(step);
    meanCurve.ends.push(curves[0].ends?.[index] ?? step);
    meanCurve.values.push(mean);
    meanCurve.lows.push(mean - margin);
    meanCurve.highs.push(mean + margin);
  });
  meanCurves.set(curves[0], { curves, meanCurve });
  return meanCurve;
}

/** Returns `lines` with those of each metric and seed group replaced by their mean. */
function mergeSeedLines(lines) {
  return [...Map.groupBy(lines, (line) => line.metric).values()].flatMap((metricLines) => {
    const linesByRun = new Map(metricLines.map((line) => [line.run, line]));
    for (const runs of findSeedGroups([...linesByRun.keys()])) {
      const firstLine = linesByRun.get(runs[0]);
      const curve = computeMeanCurve(runs.map((run) => linesByRun.get(run).curve));
      if (!curve.steps.length) continue;
      for (const run of runs.slice(1)) linesByRun.delete(run);
      const name = runs[0].name.replace(/\/?seed=-?\d+$/, "");
      const label = [name, firstLine.key.label, `mean of ${runs.length} seeds`].filter(Boolean).join(", ");
      linesByRun.set(runs[0], { ...firstLine, curve, label, isClickable: false });
    }
    return [...linesByRun.values()];
  });
}
