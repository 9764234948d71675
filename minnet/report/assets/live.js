// Live bytes by kind against the budget, and what holds them at one step.

const MOST_RANKED = 12;

class LiveChart {
  constructor(state) {
    this.state = state;
    this.element = byId("live");
    const stepAt = (event) => Math.min(Math.floor(this.frame.at(event).x), state.view.last - 1);
    this.element.addEventListener("pointermove", (event) => this.mark(stepAt(event)));
    this.element.addEventListener("pointerleave", () => this.mark());
    this.element.addEventListener("click", (event) => state.select(stepAt(event)));
    onKeys(this.element, state.stepKeys());
  }

  draw() {
    const { state } = this;
    const { plan, view } = state;
    const axes = [stepAxis(view.first, view.last), byteAxis(0, state.top)];
    const frame = (this.frame = new Frame(this.element, ...axes, { top: 1.4 }));
    const staircase = (heights) =>
      heights.flatMap((bytes, step) => [step, step + 1].map((at) => `${frame.x(at)},${frame.y(bytes)}`));
    let floor = plan.steps.map(() => 0);
    for (const kind of Object.keys(state.kinds)) {
      const ceiling = floor.map((bytes, step) => bytes + plan.inUse[kind][step]);
      const points = [...staircase(ceiling), ...staircase(floor).reverse()].join(" ");
      const opacity = faded(state, kind) ? 0.12 : 1;
      frame.plot.append(svg("polygon", { points, fill: paint(state, kind), opacity }));
      floor = ceiling;
    }
    const held = [...staircase(plan.total), ...staircase(floor).reverse()].join(" ");
    frame.plot.append(svg("polygon", { points: held, class: "held" }));

    const inView = plan.budget <= state.top;
    const y = inView ? frame.y(plan.budget) : 0;
    const text = `budget ${budgetText(plan)}${inView ? "" : ", off the scale ↑"}`;
    if (inView) frame.margins.append(svg("line", { class: "limit", x2: frame.width, y1: y, y2: y }));
    frame.margins.append(label(frame.width, y - 0.7 * state.unit, text, "end", { class: "strong" }));
    const dot = { cx: frame.x(plan.peakStep + 0.5), cy: frame.y(plan.livePeak), r: 0.35 * state.unit };
    frame.plot.append(svg("circle", { ...dot, stroke: "#fff", "stroke-width": 2 }));
    byId("peak-story").textContent = this.story();
  }

  story() {
    const { plan, kinds } = this.state;
    const step = plan.steps[plan.peakStep];
    const held = (kind) => plan.live[kind][plan.peakStep];
    const most = Object.keys(kinds).sort((a, b) => held(b) - held(a))[0];
    const gaps = plan.peak - plan.livePeak;
    const threads = plan.buffers.some((buffer) => buffer.in_use.length);
    const matrices = most === "gradients" && plan.buffers.some((buffer) => buffer.name === "hessian");
    const meaning = matrices ? "here LM’s jacobian and hessian" : kinds[most].meaning;
    return (
      `The peak comes at step ${plan.peakStep}, ${step.name}, with ${size(plan.livePeak)} alive. ` +
      `The largest share, ${percent(held(most) / plan.livePeak)}, is ${most}: ${meaning}. ` +
      (gaps ? `Gaps between buffers add ${size(gaps)} to the arena.` : "The arena is then exactly full.") +
      (threads ? " The pale part is held for threads that are at other steps." : "")
    );
  }

  mark(index = this.state.step) {
    const { state, frame } = this;
    const { plan } = state;
    frame.overlay.replaceChildren(frame.upright(index + 0.5, "cursor"));
    const step = plan.steps[index];
    const again = step.role === "recompute" ? ", recomputing" : "";
    const where = `${step.stage}, pass ${step.pass_number + 1}${again}`;
    const title = index === plan.peakStep ? `The peak, step ${index}` : `Step ${index}`;
    byId("step-title").textContent = `${title}: ${step.name} (${where})`;

    byId("ranking-title").textContent = `Alive at ${index === plan.peakStep ? "the peak" : `step ${index}`}, largest first`;
    const kinds = Object.keys(state.kinds).reverse().filter((kind) => plan.live[kind][index]);
    const total = (kind) =>
      html("span", { "data-kind": kind }, swatch(state, kind), `${kind} `, html("b", {}, size(plan.live[kind][index])));
    byId("by-kind").replaceChildren(...kinds.map(total));
    this.rank(index);
  }

  rank(index) {
    const { state } = this;
    const alive = state.aliveAt(index).sort((a, b) => b.size - a.size);
    const row = (name, bytes) => html("tr", {}, html("th", {}, ...name), html("td", { class: "number" }, size(bytes)));
    const named = alive.length > MOST_RANKED + 1 ? MOST_RANKED : alive.length;
    const rows = alive
      .slice(0, named)
      .map((buffer) => row([swatch(state, buffer.kind), ...breakable(buffer.name)], buffer.size));
    const rest = alive.slice(named);
    if (rest.length) rows.push(row([`${commas(rest.length)} smaller`], rest.reduce((sum, one) => sum + one.size, 0)));
    byId("ranking").replaceChildren(...rows, row([html("b", {}, "all")], state.plan.total[index]));
  }
}
