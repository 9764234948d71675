// Keeps what the views share: the plan, the step, the buffer and the zoom.

const NEAR = 1.5; // a budget is drawn if it is within this many times the peak

// A plan with each buffer joined to its tensor, and the live bytes added up.
function expanded(record, plan) {
  const buffers = plan.buffers.map((place) => ({ ...record.tensors[place.tensor], ...place }));
  const zeros = () => plan.steps.map(() => 0);
  const byKind = () => Object.fromEntries(Object.keys(record.kinds).map((kind) => [kind, zeros()]));
  const [live, inUse] = [byKind(), byKind()];
  const total = zeros();
  for (const buffer of buffers) {
    const [first = buffer.start, end = buffer.end] = buffer.in_use;
    for (let step = buffer.start; step < buffer.end; step++) {
      live[buffer.kind][step] += buffer.size;
      total[step] += buffer.size;
      if (first <= step && step < end) inUse[buffer.kind][step] += buffer.size;
    }
  }
  const livePeak = largest(total);
  return { ...plan, buffers, live, inUse, total, livePeak, peakStep: total.indexOf(livePeak) };
}

class State {
  constructor(record) {
    Object.assign(this, { record, kinds: record.kinds, kind: null, patterns: false, oneScale: false });
    this.map = new ArenaMap(this);
    this.live = new LiveChart(this);
    this.budget = new BudgetViews(this);
    const curves = document.querySelectorAll(".curve");
    this.runCharts = [...curves].map((element) => curveOfRun(element, record.run));
    const points = document.querySelectorAll(".points");
    this.runCharts.push(...[...points].map((element, index) => new Points(element, record.run.quality.targets[index])));
  }

  // The highest address on the axes.
  get top() {
    const { peak, budget } = this.plan;
    if (this.oneScale) return 1.04 * this.record.plans.at(-1).peak;
    return 1.04 * (budget <= NEAR * peak ? budget : peak);
  }

  aliveAt(step) {
    return this.plan.buffers.filter((buffer) => buffer.start <= step && step < buffer.end);
  }

  largestAt(step) {
    return this.aliveAt(step).sort((a, b) => b.size - a.size)[0] ?? this.plan.buffers[0];
  }

  // Go to one of the slider's plans.
  choose(stop) {
    this.stop = stop;
    this.unit = rem();
    this.plan = expanded(this.record, this.record.plans[stop]);
    this.step = this.plan.peakStep;
    this.buffer = this.largestAt(this.step);
    for (const id of ["names", "found"]) byId(id).replaceChildren();
    this.budget.draw();
    this.zoom(null);
  }

  // Show a region of the map, moved to lie within it; or with null, all of it.
  zoom(region) {
    const count = this.plan.steps.length;
    region ??= { first: 0, last: count, low: 0, high: this.top };
    const steps = clamp(region.last - region.first, 1, count);
    const bytes = Math.min(Math.max(region.high - region.low, 256), this.top);
    const [first, low] = [clamp(region.first, 0, count - steps), clamp(region.low, 0, this.top - bytes)];
    this.view = { first, last: first + steps, low, high: low + bytes };
    const whole = steps === count && bytes === this.top;
    for (const id of ["zoom-out", "zoom-reset"]) byId(id).setAttribute("aria-disabled", whole);
    this.draw();
  }

  // Hold a step and a buffer. Given none, the one held stays for as long as it is alive.
  select(step, buffer) {
    this.step = step = clamp(step, 0, this.plan.steps.length - 1);
    const away = (other) => Math.abs(other.offset - this.buffer.offset);
    this.buffer = buffer ?? this.aliveAt(step).sort((a, b) => away(a) - away(b))[0] ?? this.buffer;
    const { first, last, low, high } = this.view;
    const { offset, size: bytes } = this.buffer;
    const across = step < first || step >= last ? step - ((first + last) >> 1) : 0;
    const up = offset >= high || offset + bytes <= low ? offset - (low + high) / 2 : 0;
    if (!across && !up) return this.mark();
    this.zoom({ first: first + across, last: last + across, low: low + up, high: high + up });
  }

  toPeak() {
    this.select(this.plan.peakStep, this.largestAt(this.plan.peakStep));
  }

  stepKeys() {
    return {
      ArrowLeft: (stride) => this.select(this.step - stride),
      ArrowRight: (stride) => this.select(this.step + stride),
      Home: () => this.select(0),
      End: () => this.select(Infinity),
      p: () => this.toPeak(),
    };
  }

  draw() {
    for (const button of byId("legend").children) {
      button.querySelector("rect").setAttribute("fill", paint(this, button.dataset.kind));
      button.setAttribute("aria-pressed", button.dataset.kind === this.kind);
    }
    this.map.draw();
    this.live.draw();
    this.mark();
  }

  mark() {
    this.map.mark();
    this.live.mark();
  }

  resize() {
    this.unit = rem();
    for (const view of [this, this.budget, ...this.runCharts]) view.draw();
  }
}

// Selects a buffer whose name holds the typed text: the best match, or `onward` from the one held.
function find(state, onward) {
  const wanted = byId("find").value.trim().toLowerCase();
  if (!wanted) return byId("found").replaceChildren();
  const matches = state.plan.buffers.filter((buffer) => buffer.name.toLowerCase().includes(wanted));
  if (!matches.length) return byId("found").replaceChildren("No buffer of this plan has that in its name.");
  const exact = matches.findIndex((buffer) => buffer.name.toLowerCase() === wanted);
  const place = onward ? (matches.indexOf(state.buffer) + onward) % matches.length : Math.max(0, exact);
  state.select(matches[place].start, matches[place]);
  const more = matches.length > 1 ? " Enter goes to the next." : "";
  byId("found").textContent = `${place + 1} of ${commas(matches.length)}: ${matches[place].name}.${more}`;
}

function connectControls(state) {
  for (const button of byId("legend").children) {
    button.addEventListener("click", () => {
      state.kind = state.kind === button.dataset.kind ? null : button.dataset.kind;
      state.draw();
    });
  }
  for (const button of document.querySelectorAll(".to-peak")) button.addEventListener("click", () => state.toPeak());
  byId("patterns").addEventListener("change", (event) => {
    state.patterns = event.target.checked;
    state.draw();
  });
  byId("one-scale").addEventListener("change", (event) => {
    state.oneScale = event.target.checked;
    state.zoom(null);
  });
  byId("find").addEventListener("focus", () => {
    const names = new Set(state.plan.buffers.map((buffer) => buffer.name));
    byId("names").replaceChildren(...[...names].map((value) => html("option", { value })));
  });
  byId("find").addEventListener("input", () => find(state, 0));
  onKeys(byId("find"), { Enter: () => find(state, 1) });
  for (const output of document.querySelectorAll(".masks output")) nameClassesUnderPointer(output.closest("div"));
  addEventListener("resize", () => state.resize());
}

const record = await unpack();
const state = new State(record);
byId("waiting").remove();
definePatterns(record.kinds);
connectControls(state);
state.choose(record.chosen);
for (const chart of state.runCharts) chart.draw();
hintAtScrolling();
