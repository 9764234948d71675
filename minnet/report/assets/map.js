// The arena map: address against step, and the inspector beside it.

class ArenaMap {
  constructor(state) {
    this.state = state;
    this.element = byId("map");
    this.dragStart = null;
    this.listenToPointer();
    const keys = {
      ...state.stepKeys(),
      ArrowUp: (stride) => this.climb(stride),
      ArrowDown: (stride) => this.climb(-stride),
      "+": () => this.zoomBy(0.5),
      "=": () => this.zoomBy(0.5),
      "-": () => this.zoomBy(2),
      0: () => state.zoom(null),
      Escape: () => state.zoom(null),
    };
    onKeys(this.element, keys);
    const buttons = { "zoom-in": 0.5, "zoom-out": 2, "zoom-reset": null };
    for (const [id, factor] of Object.entries(buttons)) {
      byId(id).addEventListener("click", () => (factor ? this.zoomBy(factor) : state.zoom(null)));
      onKeys(byId(id), keys); // a click leaves the focus on the button
    }
  }

  draw() {
    const { state } = this;
    const { first, last, low, high } = state.view;
    this.frame = new Frame(this.element, stepAxis(first, last), byteAxis(low, high), { top: 3.5 });
    const names = svg("g");
    for (const buffer of state.plan.buffers) {
      const box = this.box(buffer);
      if (!box) continue;
      const roomy = box.width > 4 && box.height > 4;
      const fill = paint(state, buffer.kind);
      const opacity = faded(state, buffer.kind) ? 0.12 : 1;
      const look = { fill, "fill-opacity": opacity, stroke: roomy ? "#fff" : "none" };
      this.frame.plot.append(svg("rect", { ...box, ...look, "data-name": buffer.name }));
      const [start = buffer.start, end = buffer.end] = buffer.in_use;
      const idle = [{ ...buffer, end: start }, { ...buffer, start: end }].map((part) => this.box(part));
      for (const part of idle.filter(Boolean)) this.frame.plot.append(svg("rect", { ...part, class: "idle" }));
      const used = this.box({ ...buffer, start, end });
      if (used && opacity === 1) names.append(...this.name(buffer, used));
    }
    this.drawFrozen();
    this.frame.plot.append(names);
    this.drawBand("stage", -3.4, 1.4);
    this.drawBand("block", -1.9, 1.2);
  }

  // The part of the weights that training leaves alone. The weights lie at address 0.
  drawFrozen() {
    const { record, plan, unit } = this.state;
    const box = this.box({ start: 0, end: plan.steps.length, offset: record.frozen_from, size: record.frozen_bytes });
    if (!box) return;
    this.frame.plot.append(svg("rect", { ...box, class: "frozen" }));
    if (box.height < unit) return;
    const text = this.frame.width > 30 * unit ? `frozen · ${size(record.frozen_bytes)}` : "frozen";
    this.frame.plot.append(label(box.x + 0.3 * unit, box.y + box.height / 2, text, "start", { style: "fill:#fff" }));
  }

  // The visible part of a buffer in pixels, or null.
  box({ start, end, offset, size: bytes }) {
    const { frame } = this;
    const [x, right] = [start, end].map((step) => clamp(frame.x(step), 0, frame.width));
    const [y, bottom] = [offset + bytes, offset].map((at) => clamp(frame.y(at), 0, frame.height));
    return right > x && bottom > y ? { x, y, width: right - x, height: bottom - y } : null;
  }

  // The fullest label that fits the box, a text element for each line.
  name(buffer, box) {
    const line = 0.95 * this.state.unit;
    if (box.height < line) return [];
    const narrow = (text) => 0.53 * line * (text.length + 1) < box.width;
    const fits = (lines) => lines.length * line <= box.height && lines.every(narrow);
    const short = shortName(buffer.name);
    const forms = [[`${buffer.name} · ${size(buffer.size)}`], [buffer.name], [short], short.split(/ |(?=\.\w+$)/)];
    const lines = forms.find(fits) ?? [];
    const ink = { style: `fill:${this.state.kinds[buffer.kind].ink}` };
    const look = this.state.patterns ? { class: "strong" } : ink;
    const [x, y] = [box.x + box.width / 2, box.y + (box.height - (lines.length - 1) * line) / 2];
    return lines.map((text, row) => label(x, y + row * line, text, "middle", look));
  }

  // A band above the map, with a box for each stretch of steps that agree in a field.
  drawBand(field, top, rems) {
    const { frame, state } = this;
    const { steps } = state.plan;
    const [y, height] = [top * state.unit, rems * state.unit];
    let start = 0;
    for (const [index, { [field]: name }] of steps.entries()) {
      if (steps[index + 1]?.[field] === name) continue;
      const [x, right] = [start, index + 1].map((at) => clamp(frame.x(at), 0, frame.width));
      if (name) frame.margins.append(svg("rect", { class: "stage", x, y, width: right - x, height, [`data-${field}`]: name }));
      if (right - x > 0.5 * state.unit * name.length + 3) frame.margins.append(label((x + right) / 2, y + height / 2, name));
      start = index + 1;
    }
    const title = field === "block" ? "layer" : field;
    if (steps.some((step) => step[field])) frame.margins.append(label(-0.5 * state.unit, y + height / 2, title, "end"));
  }

  // Outlines a buffer and its other lifetimes, and describes it.
  mark(buffer = this.state.buffer) {
    const { frame, state } = this;
    frame.overlay.replaceChildren(frame.upright(state.step + 0.5, "guide"));
    for (const twin of state.plan.buffers.filter((other) => other.name === buffer.name)) {
      const box = this.box(twin);
      const className = twin === buffer ? "outline" : "outline twin";
      if (box) frame.overlay.append(svg("rect", { ...box, class: className }));
    }
    if (buffer !== this.described || state.patterns !== this.patterned) this.describe(buffer);
  }

  describe(buffer) {
    const { state } = this;
    [this.described, this.patterned] = [buffer, state.patterns];
    const last = buffer.end - 1;
    const steps = last > buffer.start ? `steps ${buffer.start} to ${last}` : `step ${last}`;
    const facts = {
      Shape: buffer.shape,
      "Written by": buffer.writer,
      "Last read by": buffer.last_reader,
      Alive: buffer.resident ? "the whole run" : steps,
      Bytes: `${commas(buffer.size)}, aligned`,
      Offset: commas(buffer.offset),
    };
    const rows = Object.entries(facts).filter(([, text]) => text).flatMap(([term, text]) => [
      html("dt", {}, term),
      html("dd", {}, ...breakable(text)),
    ]);
    byId("picked").replaceChildren(swatch(state, buffer.kind), html("b", {}, size(buffer.size)), ` ${buffer.name}`);
    byId("inspector").replaceChildren(
      html("p", {}, swatch(state, buffer.kind), buffer.kind),
      html("h3", {}, ...breakable(buffer.name)),
      html("p", { class: "size" }, size(buffer.size)),
      html("p", { class: "arithmetic" }, buffer.arithmetic.replaceAll(" x ", " × ")),
      html("p", {}, buffer.why),
      html("dl", {}, ...rows),
    );
  }

  listenToPointer() {
    const { element, state } = this;
    element.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      this.dragStart = event;
      element.setPointerCapture(event.pointerId);
    });
    element.addEventListener("pointermove", (event) => {
      const region = this.dragged(event);
      if (!region) return this.mark(this.under(event));
      const { first: start, last: end, low: offset, high } = region;
      const box = this.box({ start, end, offset, size: high - offset });
      if (box) this.frame.overlay.replaceChildren(svg("rect", { ...box, class: "brush" }));
    });
    element.addEventListener("pointerup", (event) => {
      if (!this.dragStart) return;
      const region = this.dragged(event);
      this.dragStart = null;
      if (region) state.zoom(region);
      else state.select(Math.floor(this.frame.at(event).x), this.under(event));
    });
    element.addEventListener("pointercancel", () => (this.dragStart = null));
    element.addEventListener("pointerleave", () => this.mark());
    element.addEventListener("dblclick", () => state.zoom(null));
  }

  // The region that is being dragged out, if any. A level drag keeps all the addresses in view.
  dragged(event) {
    const start = this.dragStart;
    if (!start || Math.abs(event.clientX - start.clientX) < 8) return null;
    const [a, b] = [this.frame.at(start), this.frame.at(event)];
    const level = Math.abs(event.clientY - start.clientY) < 8;
    const { low, high } = level ? this.state.view : { low: Math.min(a.y, b.y), high: Math.max(a.y, b.y) };
    return { first: Math.floor(Math.min(a.x, b.x)), last: Math.ceil(Math.max(a.x, b.x)), low, high };
  }

  // The buffer under the pointer; failing that, one within three pixels.
  under(event) {
    const { x, y } = this.frame.at(event);
    const { low, high } = this.state.view;
    const away = (buffer) => Math.max(buffer.offset - y, y - buffer.offset - buffer.size, 0);
    const near = this.state.aliveAt(Math.floor(x)).sort((a, b) => away(a) - away(b))[0];
    return near && away(near) <= (3 * (high - low)) / this.frame.height ? near : undefined;
  }

  climb(stride) {
    const { state } = this;
    const alive = state.aliveAt(state.step).filter((buffer) => !faded(state, buffer.kind));
    alive.sort((a, b) => a.offset - b.offset);
    const next = clamp(alive.indexOf(state.buffer) + stride, 0, alive.length - 1);
    state.select(state.step, alive[next]);
  }

  // Goes on from the view. The selected buffer keeps its place if it is in sight, or else the middle does.
  zoomBy(factor) {
    const { view: { first, last, low, high }, step, buffer } = this.state;
    const [bottom, top] = [Math.max(low, buffer.offset), Math.min(high, buffer.offset + buffer.size)];
    const inSight = first <= step && step < last && bottom < top;
    const [x, y] = inSight ? [step + 0.5, (bottom + top) / 2] : [(first + last) / 2, (low + high) / 2];
    const [left, right] = [Math.floor(x - (x - first) * factor), Math.ceil(x + (last - x) * factor)];
    this.state.zoom({ first: left, last: right, low: y - (y - low) * factor, high: y + (high - y) * factor });
  }
}
