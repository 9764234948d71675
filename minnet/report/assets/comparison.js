// Several runs' curves, on one pair of axes for each score.

const DASHES = ["none", "7 4", "2 4", "10 4 2 4"]; // for readers who cannot rely on colour

const runs = await unpack();
const curves = [...document.querySelectorAll(".curve")].map((element) => {
  const series = runs.map(({ name, history }, index) => {
    return { name, values: history[element.dataset.key], color: `var(--run-${index})`, dashes: DASHES[index % DASHES.length] };
  });
  return new Curve(element, series, null);
});
const draw = () => curves.forEach((curve) => curve.draw());
addEventListener("resize", draw);
draw();
hintAtScrolling();
