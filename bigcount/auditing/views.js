// Draw a box in three planes. Positions are input voxels [z, y, x], with voxel centres at integers.

const VIEWS = { xy: [2, 1], xz: [2, 0], yz: [1, 0] }; // the axes that run to the right and down
const GAP = 16; // pixels between and around the views
const CAPTION = 20;
const element = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const within = (spans, voxel) => spans.every(([start, stop], axis) => start <= voxel[axis] && voxel[axis] < stop);
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const nearestVoxel = (box, point) =>
  point.map((at, axis) => clamp(Math.floor(at + 0.5), box.view[axis][0], box.view[axis][1] - 1));

// Large nuclei are shown at a coarser step, and a cell is one pixel or plane of the picture.
const cellOf = (box, axis, at) =>
  clamp(Math.floor((at + 0.5 - box.view[axis][0]) / DATA.steps[axis]), 0, box.shape[axis] - 1);

async function decode(box) {
  const image = new Image();
  image.src = box.image;
  await image.decode();
  const context = new OffscreenCanvas(image.width, image.height).getContext("2d", { willReadFrequently: true });
  context.drawImage(image, 0, 0);
  return context.getImageData(0, 0, image.width, image.height).data;
}

// Everything that is drawn as a ring.
function ringsOf(box, entry) {
  const detections = box.detections.map(([id, ...at]) => {
    const kind = !box.ids.includes(id) ? "other" : entry.false.includes(id) ? "false" : "found";
    return { id, at, kind };
  });
  const missed = entry.missed.map((at, index) => ({ index, at, kind: within(box.frame, at) ? "missed" : "other" }));
  return [...detections, ...missed];
}

// From the plane through `at` to a ring's centre, where 1 is its end. It outlasts the blur of its nucleus,
// which would otherwise look missed.
const offPlane = (ring, axis, at) =>
  Math.abs(ring.at[axis] - at[axis]) / Math.max(0.75 * DATA.diameter[axis], 1.8 * DATA.steps[axis]);

// Returns screen pixels per voxel along each axis, in true proportion. The plane takes most of the stage.
function fitView(name, box) {
  const [depth, height, width] = box.view.map(([start, stop], axis) => (stop - start) * DATA.aspect[axis]);
  const [across, down] = [element("stage").clientWidth - 3 * GAP, element("stage").clientHeight - GAP];
  const plane = Math.min((0.68 * across) / width, down / height);
  const side = Math.min(plane, (across - plane * width) / Math.max(width, height), (down / 2 - CAPTION - 4) / depth);
  return DATA.aspect.map((step) => step * (name === "xy" ? plane : side));
}

function section(box, pixels, [right, down], cursor, { gain, black }) {
  const floor = box.black + black * (box.white - box.black);
  const greys = Uint8ClampedArray.from({ length: 256 }, (_, code) => {
    const value = box.least + (code / 255) ** 2 * (box.most - box.least);
    return 255 * Math.max((2 ** gain * (value - floor)) / (box.white - floor), 0) ** 0.8;
  });
  const strides = [box.shape[1] * box.shape[2], box.shape[2], 1];
  const fixed = 3 - right - down;
  const first = cellOf(box, fixed, cursor[fixed]) * strides[fixed];
  const image = new ImageData(box.shape[right], box.shape[down]);
  for (let row = 0, to = 0; row < image.height; row++) {
    for (let column = 0; column < image.width; column++, to += 4) {
      image.data.fill(greys[pixels[4 * (first + row * strides[down] + column * strides[right])]], to, to + 3);
      image.data[to + 3] = 255;
    }
  }
  const canvas = new OffscreenCanvas(image.width, image.height);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// A dark edge keeps a line visible on a bright nucleus.
function stroke(context, path, name, width, dash = []) {
  context.setLineDash(dash);
  for (const [style, extra] of [["#000a", 2], [name, 0]]) {
    Object.assign(context, { strokeStyle: style, lineWidth: width + extra });
    context.stroke(path);
  }
}

function drawView(name, { box, pixels, rings, cursor, contrast, bare, pointed, keyed }) {
  const zoom = fitView(name, box);
  const [right, down] = VIEWS[name];
  const fixed = 3 - right - down;
  const screen = (axis, at) => (at + 0.5 - box.view[axis][0]) * zoom[axis];
  const edges = (spans) => [right, down].map((axis) => spans[axis].map((at) => screen(axis, at - 0.5)));
  const [[, width], [, height]] = edges(box.view);
  const canvas = element(name);
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const context = canvas.getContext("2d");
  context.scale(canvas.width / width, canvas.height / height);
  const extent = (axis) => box.shape[axis] * DATA.steps[axis] * zoom[axis];
  context.imageSmoothingQuality = "high";
  context.drawImage(section(box, pixels, VIEWS[name], cursor, contrast), 0, 0, extent(right), extent(down));
  if (bare) return;

  const [[left, last], [top, bottom]] = edges(box.frame);
  const inside = within([box.frame[fixed]], [cursor[fixed]]);
  const frame = new Path2D();
  frame.rect(left, top, last - left, bottom - top);
  const around = new Path2D(inside ? frame : undefined);
  around.rect(0, 0, width, height);
  context.fillStyle = "#0004";
  context.fill(around, "evenodd");
  stroke(context, frame, inside ? "#fff" : colour("other"), inside ? 2 : 1, inside ? [] : [3, 6]);

  for (const ring of rings) {
    const off = offPlane(ring, fixed, cursor);
    if (off >= 1) continue;
    const [x, y] = [right, down].map((axis) => screen(axis, ring.at[axis]));
    const [a, b] = [right, down].map((axis) => ringRadius(axis, off) * zoom[axis]);
    const path = new Path2D();
    path.ellipse(x, y, a, b, 0, 0, 2 * Math.PI);
    const arm = Math.min(a, b) / 2;
    const arms = ring.kind === "false" ? [[arm, arm], [arm, -arm]] : "index" in ring ? [[arm, 0], [0, arm]] : [];
    for (const [across, along] of arms) {
      path.moveTo(x - across, y - along);
      path.lineTo(x + across, y + along);
    }
    const central = cellOf(box, fixed, ring.at[fixed]) === cellOf(box, fixed, cursor[fixed]);
    const weight = (central && ring.kind !== "other" ? 2.5 : 1.5) + (ring === pointed ? 1 : 0);
    stroke(context, path, colour(ring.kind), weight, ring.kind === "other" ? [7, 4] : []);
  }

  const [x, y] = [right, down].map((axis) => screen(axis, cursor[axis]));
  const ticks = new Path2D(`M${x} 0v10M${x} ${height}v-10M0 ${y}h10M${width} ${y}h-10`);
  stroke(context, ticks, "#fff", 1.5);
  if (keyed || name !== "xy") stroke(context, new Path2D(`M${x - 6} ${y}h12M${x} ${y - 6}v12`), "#fff", 1);
  if (name === "xy" && DATA.calibrated) drawScale(context, width, height, zoom[2] / DATA.aspect[2]);
}

// In voxels. A ring shrinks away from its central plane, as a nucleus does.
function ringRadius(axis, off) {
  return Math.max(0.42 * DATA.diameter[axis], 0.7) * Math.sqrt(1 - 0.85 * off ** 2);
}

function drawScale(context, width, height, perMicrometre) {
  const most = width / 5 / perMicrometre;
  const decade = 10 ** Math.floor(Math.log10(most));
  const length = [5, 2, 1].find((digit) => digit * decade <= most) * decade;
  stroke(context, new Path2D(`M14 ${height - 16}h${length * perMicrometre}`), "#fff", 3);
  Object.assign(context, { fillStyle: "#fff", font: "12px system-ui", shadowColor: "#000", shadowBlur: 3 });
  context.fillText(`${+length.toPrecision(1)} µm`, 14, height - 24);
}
