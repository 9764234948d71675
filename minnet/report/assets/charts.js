// Axes, and the paint for each kind of buffer.

// Fills a container with empty axes. `x` and `y` each have from, to, ticks and a label function.
class Frame {
  constructor(container, x, y, { top = 0.8, left = 4.6, right = 1.2 } = {}) {
    const unit = rem();
    Object.assign(this, { container, xAxis: x, yAxis: y, left: left * unit, top: top * unit });
    const [width, height] = [container.clientWidth, container.clientHeight];
    this.width = Math.max(1, width - this.left - right * unit);
    this.height = Math.max(1, height - this.top - 2.6 * unit);
    this.margins = svg("g", { transform: `translate(${this.left} ${this.top})` });
    this.plot = svg("svg", { width: this.width, height: this.height }); // clips what it holds
    this.overlay = svg("g");

    for (const tick of y.ticks) {
      const at = this.y(tick);
      this.margins.append(svg("line", { class: "grid", x2: this.width, y1: at, y2: at }));
      this.margins.append(label(-0.5 * unit, at, y.label(tick), "end"));
    }
    const widest = 0.56 * unit * (1 + largest(x.ticks.map((tick) => x.label(tick).length)));
    const every = Math.ceil(widest / (this.x(x.ticks[1]) - this.x(x.ticks[0]))) || 1; // so that none touch
    for (const tick of x.ticks.filter((_, index) => index % every === 0)) {
      this.margins.append(label(this.x(tick + (x.shift ?? 0)), this.height + 0.8 * unit, x.label(tick)));
    }
    this.margins.append(label(this.width / 2, this.height + 1.9 * unit, x.title));
    this.margins.append(this.plot, this.overlay);
    const picture = { width, height, viewBox: `0 0 ${width} ${height}`, "aria-hidden": true };
    container.replaceChildren(svg("svg", picture, this.margins));
  }

  x(value) {
    return (this.width * (value - this.xAxis.from)) / (this.xAxis.to - this.xAxis.from);
  }

  y(value) {
    return (this.height * (this.yAxis.to - value)) / (this.yAxis.to - this.yAxis.from);
  }

  // The values under the pointer, kept within the axes.
  at(event) {
    const box = this.container.getBoundingClientRect();
    const across = clamp((event.clientX - box.left - this.left) / this.width, 0, 1);
    const down = clamp((event.clientY - box.top - this.top) / this.height, 0, 1);
    return {
      x: this.xAxis.from + across * (this.xAxis.to - this.xAxis.from),
      y: this.yAxis.to - down * (this.yAxis.to - this.yAxis.from),
    };
  }

  upright(value, className) {
    const x = this.x(value);
    const visibility = x < 0 || x > this.width ? "hidden" : "visible";
    return svg("line", { class: className, x1: x, x2: x, y2: this.height, visibility });
  }
}

function label(x, y, text, anchor = "middle", attributes = {}) {
  return svg("text", { x, y, dy: "0.35em", "text-anchor": anchor, ...attributes }, text);
}

function multiples(from, to, step) {
  const first = Math.ceil(from / step - 1e-9);
  const count = clamp(Math.floor(to / step + 1e-9) - first + 1, 0, 20);
  return Array.from({ length: count }, (_, index) => (first + index) * step);
}

// Ticks at 1, 2 or 5 times a power of ten, and at least `finest` apart.
function numberAxis(from, to, { finest = 0, count = 6, ...rest } = {}) {
  const rough = Math.max((to - from) / count, finest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  return { from, to, ticks: multiples(from, to, step), label: commas, ...rest };
}

// Ticks at a power of two. Where three digits cannot tell them apart, they count from the first.
function byteAxis(from, to, { count = 7, ...rest } = {}) {
  const step = 2 ** Math.max(0, Math.ceil(Math.log2((to - from) / count)));
  const ticks = multiples(from, to, step);
  const fromFirst = (bytes) => (bytes === ticks[0] ? roundSize(bytes) : `+${roundSize(bytes - ticks[0])}`);
  return { from, to, ticks, label: step < to / 100 ? fromFirst : roundSize, ...rest };
}

function stepAxis(from, to) {
  const axis = numberAxis(from, to, { finest: 1, count: 10, title: "step", shift: 0.5 });
  return { ...axis, ticks: axis.ticks.filter((tick) => tick < to) };
}

// Strokes on a 10 by 10 tile, for readers who cannot rely on colour.
const PATTERNS = {
  weights: "",
  optimizer: "M0 5H10",
  gradients: "M-1 1L1-1M0 10L10 0M9 11L11 9",
  activations: "M4 5h2",
  caches: "M0 5H10M5 0V10",
  indices: "M5 0V10",
  inputs: "M0 0L10 10M0 10L10 0",
  scratch: "M-1 9L1 11M0 0L10 10M9-1L11 1",
};

function definePatterns(kinds) {
  const patterns = Object.entries(kinds).map(([name, kind]) =>
    svg(
      "pattern",
      { id: `pattern-${name}`, width: 10, height: 10, patternUnits: "userSpaceOnUse" },
      svg("rect", { width: 10, height: 10, fill: kind.color }),
      svg("path", { d: PATTERNS[name], stroke: kind.ink, "stroke-width": 1.5, opacity: 0.55 }),
    ),
  );
  const hidden = { width: 0, height: 0, style: "position:absolute", "aria-hidden": true };
  document.body.append(svg("svg", hidden, svg("defs", {}, ...patterns)));
}

function paint(state, kind) {
  return state.patterns ? `url(#pattern-${kind})` : state.kinds[kind].color;
}

function swatch(state, kind) {
  const square = svg("rect", { width: "100%", height: "100%", fill: paint(state, kind) });
  return svg("svg", { class: "swatch", "aria-hidden": true }, square);
}

function faded(state, kind) {
  return state.kind !== null && state.kind !== kind;
}
