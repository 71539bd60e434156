"use strict";

const COLOURS = ["#dfe3e9", "#fdf0b8", "#fdd870", "#f9a648", "#e8602c", "#a81830"];
const BUSIEST = 10;
const REFRESH_MS = 60000;
const byId = (id) => document.getElementById(id);

let data = null;
let view = null;
// A cell's position outlasts a refresh, and its number does not.
let chosen = null;

// Text goes in as text nodes only, because names come from the user's files.
function element(tag, attributes = {}, ...children) {
  const isShape = ["polygon", "rect", "text"].includes(tag);
  const node = isShape ? document.createElementNS(byId("map").namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function fill(id, nodes) {
  const fragment = document.createDocumentFragment();
  for (const node of nodes) fragment.append(node);
  byId(id).replaceChildren(fragment);
}

const step = (value) => data.steps.filter((least) => value >= least).length;
const format = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : 1 });

function warn(text) {
  byId("warning").textContent = text;
  byId("warning").hidden = !text;
}

function load(fresh) {
  const frame = data ? fresh.frames.indexOf(data.frames[byId("slider").value]) : 0;
  const keepsView = data && data.width === fresh.width && data.height === fresh.height;
  data = fresh;
  document.title = byId("title").textContent = data.title;
  byId("about").textContent = data.about;
  warn(data.warnings.join(" "));
  byId("slider").max = data.frames.length - 1;
  byId("slider").value = Math.max(frame, 0);
  fill("outlines", data.outlines.map((points) => element("polygon", { points })));
  fill("cells", data.x.map((x, cell) =>
    element("rect", { x: x + 0.03, y: data.y[cell] + 0.03, width: 0.94, height: 0.94, "data-cell": cell })));
  const labels = [`under ${format(data.steps[0])}`, ...data.steps.map((least) => `${format(least)}+`)];
  fill("legend", [
    element("b", {}, `${data.measure}, in cells of ${format(data.cell_metres / 1000)} km`),
    ...labels.map((label, n) => element("span", {}, element("i", { style: `background:${COLOURS[n]}` }), label)),
  ]);
  document.querySelector("main").hidden = false;
  if (!keepsView) look({ x: -1, y: -1, width: data.width + 2, height: data.height + 2 });
  draw();
}

function draw() {
  const frame = byId("slider").value;
  const values = data.values[frame];
  const marked = data.positions.indexOf(chosen);
  byId("frame").textContent = data.frames[frame];
  byId("slider").setAttribute("aria-valuetext", data.frames[frame]);
  Array.from(byId("cells").children).forEach((square, cell) => {
    square.setAttribute("fill", COLOURS[step(values[cell])]);
    square.classList.toggle("chosen", cell === marked);
  });
  const busiest = [...values.keys()].filter((cell) => values[cell] > 0)
    .sort((a, b) => values[b] - values[a]).slice(0, BUSIEST);
  fill("ranks", busiest.map((cell, rank) => element("text",
    { x: data.x[cell] + 0.5, y: data.y[cell] + 0.5, fill: step(values[cell]) > 3 ? "#fff" : "#1d2430" }, rank + 1)));
  fill("busiest", busiest.map((cell) => element("li", {}, element("button",
    { "data-cell": cell, class: cell === marked ? "chosen" : "" }, place(cell), element("b", {}, format(values[cell]))))));
  fill("detail", marked < 0 ? [element("small", {}, "Choose a cell to see more.")] : detail(marked, frame));
}

function place(cell) {
  return data.near
    ? element("span", {}, data.near[cell], element("small", {}, data.positions[cell]))
    : element("span", {}, data.positions[cell]);
}

function detail(cell, frame) {
  const chances = (data.levels ?? []).map((level, n) => {
    const percent = data.percents[frame][cell][n];
    return element("div", {}, level, element("meter", { max: 100, value: percent }), `${percent}%`);
  });
  return [element("h2", {}, place(cell)), element("p", {}, `${data.measure}: ${format(data.values[frame][cell])}`), ...chances];
}

function choose(event) {
  const target = event.target.closest("[data-cell]");
  if (!target) return;
  chosen = data.positions[target.dataset.cell];
  draw();
  if (target.tagName === "BUTTON") document.querySelector("#busiest .chosen").focus();
}

function look(box) {
  view = box;
  byId("map").setAttribute("viewBox", `${box.x} ${box.y} ${box.width} ${box.height}`);
}

function zoom(factor, centre = { x: view.x + view.width / 2, y: view.y + view.height / 2 }) {
  if (factor < 1 ? view.width < 4 : view.width > 20 * data.width) return;
  const towards = (axis) => centre[axis] + (view[axis] - centre[axis]) * factor;
  look({ x: towards("x"), y: towards("y"), width: view.width * factor, height: view.height * factor });
}

async function refresh() {
  const token = sessionStorage.getItem("token");
  try {
    const response = await fetch(`v1/map${location.search}`, { headers: token ? { Authorization: `Bearer ${token}` } : {} });
    byId("sign-in").hidden = response.status !== 401;
    const body = await response.json();
    if (response.ok) load(body);
    else if (response.status === 401) warn(token ? "That is not the site's token." : "");
    else warn(typeof body.detail === "string" ? body.detail : "The time or hours in this page's address cannot be read.");
  } catch {
    warn("The site's service does not answer, so this forecast is not being updated.");
  }
}

byId("slider").addEventListener("input", draw);
byId("cells").addEventListener("click", choose);
byId("busiest").addEventListener("click", choose);
byId("in").addEventListener("click", () => zoom(1 / 1.5));
byId("out").addEventListener("click", () => zoom(1.5));
byId("map").addEventListener("wheel", (event) => {
  event.preventDefault();
  const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(byId("map").getScreenCTM().inverse());
  zoom(event.deltaY > 0 ? 1.2 : 1 / 1.2, pointer);
}, { passive: false });
byId("map").addEventListener("pointermove", (event) => {
  if (!event.buttons) return;
  const scale = byId("map").getScreenCTM().a;
  look({ ...view, x: view.x - event.movementX / scale, y: view.y - event.movementY / scale });
});
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", encodeURI(byId("token").value.trim()));
  refresh();
});

const embedded = JSON.parse(byId("data").textContent);
if (embedded) {
  load(embedded);
} else {
  refresh();
  setInterval(refresh, REFRESH_MS);
}
