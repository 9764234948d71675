// A score by epoch.

function curveOfRun(element, { history, labels, best_epoch: best }) {
  const { score } = element.dataset;
  const line = (key, part, color, dashes) => ({ name: labels[key] ?? part, values: history[key], color, dashes });
  const series = [line(score, "training", "var(--blue)", "none"), line(`val_${score}`, "validation", "var(--red)", "7 4")];
  return new Curve(element, series, best);
}

class Curve {
  // Each of `series` has a name, values, a colour and dashes. `best` is an epoch to mark, or null.
  constructor(element, series, best) {
    Object.assign(this, { element, best, score: element.dataset.score });
    this.series = series.filter(({ values }) => values?.length);
    this.epochs = largest(this.series.map(({ values }) => values.length));
    this.epoch = best ?? smallest(this.series.map(({ values }) => values.length));
    onPointing(element, (event) => this.mark(Math.round(this.frame.at(event).x)));
    onKeys(element, {
      ArrowLeft: (stride) => this.mark(this.epoch - stride),
      ArrowRight: (stride) => this.mark(this.epoch + stride),
      Home: () => this.mark(1),
      End: () => this.mark(this.epochs),
    });
  }

  text(value) {
    if (value === null) return "not finite";
    if (this.score === "accuracy") return `${Number((100 * value).toFixed(1))}%`;
    if (this.score === "mean_iou") return String(Number(value.toFixed(3)));
    const rounded = Number(value.toPrecision(4));
    return rounded && (rounded < 1e-3 || rounded >= 1e6) ? rounded.toExponential() : String(rounded);
  }

  // A loss that spans decades gets a logarithmic axis.
  valueAxis() {
    const finite = this.series.flatMap((series) => series.values).filter((value) => value !== null);
    const [low, high] = finite.length ? [smallest(finite), largest(finite)] : [0, 1];
    const logarithmic = this.score === "loss" && low > 0 && high > 30 * low;
    this.scale = logarithmic ? Math.log10 : (value) => value;
    if (logarithmic) {
      const options = { finest: 1, label: (power) => this.text(10 ** power) };
      return numberAxis(Math.floor(Math.log10(low)), Math.log10(high) + 0.1, options);
    }
    const top = this.score === "loss" ? 1.05 * high || 1 : 1;
    return numberAxis(Math.min(0, low), top, { label: (value) => this.text(value) });
  }

  draw() {
    const epochs = numberAxis(0.5, this.epochs + 0.5, { finest: 1, title: "epoch" });
    const frame = (this.frame = new Frame(this.element, epochs, this.valueAxis(), { left: 3.4 }));
    if (this.best) frame.plot.append(frame.upright(this.best, "guide"));
    for (const { values, color, dashes } of this.series) {
      const moves = values.map((value, index) => {
        if (value === null) return "";
        const joined = index > 0 && values[index - 1] !== null;
        return `${joined ? "L" : "M"}${frame.x(index + 1)} ${frame.y(this.scale(value))}`;
      });
      const look = { class: "line", stroke: color, "stroke-dasharray": dashes };
      frame.margins.append(svg("path", { d: moves.join(""), ...look }));
    }
    this.mark(this.epoch);
  }

  mark(wanted) {
    const { frame } = this;
    const epoch = (this.epoch = clamp(wanted, 1, this.epochs));
    const readout = [html("b", {}, `epoch ${epoch}`)];
    frame.overlay.replaceChildren();
    for (const { name, values, color, dashes } of this.series) {
      const value = values[epoch - 1];
      const stroke = svg("path", { d: "M0 5H26", class: "line", stroke: color, "stroke-dasharray": dashes });
      const key = svg("svg", { width: 30, height: 10, "aria-hidden": true }, stroke);
      readout.push(" ", html("span", {}, key, `${name} ${value === undefined ? "ended" : this.text(value)}`));
      if (value === null || value === undefined) continue;
      const dot = { cx: frame.x(epoch), cy: frame.y(this.scale(value)), r: 5, fill: color };
      frame.overlay.append(svg("circle", dot));
    }
    this.element.nextElementSibling.replaceChildren(...readout);
  }
}
