// The value axis of a chart. It replaces uPlot's, whose range and ticks collapse for a nearly constant metric.

const MIN_RELATIVE_SPAN = 1e-9; // a metric that varies less is drawn as a constant
const MIN_MAGNITUDE = 1e-290; // smaller values are drawn as 0, since their tick increment would underflow
const RANGE_PADDING = 0.1;
const MIN_TICK_SPACING = 28; // pixels
const MIN_AXIS_WIDTH = 54; // pixels
const LABEL_CHARACTER_WIDTH = 6.3;

/** Returns a non-empty range around `values`. */
function getValueRange(values) {
  if (values.every((value) => Math.abs(value) < MIN_MAGNITUDE)) return [0, 1];
  const low = values.reduce((min, value) => Math.min(min, value));
  const high = values.reduce((max, value) => Math.max(max, value));
  const magnitude = Math.max(-low, high);
  const padding = RANGE_PADDING * (high - low > MIN_RELATIVE_SPAN * magnitude ? high - low : magnitude);
  return [
    low >= 0 ? Math.max(0, low - padding) : low - padding,
    high <= 0 ? Math.min(0, high + padding) : high + padding,
  ];
}

/** Returns at least two round values from `low` to `high`, for an axis of `height` pixels. */
function getTicks(low, high, height) {
  const minIncrement = (high - low) / Math.max(2, height / MIN_TICK_SPACING);
  const power = 10 ** Math.floor(Math.log10(minIncrement));
  const candidates = [0.5, 1, 2, 5, 10].map((digit) => {
    const increment = digit * power;
    const first = Math.ceil(low / increment);
    const ticks = Array.from(
      { length: Math.floor(high / increment) - first + 1 },
      (_, index) => (first + index) * increment,
    );
    return { increment, ticks };
  });
  const usable = candidates.filter(({ ticks }) => ticks.length >= 2);
  return (usable.find(({ increment }) => increment >= minIncrement) ?? usable.at(-1)).ticks;
}

/** Returns each tick's exact value as text, in one notation. */
function formatTicks(values) {
  const magnitude = Math.max(...values.map(Math.abs));
  return values.map((value) => (value ? formatDigits(value, 12, magnitude < 1e-3 || magnitude >= 1e6) : "0"));
}

/** Returns the width in pixels that `labels` need. They are null before the first layout. */
const getAxisWidth = (labels) =>
  Math.max(MIN_AXIS_WIDTH, ...(labels ?? []).map((label) => 12 + Math.ceil(LABEL_CHARACTER_WIDTH * label.length)));
