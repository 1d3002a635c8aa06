// Keys, mouse and buttons.

const WHEEL_STEP = 40; // pixels of a touchpad's scroll for each plane
const state = { number: 0, box: null, pixels: null, cursor: null, seen: new Set(), bare: false, keyed: false };
let hint = "";
let savedText = null;
let scrolled = 0;

const planeOf = (z) => cellOf(state.box, 0, z);
const rings = () => ringsOf(state.box, marksOf(state.number));
const place = () => ({ number: state.number, cursor: [...state.cursor] });
const plural = (many, word) => `${many} ${word}${many === 1 ? "" : "s"}`;

function notify(text) {
  Object.assign(element("notice"), { textContent: text, hidden: !text });
}

function depthOf(plane) {
  const [start, stop] = state.box.view[0];
  const first = start + plane * DATA.steps[0];
  return Math.floor((first + Math.min(first + DATA.steps[0], stop) - 1) / 2);
}

function framedPlanes() {
  return [...Array(state.box.shape[0]).keys()].filter((plane) => within([state.box.frame[0]], [depthOf(plane)]));
}

async function openBox(number, cursor) {
  if (number < 1 || number > DATA.boxes.length) return;
  const box = DATA.boxes[number - 1];
  if (box !== state.box) Object.assign(state, { number, box, pixels: null, seen: new Set(), warned: false, toured: -1 });
  const middle = box.frame.map(([start, stop]) => (start + stop - 1) >> 1);
  state.cursor = cursor ?? [depthOf(framedPlanes()[0] ?? planeOf(middle[0])), middle[1], middle[2]];
  hint = "";
  const pixels = await decode(box);
  if (box !== state.box) return;
  state.pixels = pixels;
  show();
  element("boxes").scrollTop = element("boxes").children[number - 1].offsetTop - 50;
}

// The ring that a click at the cursor would hit, as it is drawn in the plane.
function ringAtCursor(candidates) {
  const distance = (ring) => {
    const off = offPlane(ring, 0, state.cursor);
    const apart = [1, 2].map((axis) => (ring.at[axis] - state.cursor[axis]) / (ringRadius(axis, off) + 0.5));
    return off < 1 && Math.hypot(...apart) <= 1 ? Math.hypot(...apart, off) : Infinity;
  };
  return candidates.filter((ring) => distance(ring) < Infinity).sort((a, b) => distance(a) - distance(b))[0];
}

function show() {
  if (!state.pixels) return;
  const contrast = { gain: +element("gain").value, black: +element("black").value };
  const scene = { ...state, rings: rings(), contrast };
  scene.pointed = ringAtCursor(scene.rings);
  for (const name in VIEWS) drawView(name, scene);
  showBox(scene.rings);
  document.body.dataset.box = state.number;
}

function showBox(all) {
  const [z] = state.cursor;
  const [start, stop] = state.box.frame[0];
  const { done } = marksOf(state.number);
  const many = (kind) => all.filter((ring) => ring.kind === kind).length;
  const framed = framedPlanes();
  state.seen.add(planeOf(z));
  element("heading").textContent = `Box ${state.number} of ${DATA.boxes.length}${done ? " · done ✓" : ""}`;
  element("tally").textContent = `${state.box.ids.length} detected · ${many("false")} false · ${many("missed")} missed`;
  element("plane").textContent = `z ${z} · ${z < start ? "above" : z < stop ? "in" : "below"} the frame`;
  element("hint").textContent = hint;
  element("undo").disabled = !undoable.length;
  element("reopen").hidden = !done;
  paintCells("planes", state.box.shape[0], (cell, plane) => {
    const own = all.some((ring) => ring.kind !== "other" && planeOf(ring.at[0]) === plane);
    cell.textContent = own ? "●" : "";
    return { inside: framed.includes(plane), seen: state.seen.has(plane), here: plane === planeOf(z) };
  });
}

function showProgress() {
  const [total, done] = [DATA.boxes.length, doneInOrder()];
  const finished = DATA.boxes.filter((_, at) => marksOf(at + 1).done).length;
  const saved = savedText === marksText();
  paintCells("boxes", total, (cell, at) => {
    const entry = marksOf(at + 1);
    cell.title = `Box ${at + 1}`;
    return { done: entry.done, corrected: entry.false.length + entry.missed.length > 0, here: at + 1 === state.number };
  });
  element("progress").textContent = done === total ? "All boxes are done" : `${finished} of ${total} boxes done`;
  let advice = `Go in order. From box ${DATA.fewest} on, you can save and get a first estimate.`;
  if (total === DATA.fewest) advice = "Finish all boxes, then save your marks.";
  if (saved) advice = "Your marks are saved.";
  else if (done >= DATA.fewest) advice = done === total ? 'Press "Save marks".' : 'To stop early, press "Save marks".';
  if (finished > done) advice = `Box ${done + 1} is not done, and the boxes after it count only once it is.`;
  element("advice").textContent = advice;
  element("finish").hidden = done < total && !(saved && done >= DATA.fewest);
  element("save").classList.toggle("main", done === total && !saved);
}

function paintCells(id, many, classesOf) {
  const row = element(id);
  if (row.children.length !== many) row.replaceChildren(...Array.from({ length: many }, () => document.createElement("span")));
  [...row.children].forEach((cell, at) => {
    for (const [name, on] of Object.entries(classesOf(cell, at))) cell.classList.toggle(name, on);
  });
}

function change(fields) {
  changeMarks([{ ...marksOf(state.number), ...fields }], place());
}

function markMissed() {
  const { missed } = marksOf(state.number);
  if (missed.some((voxel) => same(voxel, state.cursor))) return;
  change({ missed: [...missed, [...state.cursor]] });
  hint = within(state.box.frame, state.cursor) ? "" : "Its centre is outside the frame, so it does not count here.";
}

function markAtCursor() {
  const [ring, entry] = [ringAtCursor(rings()), marksOf(state.number)];
  hint = "";
  if (!ring) markMissed();
  else if ("index" in ring) change({ missed: entry.missed.filter((_, index) => index !== ring.index) });
  else if (ring.kind === "found") change({ false: [...entry.false, ring.id] });
  else if (ring.kind === "false") change({ false: entry.false.filter((id) => id !== ring.id) });
  else hint = "That detection belongs to another box.";
}

function finishBox() {
  const unseen = framedPlanes().filter((plane) => !state.seen.has(plane)).length;
  if (!marksOf(state.number).done) {
    if (unseen && !state.warned) {
      state.warned = true;
      hint = `You have not seen ${plural(unseen, "plane")} of the frame. Step on with ↓, or press again.`;
      return;
    }
    change({ done: true });
  }
  hint = doneInOrder() === DATA.boxes.length ? 'That was the last box. Press "Save marks".' : "";
  openBox(doneInOrder() + 1);
}

function undo() {
  const before = undoMarks();
  if (before) openBox(before.number, before.cursor);
}

function toPlane(plane) {
  state.cursor[0] = depthOf(clamp(plane, 0, state.box.shape[0] - 1));
}

function nudge(axis, sign) {
  const moved = [...state.cursor];
  moved[axis] += sign * Math.max(Math.round(DATA.diameter[axis] / 6), 1);
  Object.assign(state, { cursor: nearestVoxel(state.box, moved), keyed: true });
}

function nextRing() {
  const own = rings().filter((ring) => ring.kind !== "other");
  if (!own.length) return;
  state.toured = (state.toured + 1) % own.length;
  Object.assign(state, { cursor: nearestVoxel(state.box, own[state.toured].at), keyed: true });
}

function point(name, event) {
  const bounds = element(name).getBoundingClientRect();
  const shares = [(event.clientX - bounds.left) / bounds.width, (event.clientY - bounds.top) / bounds.height];
  const at = [...state.cursor];
  VIEWS[name].forEach((axis, side) => {
    const [start, stop] = state.box.view[axis];
    at[axis] = start - 0.5 + shares[side] * (stop - start);
  });
  Object.assign(state, { cursor: nearestVoxel(state.box, at), keyed: name !== "xy" });
}

function save() {
  savedText = marksText();
  const href = URL.createObjectURL(new Blob([savedText], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: "audit-marks.json" }).click();
}

async function load(file) {
  try {
    const entries = parseMarks(await file.text());
    const clashes = (entry) => marks.has(entry.box) && !isBlank(marks.get(entry.box)) && !same(marks.get(entry.box), entry);
    const many = entries.filter(clashes).length;
    const replace = many && confirm(`The file and this page differ in ${many} of your boxes. Take the file's marks there?`);
    const taken = entries.filter((entry) => replace || !clashes(entry));
    notify(`Loaded the marks of ${taken.length} of the boxes from ${file.name}.`);
    changeMarks(taken, place());
    openBox(Math.min(doneInOrder() + 1, DATA.boxes.length));
  } catch (error) {
    notify(`${file.name} ${error.message}; choose a file that this page saved.`);
  }
  showProgress();
}

// Input is dropped for the moment in which a box is not yet on the screen.
const acting = (action) => (event) => {
  if (!state.pixels) return;
  action(event);
  show();
  if (event.type !== "pointermove") showProgress();
};

const KEYS = {
  ArrowUp: () => toPlane(planeOf(state.cursor[0]) - 1),
  ArrowDown: () => toPlane(planeOf(state.cursor[0]) + 1),
  ArrowLeft: () => openBox(state.number - 1),
  ArrowRight: () => openBox(state.number + 1),
  Enter: finishBox,
  " ": markAtCursor,
  m: markMissed,
  n: nextRing,
  u: undo,
  w: () => nudge(1, -1),
  s: () => nudge(1, 1),
  a: () => nudge(2, -1),
  d: () => nudge(2, 1),
  h: () => (state.bare = true),
  "+": () => element("gain").stepUp(),
  "=": () => element("gain").stepUp(),
  "-": () => element("gain").stepDown(),
};

addEventListener("keydown", (event) => {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const action = event.ctrlKey || event.metaKey ? { z: undo, s: save }[key] : !event.altKey && KEYS[key];
  // A control that was reached with Tab keeps its own keys.
  const taken = event.target.matches?.("button") ? /^(Enter| )$/ : event.target.matches?.("input") ? /^Arrow/ : null;
  if (!action || taken?.test(key)) return;
  event.preventDefault();
  if (!(event.repeat && [finishBox, markAtCursor, save].includes(action))) acting(action)(event);
});
for (const type of ["keyup", "blur"]) addEventListener(type, (event) => state.bare && acting(() => (state.bare = false))(event));
addEventListener("click", (event) => event.detail && document.activeElement.blur());
addEventListener("resize", show);
addEventListener("storage", acting(restoreMarks)); // another tab of this page

for (const name in VIEWS) {
  element(name).onpointerdown = acting((event) => {
    if (event.button) return;
    point(name, event);
    if (name === "xy") (event.shiftKey ? markMissed : markAtCursor)();
  });
  element(name).onpointermove = acting((event) => (name === "xy" || event.buttons) && point(name, event));
}
element("stage").addEventListener("wheel", (event) => {
  event.preventDefault();
  scrolled += event.deltaMode ? Math.sign(event.deltaY) * WHEEL_STEP : event.deltaY;
  if (Math.abs(scrolled) < WHEEL_STEP) return;
  acting(scrolled > 0 ? KEYS.ArrowDown : KEYS.ArrowUp)(event);
  scrolled = 0;
});
element("planes").onpointerdown = element("planes").onpointermove = acting((event) => {
  const { left, width } = element("planes").getBoundingClientRect();
  if (event.buttons) toPlane(Math.floor(((event.clientX - left) / width) * state.box.shape[0]));
});
element("boxes").onclick = acting((event) => openBox([...element("boxes").children].indexOf(event.target) + 1));
element("gain").oninput = element("black").oninput = show;
element("file").onchange = async ({ target }) => {
  if (target.files.length) await load(target.files[0]);
  target.value = "";
};
const BUTTONS = {
  previous: KEYS.ArrowLeft,
  next: KEYS.ArrowRight,
  done: finishBox,
  reopen: () => change({ done: false }),
  load: () => element("file").click(),
  undo,
  save,
};
for (const [id, action] of Object.entries(BUTTONS)) element(id).onclick = acting(action);

restoreMarks();
openBox(Math.min(doneInOrder() + 1, DATA.boxes.length));
showProgress();
