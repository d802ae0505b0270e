"use strict";

const collator = new Intl.Collator("en", { numeric: true });

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const isNumber = heading.classList.contains("number");
  const before = heading.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : isNumber;
  for (const cell of heading.parentElement.cells) cell.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");

  const entries = [...body.rows].map((row) => {
    const text = row.cells[heading.cellIndex].textContent;
    return { row, key: isNumber ? parseFloat(text.replaceAll(",", "")) || 0 : text };
  });
  const compare = isNumber ? (a, b) => a - b : collator.compare;
  entries.sort((a, b) => compare(a.key, b.key) * (descending ? -1 : 1));
  body.replaceChildren();
  for (const { row } of entries) body.append(row);
}

for (const heading of document.querySelectorAll("th")) heading.addEventListener("click", () => sortBy(heading));

const layers = document.getElementById("layers");
const search = document.getElementById("search");
const level = document.getElementById("level");

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  let rows = 0, matches = 0, cycles = 0;
  for (const row of [...layers.tBodies[0].rows]) {
    const isOfLevel = row.dataset.levels.split(" ").includes(level.value);
    const text = [0, 1, 2].map((column) => row.cells[column].textContent).join(" ").toLowerCase();
    row.hidden = !isOfLevel || !words.every((word) => text.includes(word));
    if (isOfLevel) rows += 1;
    if (!row.hidden) {
      matches += 1;
      cycles += Number(row.dataset.cycles);
    }
  }
  layers.style.setProperty("--longest", level.selectedOptions[0].dataset.longest);
  const sum = cycles ? `, ${cycles.toLocaleString("en")} cycles` : "";
  document.getElementById("shown").value = `${matches} of ${rows} rows${sum}`;
}

if (layers) {
  search.addEventListener("input", filter);
  level.addEventListener("change", filter);
  filter();
}
