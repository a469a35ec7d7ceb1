// One titled uPlot chart. A line is {label, color, dash, curve}, and a curve has the format of downsampling.py.

const MAX_MARKED_POINTS = 40;
const STEP_INCREMENTS = [...Array(12).keys()].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
const MIN_DRAG_PIXELS = 6;
const SERIES_PER_LINE = 4; // lows, highs, raw values, smoothed values

class Chart {
  /** `onPointClick(line, firstStep, lastStep)` handles a click, and `onZoom(range)` handles a drag. */
  constructor({ title, subtitle, height = 170, onPointClick, onZoom }) {
    Object.assign(this, { height, onPointClick, onZoom, lines: [] });
    this.container = createElement("div.plot", { style: { height: `${height}px` } });
    this.key = createElement("div.key");
    this.element = createElement(
      "figure.card",
      createElement(
        "figcaption",
        createElement("b", title),
        subtitle && createElement("span", { title: subtitle }, subtitle),
      ),
      this.container,
      this.key,
    );
    this.observer = new ResizeObserver(() => this.container.clientWidth && this.plot?.setSize(this.getSize()));
    this.observer.observe(this.container);
  }

  getSize() {
    return { width: this.container.clientWidth || 300, height: this.height };
  }

  /** Draws `lines`, unless they and the options are unchanged. */
  show(lines, { range, smoothing = 0 }) {
    const content = [...range, smoothing, ...lines.flatMap(({ curve, label, color }) => [curve, label, color])];
    if (content.length === this.content?.length && content.every((item, index) => item === this.content[index])) return;
    this.content = content;
    const margin = (range[1] - range[0]) / 50; // so that the first and last points can be clicked
    Object.assign(this, { lines, range: [range[0] - margin, range[1] + margin] });
    const smoothedValues = lines.map(
      ({ curve, isSparse }) => smoothing > 0 && !isSparse && smoothValues(curve.values, smoothing),
    );
    const smoothedCurves = lines.flatMap(({ curve }, index) =>
      smoothedValues[index] ? { steps: curve.steps, values: smoothedValues[index] } : [],
    );
    const visibleValues = [...lines.map(({ curve }) => curve), ...smoothedCurves].flatMap((curve) =>
      getVisibleValues(curve, range),
    );
    const data = uPlot.join(
      lines.map(({ curve }, index) => {
        const gaps = curve.steps.map(() => undefined);
        const columns = [
          curve.lows,
          curve.highs,
          ...(smoothedValues[index] ? [curve.values, smoothedValues[index]] : [null, curve.values]),
        ];
        return [curve.steps, ...columns.map((column) => column ?? gaps)];
      }),
    );
    this.valueRange = getValueRange(visibleValues);
    const signature = JSON.stringify(
      lines.map((line) => [line.label, line.color, line.dash, line.curve.steps.length <= MAX_MARKED_POINTS]),
    );
    if (signature === this.signature) {
      this.plot.setData(data);
      this.plot.over.querySelector(".mark").hidden = true; // its point has moved
    } else {
      this.plot?.destroy();
      this.plot = new uPlot(this.buildOptions(), data, this.container);
      this.addPointerListeners();
    }
    this.signature = signature;
    const legendEntries = [
      ...new Map(lines.filter((line) => line.key).map((line) => [line.key.label, line.key])).values(),
    ];
    setChildren(
      this.key,
      legendEntries.length > 1 && legendEntries.map((key) => createElement("span", renderLineSample(key), key.label)),
    );
  }

  buildOptions() {
    const axis = {
      stroke: getCssVariable("--muted"),
      font: `11px ${getCssVariable("--sans")}`,
      ticks: { show: false },
      gap: 6,
    };
    const grid = { stroke: getCssVariable("--grid"), width: 1 };
    const hidden = { spanGaps: true, points: { show: false } };
    return {
      ...this.getSize(),
      padding: [8, 16, 0, 0],
      legend: { show: false },
      cursor: {
        y: false,
        points: { show: false },
        drag: { x: Boolean(this.onZoom), setScale: false, dist: MIN_DRAG_PIXELS },
        bind: { dblclick: () => null },
      },
      scales: {
        x: { time: false, range: () => this.range },
        y: { range: () => this.valueRange },
      },
      axes: [
        {
          ...axis,
          size: 24,
          space: 64,
          incrs: STEP_INCREMENTS,
          grid: { show: false },
          values: (_, ticks) => ticks.map((tick) => formatNumber(tick)),
        },
        {
          ...axis,
          grid,
          incrs: [Number.MAX_VALUE], // unused, but uPlot omits an axis for which no increment fits
          splits: (plot, _, low, high) => getTicks(low, high, plot.bbox.height / uPlot.pxRatio),
          values: (_, ticks) => formatTicks(ticks),
          size: (_, labels) => getAxisWidth(labels),
        },
      ],
      series: [
        {},
        ...this.lines.flatMap(({ color, dash, curve }) => [
          { ...hidden, stroke: "transparent", width: 0.01 },
          { ...hidden, stroke: "transparent", width: 0.01 },
          { ...hidden, stroke: `${color}40`, width: 1 },
          {
            spanGaps: true,
            stroke: color,
            width: 1.6,
            dash,
            points: {
              show: curve.steps.length <= MAX_MARKED_POINTS,
              size: 5,
              fill: dash?.length ? getCssVariable("--card") : color,
            },
          },
        ]),
      ],
      bands: this.lines.map(({ color }, lineIndex) => ({
        series: [SERIES_PER_LINE * lineIndex + 2, SERIES_PER_LINE * lineIndex + 1],
        fill: `${color}22`,
      })),
      hooks: { setSelect: [(plot) => this.handleSelection(plot)] },
    };
  }

  handleSelection(plot) {
    const { left, width } = plot.select;
    if (width < MIN_DRAG_PIXELS) return;
    const first = Math.floor(plot.posToVal(left, "x"));
    const last = Math.ceil(plot.posToVal(left + width, "x"));
    plot.setSelect({ left: 0, width: 0, top: 0, height: 0 }, false);
    this.onZoom([first, Math.max(last, first + 1)]);
  }

  addPointerListeners() {
    const over = this.plot.over;
    const mark = over.appendChild(createElement("i.mark", { hidden: true }));
    over.onmousemove = (event) => {
      const points = this.getPointsNear(event);
      const { line, x, y, first, last } = findNearestPoint(points);
      mark.hidden = false;
      Object.assign(mark.style, { left: `${x}px`, top: `${y}px`, background: line.color });
      over.style.cursor = line.isClickable ? "pointer" : "crosshair";
      const rows = points
        .slice(0, 16)
        .map((point) =>
          createElement(
            `tr.${point.line === line ? "nearest" : ""}`,
            createElement("td", renderLineSample(point.line), point.line.label),
            createElement("td.number", formatNumber(point.value)),
            createElement(
              "td.muted",
              point.rangeText,
              point.first !== first && ` at step ${formatNumber(point.first)}`,
            ),
          ),
        );
      showTooltip(
        event.clientX,
        event.clientY,
        createElement(
          "b",
          first === last ? `Step ${formatNumber(first)}` : `Steps ${formatNumber(first)} to ${formatNumber(last)}`,
        ),
        createElement("table", rows),
      );
    };
    over.onmouseleave = () => {
      mark.hidden = true;
      hideTooltip();
    };
    // Not onclick, which uPlot swallows if the pointer has moved at all.
    let pointerDownX;
    over.onpointerdown = (event) => (pointerDownX = event.clientX);
    over.onpointerup = (event) => {
      if (event.button || !(Math.abs(event.clientX - pointerDownX) < MIN_DRAG_PIXELS)) return;
      const { line, first, last } = findNearestPoint(this.getPointsNear(event));
      hideTooltip();
      if (line.isClickable) this.onPointClick(line, first, last);
    };
  }

  /** Returns each line's point at the step nearest to the pointer. */
  getPointsNear(event) {
    const box = this.plot.over.getBoundingClientRect();
    const [left, top] = [event.clientX - box.left, event.clientY - box.top];
    return this.lines.map((line, lineIndex) => {
      const { steps, ends, values, lows, highs } = line.curve;
      const index = findNearestIndex(steps, this.plot.posToVal(left, "x"));
      const drawnValue =
        this.plot.data[SERIES_PER_LINE * (lineIndex + 1)][findNearestIndex(this.plot.data[0], steps[index])];
      const [x, y] = [this.plot.valToPos(steps[index], "x"), this.plot.valToPos(drawnValue, "y")];
      const rangeText =
        lows && lows[index] < highs[index] ? `${formatNumber(lows[index])} to ${formatNumber(highs[index])}` : "";
      return {
        line,
        x,
        y,
        rangeText,
        value: values[index],
        first: steps[index],
        last: (ends ?? steps)[index],
        distance: Math.hypot(x - left, y - top),
      };
    });
  }

  destroy() {
    this.observer.disconnect();
    this.plot?.destroy();
    this.element.remove();
  }
}

/** Returns the extremes of each point within `range`. If there is none, it returns those of the points on either side. */
function getVisibleValues({ steps, values, ends = steps, lows = values, highs = values }, [firstStep, lastStep]) {
  let start = ends.findIndex((step) => step >= firstStep);
  let end = steps.findLastIndex((step) => step <= lastStep) + 1;
  if (start < 0 || end === 0) return [];
  if (start === end) [start, end] = [start - 1, end + 1];
  return [...lows.slice(start, end), ...highs.slice(start, end)];
}

const findNearestPoint = (points) => points.reduce((best, point) => (point.distance < best.distance ? point : best));

function findNearestIndex(sorted, value) {
  const after = sorted.findIndex((item) => item >= value);
  if (after < 0) return sorted.length - 1;
  return after > 0 && value - sorted[after - 1] < sorted[after] - value ? after - 1 : after;
}

/** Returns the bias-corrected exponential moving average of `values`. */
function smoothValues(values, decay) {
  let sum = 0;
  let weight = 0;
  return values.map((value) => {
    sum = decay * sum + value;
    weight = decay * weight + 1;
    return sum / weight;
  });
}

function renderLineSample({ color, dash }) {
  let borderStyle = "solid";
  if (dash?.length) borderStyle = dash[0] > 3 ? "dashed" : "dotted";
  return createElement("i.line", { style: { "border-color": color, "border-style": borderStyle } });
}
