// The user's marks, with undo. The browser's storage and the saved file hold the same JSON.

const STORAGE_KEY = `bigcount audit ${DATA.identity.run} ${DATA.identity.sample}`;
const undoable = [];
let marks = new Map(); // by box number. It may hold boxes that only a longer page of this sample shows.

const startOf = (number) => DATA.boxes[number - 1].frame.map(([start]) => start);
const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);
const isBlank = (entry) => !entry.done && !entry.false.length && !entry.missed.length;

function marksOf(number) {
  return marks.get(number) ?? { box: number, start: startOf(number), done: false, false: [], missed: [] };
}

function marksText() {
  const boxes = [...marks.values()].filter((entry) => !isBlank(entry)).sort((a, b) => a.box - b.box);
  return JSON.stringify({ ...DATA.identity, boxes }) + "\n";
}

function fits(entry) {
  const isVoxel = (voxel) => voxel.length === 3 && voxel.every(Number.isInteger);
  const wellFormed = Number.isInteger(entry.box) && entry.box > 0 && typeof entry.done === "boolean";
  if (!wellFormed || !entry.missed.every(isVoxel) || !entry.false.every(Number.isInteger)) return false;
  const box = DATA.boxes[entry.box - 1];
  return !box || (same(entry.start, startOf(entry.box)) && entry.false.every((id) => box.ids.includes(id)));
}

// Returns the entries of a text, or throws the reason why it cannot be used.
function parseMarks(text) {
  let cause = "is damaged, cut short or no file of marks";
  try {
    const saved = JSON.parse(text);
    const differs = (key) => saved[key] !== DATA.identity[key];
    if (!differs("format")) {
      if (differs("format_version")) cause = "was saved by another version of bigcount";
      else if (differs("run")) cause = "holds marks on another count";
      else if (differs("sample")) cause = `holds marks on another sample of this count (seed ${saved.seed})`;
      else if (saved.boxes.every(fits)) return saved.boxes;
    }
  } catch {
    // Whatever fails to parse is damaged.
  }
  throw new Error(cause);
}

function restoreMarks() {
  try {
    const text = localStorage.getItem(STORAGE_KEY);
    if (text) marks = new Map(parseMarks(text).map((entry) => [entry.box, entry]));
  } catch {
    notify('Earlier marks could not be read from this browser. If you saved some, press "Load marks".');
  }
}

function putMarks(entries) {
  for (const entry of entries) marks.set(entry.box, entry);
  try {
    localStorage.setItem(STORAGE_KEY, marksText());
  } catch {
    notify('This browser does not keep your marks. Press "Save marks" before you close or reload the page.');
  }
}

// `place` is where undo takes the user, so that they see what it did.
function changeMarks(entries, place) {
  undoable.push({ place, entries: entries.map((entry) => marks.get(entry.box) ?? { ...entry, done: false, false: [], missed: [] }) });
  putMarks(entries);
}

function undoMarks() {
  const last = undoable.pop();
  if (last) putMarks(last.entries);
  return last?.place;
}

// Only the boxes before the first unfinished one are a random sample.
function doneInOrder() {
  let done = 0;
  while (done < DATA.boxes.length && marksOf(done + 1).done) done++;
  return done;
}
