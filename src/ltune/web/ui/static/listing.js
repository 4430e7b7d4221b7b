// The list of runs: its filter, its order, and the runs that are ticked.

import { all, one } from "./common.js";
import { refresh } from "./page.js";

function follow() {
  if (!one("#listing")) return;
  const rows = all("tbody tr"), words = one("#filter").value.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const text = `${row.cells[1].textContent} ${row.cells[2].textContent}`.toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
  one("#unmatched").hidden = rows.some((row) => !row.hidden);
  one("#compare").disabled = all("tbody :checked").length < 2;
}

for (const kind of ["input", "refreshed"]) document.addEventListener(kind, follow);
addEventListener("pageshow", follow);
document.addEventListener("click", (event) => {
  if (!event.target.matches("[data-sort]")) return;
  event.preventDefault(); // which keeps the filter and the ticks
  history.replaceState(null, "", event.target.href);
  refresh();
});
