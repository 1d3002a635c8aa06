// Pictures are drawn in true lengths. In one across an axis, the other two run down and to the right.
const AXES = "zyx";
const inPlane = (axis) => [0, 1, 2].filter((other) => other !== axis);
const all = (selector) => [...document.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);

function element(name, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.append(...children);
  return made;
}

function picture(href, axis, start, shape) {
  const [down, right] = inPlane(axis).map((along) => DATA.voxel[along]);
  const place = { x: start[1] * right, y: start[0] * down, width: shape[1] * right, height: shape[0] * down };
  return element("image", { href, ...place, preserveAspectRatio: "none" });
}

function ring(axis, centre, share, kind) {
  const [cy, cx] = inPlane(axis).map((along) => centre[along] * DATA.voxel[along]);
  const [ry, rx] = inPlane(axis).map((along) => (share * DATA.diameter[along] * DATA.voxel[along]) / 2);
  return element("ellipse", { class: `ring ${kind}`, cx, cy, rx, ry });
}

function ruler(width, height) {
  const power = 10 ** Math.floor(Math.log10(width / 4));
  const length = power * ([5, 2].find((factor) => factor * power <= width / 4) ?? 1);
  const size = Math.max(width, height) / 40;
  const label = element("text", { y: -size / 2, "font-size": size }, `${+length.toPrecision(1)} ${DATA.unit}`);
  const transform = `translate(${size} ${height - size})`;
  return element("g", { class: "ruler", transform }, element("path", { d: `M0 0h${length}` }), label);
}

function drawSlice(figure, place, axis) {
  const index = figure.querySelector("input").valueAsNumber;
  const at = place.planes[axis].positions[index];
  const [height, width] = inPlane(axis).map((along) => place.shape[along] * DATA.voxel[along]);
  // An inner svg clips the rings to the picture. A voxel's centre lies half a voxel inside it.
  const clipped = element("svg", { width, height });
  clipped.append(picture(place.planes[axis].images[index], axis, [0, 0], inPlane(axis).map((a) => place.shape[a])));
  // Blur shows a nucleus beyond its radius, and there it should not look missed.
  const radius = Math.max(DATA.diameter[axis] / 2, 0.75);
  for (const mark of place.marks) {
    const off = Math.abs(mark[axis] - at) / radius;
    const centre = mark.map((along) => along + 0.5);
    if (off < 1.4) clipped.append(ring(axis, centre, Math.sqrt(1 - (off / 1.55) ** 2), off > 0.8 ? "off" : "on"));
  }
  const svg = figure.querySelector("svg");
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  svg.replaceChildren(clipped, ...(axis === 0 ? [ruler(width, height)] : []));
  const position = DATA.origin[axis] + place.start[axis] + at;
  figure.querySelector("span").textContent = `${["xy", "xz", "yz"][axis]} at ${AXES[axis]} = ${position}`;
}

function showPlace(chosen) {
  const place = DATA.places[chosen];
  const [deep, high, wide] = place.shape.map((side, axis) => side * DATA.voxel[axis]);
  byId("slices").classList.toggle("flat", deep < 0.8 * Math.min(high, wide));
  all("#slices figure").forEach((figure, axis) => {
    const slider = figure.querySelector("input");
    slider.max = place.planes[axis].positions.length - 1;
    slider.value = place.planes[axis].first;
    slider.oninput = () => drawSlice(figure, place, axis);
    slider.oninput();
  });
  all(".place").forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
  const spans = place.start.map((start, axis) => {
    const first = DATA.origin[axis] + start;
    return `${AXES[axis]} ${first}:${first + place.shape[axis]}`;
  });
  const crop = all(".place").length ? `Crop ${chosen + 1} is at ${spans.join(", ")}.` : "";
  byId("where").textContent = crop + (place.has_all_marks ? "" : " There are too many detections here to mark all.");
}

function drawGallery() {
  const reach = 1.5 * DATA.diameter[2] * DATA.voxel[2];
  all("#gallery figure").forEach((figure, row) =>
    figure.querySelectorAll("svg").forEach((svg, axis) => {
      const tile = DATA.gallery[row].tiles[axis];
      svg.setAttribute("viewBox", `${-reach} ${-reach} ${2 * reach} ${2 * reach}`);
      svg.append(picture(tile.image, axis, tile.start, tile.shape), ring(axis, [0, 0, 0], 1.15, "on"));
    }),
  );
}

async function copyMethods() {
  getSelection().selectAllChildren(byId("methods"));
  try {
    await navigator.clipboard.writeText(byId("methods").textContent);
    byId("copy").textContent = "Copied";
  } catch {
    byId("copy").textContent = document.execCommand("copy") ? "Copied" : "Selected: copy it with your keyboard";
  }
}

all(".place").forEach((button, index) => (button.onclick = () => showPlace(index)));
byId("marks").onchange = () => document.body.classList.toggle("unmarked", !byId("marks").checked);
byId("marks").onchange();
byId("copy").onclick = copyMethods;
showPlace(0);
drawGallery();
