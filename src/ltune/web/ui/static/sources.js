// A field that names data: uploading a file into it, and the lists for that file's encoding and sheet.

import { all, isSet, offer, one, report, request } from "./common.js";

const uploads = new Set();
export const uploaded = () => Promise.all(uploads);

function controls(source) {
  const [path, encoding, sheet] = ["", ".encoding", ".sheet"].map((end) => document.getElementById(source.dataset.source + end));
  return { path, encoding, sheet };
}

/** Adds a file to the folder, and puts its name in the field. */
export function upload(source, file) {
  if (!file) return;
  const { path } = controls(source), { limit } = one("[type=file]", source).dataset;
  const bar = one("progress", source), sending = new XMLHttpRequest(), { promise, resolve } = Promise.withResolvers();
  const refuse = (text) => report(path.form, "upload", { [path.name]: text });
  if (file.size > limit) return refuse(`${file.name} is over ${limit / 2 ** 20} MiB. Copy it into the folder, and name it here.`);
  uploads.add(promise);
  Object.assign(bar, { hidden: false, value: 0 });
  sending.upload.onprogress = ({ loaded, total }) => (bar.value = loaded / (total || 1));
  sending.onloadend = () => {
    bar.hidden = true;
    uploads.delete(promise);
    resolve();
    if (sending.status !== 200) return refuse(sending.response?.errors[""] ?? "The upload failed. Try again.");
    path.value = sending.response.name;
    path.list?.append(new Option("", path.value));
    for (const kind of ["input", "change"]) path.dispatchEvent(new Event(kind, { bubbles: true }));
  };
  sending.open("PUT", `/files?${new URLSearchParams({ name: file.name })}`);
  sending.responseType = "json";
  sending.send(file);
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
  ({ target }) => {
    const source = target.closest("[data-source]");
    if (target.name) report(target.form, "upload", {});
    if (!source || target.id !== source.dataset.source) return;
    const { encoding, sheet } = controls(source);
    encoding.value = sheet.value = "";
    showLists(source);
  },
  { capture: true },
);
document.addEventListener("change", ({ target }) => {
  if (!target.matches("[data-source] [type=file]")) return;
  upload(target.closest("[data-source]"), target.files[0]);
  target.value = "";
});
document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-choose]")) one("[type=file]", target.closest("[data-source]")).click();
});
showAllLists();
