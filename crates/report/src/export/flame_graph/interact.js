// Zooms and searches. The frames are in preorder, and each says its start, weight and depth.
"use strict";
(() => {
  const LETTER_WIDTH = 7.3;
  const MIN_WIDTH = 0.2;

  /** @param {string} id */
  const byId = (id) => /** @type {Element} */ (document.getElementById(id));
  const picture = byId("frames");
  const bars = Array.from(picture.children, (element) => {
    const [start, weight, depth] = String(element.getAttribute("data-at")).split(" ").map(Number);
    const [title, rect, text] = element.children;
    const about = String(title.textContent);
    const name = about.slice(0, about.lastIndexOf(" ("));
    return { element, rect, text, about, name, start, weight, depth, isShown: !element.hasAttribute("display") };
  });
  const barOf = new Map(bars.map((bar) => [bar.element, bar]));
  let focus = bars[0];
  let wanted = "";

  /** @param {typeof focus} bar */
  function zoom(bar) {
    focus = bar;
    const [pixels, end] = [0.98 * innerWidth, focus.start + focus.weight];
    for (const bar of bars) {
      const isCaller = bar.depth < focus.depth && bar.start <= focus.start && bar.start + bar.weight >= end;
      const isInside = bar.depth >= focus.depth && bar.start >= focus.start && bar.start < end;
      const share = isCaller ? 1 : isInside ? bar.weight / focus.weight : 0;
      const isShown = share * pixels >= MIN_WIDTH;
      if (isShown !== bar.isShown) bar.element.setAttribute("display", isShown ? "inline" : "none");
      bar.isShown = isShown;
      if (!isShown) continue;
      const x = `${isCaller ? 0 : (100 * (bar.start - focus.start)) / focus.weight}%`;
      const letters = Math.floor((share * pixels - 4) / LETTER_WIDTH);
      bar.element.classList.toggle("caller", isCaller);
      bar.rect.setAttribute("x", x);
      bar.rect.setAttribute("width", `${100 * share}%`);
      bar.text.setAttribute("x", x);
      const cut = letters < 3 ? "" : `${bar.name.slice(0, letters - 1)}…`;
      bar.text.textContent = bar.name.length <= letters ? bar.name : cut;
    }
    byId("reset").setAttribute("display", focus === bars[0] ? "none" : "inline");
  }

  /** Marks the frames whose names hold a text. A match within a match adds nothing to the share. */
  function search() {
    wanted = prompt("Find frames whose names hold:", wanted) ?? wanted;
    let [found, covered] = [0, 0];
    for (const bar of bars.slice(1)) {
      const isFound = wanted !== "" && bar.name.toLowerCase().includes(wanted.toLowerCase());
      bar.element.classList.toggle("found", isFound);
      if (isFound && bar.start >= covered) [found, covered] = [found + bar.weight, bar.start + bar.weight];
    }
    byId("matched").textContent = wanted && `Matched: ${((100 * found) / bars[0].weight).toFixed(1)}%`;
  }

  /** @param {Event} event */
  const barAt = (event) => barOf.get(/** @type {Element} */ (/** @type {Element} */ (event.target).parentNode));
  picture.addEventListener("click", (event) => zoom(barAt(event) ?? focus));
  picture.addEventListener("mouseover", (event) => (byId("details").textContent = barAt(event)?.about ?? ""));
  byId("reset").addEventListener("click", () => zoom(bars[0]));
  byId("search").addEventListener("click", search);
  addEventListener("resize", () => zoom(focus));
  addEventListener("keydown", (event) => {
    if (event.key === "Escape") zoom(bars[0]);
    if (event.key === "/" || (event.key === "f" && (event.ctrlKey || event.metaKey))) {
      event.preventDefault();
      search();
    }
  });
  zoom(focus);
})();
