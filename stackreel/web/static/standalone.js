// Starts the file that `stackreel flame` writes. The address holds the zoom and the search.
"use strict";

const page = JSON.parse(document.getElementById("page").textContent);
document.title = printable(`${page.title} · Stackreel`);
document.querySelector("h1").textContent = printable(page.title);
document.querySelector(".summary").textContent = printable(page.summary);

const flame = new FlameGraph(document.querySelector("main"), (view) => {
  location.replace(`#${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`);
});
flame.show(page.graph, Object.fromEntries(new URLSearchParams(location.hash.slice(1))));
