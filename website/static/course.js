const LONG_CELL = 24; // characters; course.css gives such a cell room

// A phone shows no scroll bar, so mark each table that has more columns than fit.
const tables = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    target.classList.toggle("overflows", target.scrollWidth > target.clientWidth + 1);
  }
});

// The theme calls this once it has wrapped each table in a box that scrolls.
document$.subscribe(() => {
  document.querySelectorAll(".md-typeset__scrollwrap").forEach((box) => tables.observe(box));
  document.querySelectorAll("td").forEach((cell) => {
    cell.classList.toggle("long", cell.textContent.length > LONG_CELL);
  });
});
