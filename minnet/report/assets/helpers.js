// Making elements and writing numbers. Text only ever enters the page as text nodes.

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const commas = (number) => number.toLocaleString("en-US");
const rem = () => parseFloat(getComputedStyle(document.documentElement).fontSize);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function counted(number, noun) {
  return `${commas(number)} ${noun}${number === 1 ? "" : noun.endsWith("s") ? "es" : "s"}`;
}

function percent(share) {
  return share > 0 && share < 0.005 ? "under 1%" : `${Math.round(100 * share)}%`;
}

function shortNumber(value) {
  const rounded = Number(value.toPrecision(10));
  const extreme = rounded && (Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e7);
  return extreme ? rounded.toExponential() : rounded.toLocaleString("en-US", { maximumFractionDigits: 10 });
}

// The same without idle zeros: 1 GiB, not 1.00 GiB.
function roundSize(bytes, up = false) {
  return size(bytes, up).replace(/\.0+ |(\.\d)0 /, "$1 ");
}

// A buffer's name without its branch, as in minnet.planning.summary.short_name.
function shortName(name) {
  return name.replace(/^(?:\d+\.(?:body\.|shortcut\.)?)+(?=\d+\.)/, "…");
}

// A dotted name as pieces that may break across lines after each dot.
function breakable(name) {
  return name.split(/(?<=\.)/).flatMap((piece) => [piece, html("wbr")]);
}

// Three digits, as in minnet.memory.format_size. With `up`, never less than `bytes`.
function size(bytes, up = false) {
  if (bytes < 1024) return `${Math.round(bytes)} B`;
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  for (const [power, unit] of units.entries()) {
    for (const decimals of [2, 1, 0]) {
      const scaled = (bytes / 1024 ** power) * 10 ** decimals;
      const nearest = scaled % 1 === 0.5 ? 2 * Math.round(scaled / 2) : Math.round(scaled);
      const digits = up ? Math.ceil(scaled) : nearest;
      if (digits < (decimals ? 1000 : 1024)) {
        return `${(digits / 10 ** decimals).toFixed(decimals)} ${unit}`;
      }
    }
  }
  return `${Math.round(bytes / 1024 ** 5)} PiB`;
}

// A finger does not hover, so a tap counts as pointing.
function onPointing(element, action) {
  for (const kind of ["pointermove", "pointerdown"]) element.addEventListener(kind, action);
}

// Runs the action for a key, giving it a stride: 10 with Shift, otherwise 1.
function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    const action = actions[event.key.length === 1 ? event.key.toLowerCase() : event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action(event.shiftKey ? 10 : 1);
  });
}

// The data that the page carries.
async function unpack() {
  const bytes = Uint8Array.from(atob(byId("record").textContent), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

// Says, under each table that is cut off, that it goes on.
function hintAtScrolling() {
  for (const box of document.querySelectorAll(".scroll")) {
    const hint = html("p", { class: "more" });
    const update = () => {
      const below = box.scrollHeight - box.clientHeight - box.scrollTop > 2;
      const beside = box.scrollWidth - box.clientWidth - box.scrollLeft > 2;
      hint.textContent = below || beside ? `Scroll for more ${below ? "↓" : ""}${beside ? "→" : ""}` : "";
    };
    box.after(hint);
    box.addEventListener("scroll", update);
    new ResizeObserver(update).observe(box);
  }
}
