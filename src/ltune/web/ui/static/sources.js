// A field that names data: uploading a file into it, and the lists for that file's encoding and sheet.

import { all, isSet, offer, one, report, request } from "./common.js";

const uploads = new Set(), wanted = new WeakMap();
export const uploaded = () => Promise.all(uploads);

function controls(source) {
  const [path, encoding, sheet] = ["", ".encoding", ".sheet"].map((end) => document.getElementById(source.dataset.source + end));
  return { path, encoding, sheet };
}

/** As the server reads a folder: a line with each file's path and size, and then their contents. */
function packed(name, files) {
  const listing = JSON.stringify(files.map(([path, { size }]) => [path, size]));
  return new File([`${listing}\n`, ...files.map(([, file]) => file)], name);
}

async function filesIn(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((...outcomes) => entry.file(...outcomes))]];
  const reader = entry.createReader(), entries = [];
  for (let batch; (batch = await new Promise((...outcomes) => reader.readEntries(...outcomes))).length; ) entries.push(...batch);
  return (await Promise.all(entries.map(filesIn))).flat();
}

export async function drop(source, { items, files }) {
  const entry = items[0]?.webkitGetAsEntry(), refuse = (text) => report(source.closest("form"), "upload", { [source.dataset.source]: text });
  if (files.length > 1) return refuse("Drop one file at a time, or the folder that holds them.");
  if (!entry?.isDirectory) return upload(source, files[0]);
  const reading = filesIn(entry).then((found) => upload(source, packed(entry.name, found), true), (error) => refuse(error.message));
  uploads.add(reading);
  await reading;
  uploads.delete(reading);
}

/** Adds a file or a folder to the served one, and puts its name in the field, unless another has been chosen since. */
function upload(source, file, folder = false) {
  if (!file) return;
  const { path } = controls(source), { limit } = source.dataset;
  const bar = one("progress", source), sending = new XMLHttpRequest(), { promise, resolve } = Promise.withResolvers();
  const refuse = (text) => report(path.form, "upload", { [path.name]: text });
  if (file.size > limit) return refuse(`${file.name} is over ${limit / 2 ** 20} MiB. Copy it into the folder, and name it here.`);
  uploads.add(promise);
  wanted.set(source, sending);
  Object.assign(bar, { hidden: false, value: 0 });
  sending.upload.onprogress = ({ loaded, total }) => wanted.get(source) === sending && (bar.value = loaded / (total || 1));
  sending.onloadend = () => {
    uploads.delete(promise);
    resolve();
    if (wanted.get(source) !== sending) return;
    bar.hidden = true;
    if (sending.status !== 200) return refuse(sending.response?.errors[""] ?? "The upload failed. Try again.");
    path.value = sending.response.name;
    path.list?.append(new Option("", path.value));
    for (const kind of ["input", "change"]) path.dispatchEvent(new Event(kind, { bubbles: true }));
    Object.assign(one("[data-left-out]", source), { textContent: sending.response.left_out, hidden: !sending.response.left_out });
  };
  sending.open("PUT", `/files?${new URLSearchParams({ name: file.name, folder })}`);
  sending.responseType = "json";
  sending.send(file);
  return promise;
}

async function showLists(source) {
  const { path, encoding, sheet } = controls(source), name = path.value.trim(), isWorkbook = /\.xlsx$/i.test(name);
  encoding.parentElement.hidden = !isSet(encoding) && (!name || isWorkbook);
  sheet.parentElement.hidden = !isSet(sheet) && !isWorkbook;
  const asking = isWorkbook && request(`/files/sheets?${new URLSearchParams({ name })}`).then((response) => response.json()).catch(() => []);
  const names = (await asking) || [];
  if (name === path.value.trim()) offer(sheet, names);
}

export const showAllLists = () => all("[data-source]").forEach(showLists);

// An encoding or a sheet is one file's. Under the last file's, the next one would be misread without an error.
document.addEventListener(
  "input",
  ({ target, isTrusted }) => {
    const source = target.closest("[data-source]");
    if (target.name) report(target.form, "upload", {});
    if (!source || target.id !== source.dataset.source) return;
    const { encoding, sheet } = controls(source);
    encoding.value = sheet.value = "";
    one("[data-left-out]", source).hidden = true;
    if (isTrusted && wanted.delete(source)) one("progress", source).hidden = true; // what is typed wins over an upload
    showLists(source);
  },
  { capture: true },
);
document.addEventListener("change", ({ target }) => {
  if (!target.matches("[data-source] [type=file]")) return;
  const source = target.closest("[data-source]"), files = [...target.files].map((file) => [file.webkitRelativePath, file]);
  if (!target.webkitdirectory) upload(source, target.files[0]);
  else if (files.length) upload(source, packed(files[0][0].split("/")[0], files), true);
  target.value = "";
});
document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-choose]")) one(`[${target.dataset.choose}]`, target.closest("[data-source]")).click();
});
showAllLists();
