// Predicted against true, and the classes under the pointer in a mask.

class Points {
  constructor(element, target) {
    Object.assign(this, { element, target });
  }

  draw() {
    const { true: wanted, predicted } = this.target;
    const values = wanted.length ? [...wanted, ...predicted] : [0];
    const [low, high] = [smallest(values), largest(values)];
    const margin = 0.05 * (high - low || Math.abs(high) || 1);
    const axis = numberAxis(low - margin, high + margin, { count: 5, label: shortNumber });
    const left = Math.max(3.4, 1 + 0.56 * largest(axis.ticks.map((tick) => shortNumber(tick).length)));
    const frame = new Frame(this.element, { ...axis, title: "true" }, axis, { top: 1.8, left, right: left / 2 - 0.5 });
    frame.margins.append(label(-0.5 * rem(), -1.1 * rem(), "predicted", "middle"));
    const { margin: reach } = this.target;
    if (reach) {
      const corners = [[axis.from, -reach], [axis.to, -reach], [axis.to, reach], [axis.from, reach]];
      const points = corners.map(([at, off]) => `${frame.x(at)},${frame.y(at + off)}`).join(" ");
      frame.plot.append(svg("polygon", { class: "interval", points }));
    }
    frame.plot.append(svg("line", { class: "guide", y1: frame.height, x2: frame.width }));
    for (const [index, value] of wanted.entries()) {
      frame.plot.append(svg("circle", { class: "dot", cx: frame.x(value), cy: frame.y(predicted[index]), r: 3.2 }));
    }
  }
}

// A mask's pixels have the colours of the legend, so the pictures themselves say which class is where.
function nameClassesUnderPointer(sample) {
  const [, trueMask, predictedMask] = sample.querySelectorAll("img");
  const legend = [...document.querySelectorAll("[data-color]")];
  const pixel = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const nameAt = (mask, across, down) => {
    pixel.drawImage(mask, -Math.floor(across * mask.naturalWidth), -Math.floor(down * mask.naturalHeight));
    const rgb = [...pixel.getImageData(0, 0, 1, 1).data.slice(0, 3)];
    const color = `#${rgb.map((value) => value.toString(16).padStart(2, "0")).join("")}`;
    const names = legend.filter((key) => key.dataset.color === color).map((key) => key.textContent);
    return html("b", {}, html("bdi", {}, names.join(" or ")));
  };
  const point = (event) => {
    const picture = event.target;
    const box = picture.getBoundingClientRect();
    const scale = Math.min(box.width / picture.naturalWidth, box.height / picture.naturalHeight);
    const share = (fromMiddle, length) => clamp(0.5 + fromMiddle / (scale * length), 0, 0.9999);
    const across = share(event.clientX - box.left - box.width / 2, picture.naturalWidth);
    const down = share(event.clientY - box.top - box.height / 2, picture.naturalHeight);
    const [wanted, found] = [trueMask, predictedMask].map((mask) => nameAt(mask, across, down));
    sample.querySelector("output").replaceChildren("here: true ", wanted, ", predicted ", found);
  };
  for (const picture of sample.querySelectorAll("img")) onPointing(picture, point);
}
