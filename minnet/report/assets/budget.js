// The budget slider, and what each of its plans gives up.

const FATES = ["kept", "rebuilt", "recomputed", "spilled"];
const PRICES = { chunks: "chunk_size", work: "extra_work", traffic: "spill_traffic" }; // by chart

// Older records have plans whose budget is their peak. Rounded up, it is enough when typed.
function budgetText({ budget, peak }) {
  return roundSize(budget, budget === peak);
}

// What a plan pays for its budget.
function costsText(plan) {
  const again = Object.values(plan.fates).filter((fate) => fate === "rebuilt" || fate === "recomputed").length;
  const work = plan.extra_work
    ? `${percent(plan.extra_work)} more arithmetic${again ? `, to make ${counted(again, "tensor")} again` : ""}.`
    : "No extra arithmetic.";
  const traffic = plan.spill_traffic
    ? `${size(plan.spill_traffic)} goes to and from the spill store for each batch.`
    : "Nothing is spilled.";
  return `${work[0].toUpperCase()}${work.slice(1)} ${traffic}`;
}

// How a plan stands to the one for the next smaller budget, where that would surprise.
function comparisonText(plan, leaner) {
  if (!leaner) return "";
  const other = budgetText(leaner);
  if (plan.peak === leaner.peak) return `It is the same plan as for ${other}.`;
  if (plan.extra_work < leaner.extra_work + 0.005) return "";
  let bought = "larger chunks";
  if (plan.prefetch && !leaner.prefetch) bought = "reading ahead";
  if (plan.spill_traffic < leaner.spill_traffic) bought = "less spilling";
  if (plan.threads > leaner.threads) bought = `${plan.threads} threads instead of ${leaner.threads}`;
  const gain = leaner.needs_spill && !plan.needs_spill ? "" : ", which should save more time";
  return `That is more arithmetic than with ${other}: the room went to ${bought}${gain}.`;
}

// What the charts show, in words: each cost that changes, from the largest plan to the smallest.
function priceStory(plans) {
  const costs = [
    ["chunk_size", "the samples in a chunk go", commas],
    ["extra_work", "the extra arithmetic goes", percent],
    ["spill_traffic", "the spill traffic goes", size],
  ];
  const changes = costs.flatMap(([field, words, text]) => {
    const values = plans.toReversed().map((plan) => plan[field]);
    if (smallest(values) === largest(values)) return [];
    const moves = new Set(values.slice(1).map((value, index) => Math.sign(value - values[index])));
    const uneven = moves.has(1) && moves.has(-1) ? " (up and down on the way)" : "";
    return [`${words} from ${text(values[0])} to ${text(values.at(-1))}${uneven}`];
  });
  const what = new Intl.ListFormat("en").format(changes) || "only the threads or the reading ahead change";
  return `As the peak falls from ${size(plans.at(-1).peak)} to ${size(plans[0].peak)}, ${what}.`;
}

class BudgetViews {
  constructor(state) {
    this.state = state;
    const { plans, chosen } = state.record;
    byId("slider").addEventListener("input", (event) => state.choose(Number(event.target.value)));
    byId("my-budget").addEventListener("click", () => state.choose(chosen));
    byId("price-story")?.append(priceStory(plans));
    this.tensors = [...new Set(plans.toReversed().flatMap((plan) => Object.keys(plan.fates)))];
    for (const [id, field] of Object.entries(PRICES)) {
      byId(id).parentElement.hidden = plans.every((plan) => plan[field] === plans[0][field]);
    }
    this.tensors.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  }

  draw() {
    this.drawSlider();
    this.drawPrice("chunks", (top) => numberAxis(0, top, { finest: 1, count: 4 }));
    this.drawPrice("work", (top) =>
      numberAxis(0, top, { finest: 0.01, count: 4, label: percent }),
    );
    this.drawPrice("traffic", (top) => byteAxis(0, top, { count: 4 }));
    this.drawFates();
    this.drawLayers();
  }

  drawSlider() {
    const { plan, stop, record } = this.state;
    const parts = [
      `chunks of ${commas(plan.chunk_size)}`,
      counted(plan.threads, "thread") + (plan.prefetch ? ", prefetching" : ""),
    ];
    const mine = stop === record.chosen;
    const own = record.plans.length > 1 ? "Your plan" : "The only plan";
    const lead = mine ? own : "What if";
    const budget = budgetText(plan).replace(" ", "");
    const option = `budget="${budget}"${plan.needs_spill ? ", spill=True" : ""}`;
    const flags = `--budget ${budget}${plan.needs_spill ? " --spill" : ""}`;
    const text = ` peak ${size(plan.peak)} · ${parts.join(" · ")}`;
    const costs = `${costsText(plan)} ${comparisonText(plan, record.plans[stop - 1])}`;
    byId("stop-summary").replaceChildren(html("b", {}, lead), " ", html("code", {}, option), " or ", html("code", {}, flags), text);
    byId("stop-costs").textContent = costs;
    byId("plan-notes").replaceChildren(...plan.notes.map((note) => html("li", {}, note)));
    byId("budget").textContent = budgetText(plan);
    byId("slider").value = stop;
    byId("slider").setAttribute("aria-valuetext", `${option}. ${lead}:${text}. ${costs}`);
    byId("my-budget").setAttribute("aria-disabled", mine);
  }

  // One cost against the peak, over all the plans.
  drawPrice(id, makeAxis) {
    const field = PRICES[id];
    const { state } = this;
    const { plans } = state.record;
    const [element, top] = [byId(id), largest(plans.map((plan) => plan[field]))];
    if (element.parentElement.hidden) return;
    const [least, most] = [plans[0].peak, plans.at(-1).peak];
    const margin = Math.max(64, 0.05 * (most - least));
    const across = byteAxis(least - margin, most + margin, { count: 5, title: "peak" });
    const frame = new Frame(element, across, makeAxis(1.1 * top));
    const dots = plans.map((plan) => ({ cx: frame.x(plan.peak), cy: frame.y(plan[field]) }));
    const points = dots.map((dot) => `${dot.cx},${dot.cy}`).join(" ");
    frame.overlay.append(svg("polyline", { class: "line", points, stroke: "#aab3bf" }));
    for (const [stop, dot] of dots.entries()) {
      const fill = plans[stop].needs_spill ? "#fff" : "var(--blue)";
      frame.overlay.append(svg("circle", { ...dot, r: 0.2 * state.unit, fill, stroke: "var(--blue)" }));
    }
    frame.overlay.append(svg("circle", { ...dots[state.stop], r: 0.5 * state.unit, class: "outline" }));
    element.onclick = (event) => {
      const distances = plans.map((plan) => Math.abs(plan.peak - frame.at(event).x));
      state.choose(distances.indexOf(smallest(distances)));
    };
  }

  drawFates() {
    const fates = new Map(Object.entries(this.state.plan.fates));
    const chip = (fate, text) => html("span", { class: `fate ${fate}`, title: fate }, text);
    const counts = FATES.map((fate) =>
      chip(fate, `${[...fates.values()].filter((own) => own === fate).length} ${fate}`),
    );
    const { spill_bytes: spilled } = this.state.plan;
    if (spilled) counts.push(`through a spill store of ${size(spilled)}`);
    const none = "None. With one pass, every activation needs room for a chunk only, whatever the batch.";
    byId("fate-counts").replaceChildren(...(this.tensors.length ? counts : [none]));
    byId("fates").replaceChildren(...this.tensors.map((name) => chip(fates.get(name) ?? "unused", name)));
  }

  drawLayers() {
    const { layers } = this.state.plan;
    const widest = Math.max(1, largest(layers.map((row) => row.size)));
    const number = (value) => html("td", { class: "number roomy" }, value ? commas(value) : "");
    const rows = layers.flatMap((row) => {
      const indent = { style: `--depth:${row.depth}`, class: "nested" };
      const branch = html("tr", { class: "branch" }, html("td", { ...indent, colspan: 8 }, `in ${row.branch}`));
      const place = row.depth ? String(row.index).split(".").at(-1) : String(row.index);
      const bar = row.size ? html("i", { style: `width:${(100 * row.size) / widest}%` }) : "";
      const line = html(
        "tr",
        {},
        html("td", { ...indent, title: row.index }, place),
        html("th", {}, row.layer),
        html("td", { class: "together" }, row.output.replaceAll("x", " × ")),
        number(row.weights),
        number(row.samples),
        html("td", { class: "number" }, row.size ? size(row.size) : ""),
        html("td", { class: "bar roomy" }, bar),
        html("td", { class: "remarks" }, row.notes),
      );
      const block = html("tr", { class: "block" }, html("td", { colspan: 8 }, row.block));
      return [row.block && block, row.branch && branch, line].filter(Boolean);
    });
    byId("layer-rows").replaceChildren(...rows);
  }
}
