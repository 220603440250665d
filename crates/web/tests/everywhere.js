// Every tab of every result, at 800 px: it draws, it fits, its text can be read in both themes, and the keyboard reaches it.

import assert from "node:assert/strict";
import { inBrowser } from "./browser.js";

const LEAST_CONTRAST = 4.5;

/** Runs in the page. Each text, with its contrast against all that is painted behind it. */
async function contrasts() {
  const pen = /** @type {OffscreenCanvasRenderingContext2D} */ (
    new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true })
  );
  const luminance = (/** @type {string[]} */ layers) => {
    for (const colour of layers) [(pen.fillStyle = colour), pen.fillRect(0, 0, 1, 1)];
    const linear = (/** @type {number} */ part) =>
      part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4;
    const [red, green, blue] = [...pen.getImageData(0, 0, 1, 1).data].map((part) => linear(part / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  /** @type {(ink: string, layers: string[]) => number} */
  const contrast = (ink, layers) => {
    const ratio = luminance(["white", ...layers, ink]) / luminance(["white", ...layers]);
    return Math.max(ratio, 1 / ratio);
  };
  /** @type {(element: Element | null) => string[]} */
  const behind = (element) => {
    if (!element) return [];
    const { backgroundColor, backgroundImage } = getComputedStyle(element);
    const gradients = [...backgroundImage.matchAll(/gradient\((\w+\([^)]*\))/g)].map((match) => match[1]);
    return [...behind(element.parentElement), backgroundColor, ...gradients.reverse()];
  };
  const hasText = (/** @type {Element} */ element) =>
    element.matches("input, select") ||
    [...element.childNodes].some((node) => node instanceof Text && node.data.trim());
  const written = [...document.querySelectorAll("body *:not(:disabled, option)")].filter(
    (element) => hasText(element) && element.checkVisibility(),
  );
  /** @type {[string, number][]} */
  const found = written.map((element) => [
    element.outerHTML.slice(0, 100),
    contrast(getComputedStyle(element).color, behind(element)),
  ]);

  // What is drawn on canvases has no elements.
  const [frames, lanes, { themed }] = await Promise.all(
    ["frame-style.js", "views/lane.js", "canvas.js"].map(
      (file) => import(`${location.origin}/static/${file}`),
    ),
  );
  const changes = [0, 1, 2, 100].flatMap((before) =>
    [0, 3].map((after) => frames.changeColour({ before, after, noise: 0 })),
  );
  const names = [..."abcdefghijklm"].flatMap((label) =>
    [null, "[kernel]", "libc.so.6"].map((module) => frames.nameColour([label, module])),
  );
  for (const colour of [frames.MATCH_COLOUR, ...changes, ...names])
    found.push([`frame ${colour}`, contrast(frames.FRAME_INK, [colour])]);
  for (const state of "lock gil cpu sleep poll network disk join pipe".split(" "))
    for (const strength of [1, 2])
      found.push([`lane ${state}`, contrast(themed("text"), [lanes.stateColour(state, strength)])]);
  return found;
}

/** Runs in the page. The controls that are out of Tab's order, though no list or picture that is in it holds them. */
function unreachable() {
  const controls = [...document.querySelectorAll("a, button, input, select, summary, .grid, .flame")];
  return controls
    .filter((control) => control instanceof HTMLElement && control.checkVisibility() && control.tabIndex < 0)
    .filter(
      (control) => !control.parentElement?.closest("[tabindex='0'], [role=tablist], [aria-hidden=true]"),
    )
    .map((control) => control.outerHTML.slice(0, 100));
}

/** Runs in the page. */
function focus() {
  const element = document.activeElement ?? document.body;
  const { left, right, width } = element.getBoundingClientRect();
  const isSeen =
    width > 0 && left >= 0 && right <= innerWidth && getComputedStyle(element).outlineStyle !== "none";
  return { isSeen, isLast: !element.closest("main"), html: element.outerHTML.slice(0, 100) };
}

await inBrowser(async (user) => {
  const { page } = user;
  await page.setViewportSize({ width: 800, height: 800 });
  await page.goto(process.argv[2]);
  await user.sees("Next step");
  const results = await page.getByRole("combobox", { name: "Result" }).locator("option").allTextContents();
  const checked = new Set();
  for (const result of results.filter((name) => name.endsWith(".farprof"))) {
    await user.pick("Result", result);
    await page.getByRole("tab", { selected: true }).press("Home");
    for (const tab of await page.getByRole("tab").allTextContents()) {
      const place = `${result}, ${tab}`;
      await page.getByRole("tab", { name: tab, exact: true, selected: true }).waitFor();
      await user.settle();
      assert.deepEqual(await page.getByRole("alert").filter({ visible: true }).allTextContents(), [], place);
      assert.doesNotMatch(
        await page.locator("main").innerText(),
        /undefined|NaN|\[object|No samples match/,
        place,
      );
      assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 800, place);

      // Summaries and timelines differ by analysis, and the other views only in their rows.
      if (!checked.has(tab) || tab === "Summary" || tab === "Timeline") {
        assert.deepEqual(await page.evaluate(unreachable), [], place);
        for (let presses = 0; presses < (checked.has(tab) ? 0 : 12); presses++) {
          await page.keyboard.press("Tab");
          const { isSeen, isLast, html } = await page.evaluate(focus);
          if (isLast) break;
          assert(isSeen, `${place}: the focus is not seen on ${html}`);
          if (html.includes('class="grid')) await page.keyboard.press("ArrowDown");
        }
        await user.settle();
        for (const colorScheme of /** @type {const} */ (["dark", "light"])) {
          await page.emulateMedia({ colorScheme });
          const faint = (await page.evaluate(contrasts)).filter(([, ratio]) => ratio < LEAST_CONTRAST);
          assert.deepEqual(faint, [], `${place}, ${colorScheme}`);
        }
      }
      checked.add(tab);
      await page.getByRole("tab", { selected: true }).press("ArrowRight");
    }
  }
  assert(checked.has("Pipeline") && checked.has("Waits"), [...checked].join());

  await user.pick("Result", "hosts.farprof");
  await user.openTab("Functions");
  await user.pick("Group by", "Host");
  await user.sees("2 rows");
  await user.pick("Host", "A=2");
  await user.sees("1 row ·");

  await user.pick("Result", "sampled.farprof");
  await user.pick("Metric", "alloc-bytes");
  await user.row(/~.*±\d+%/).waitFor();

  // The tree opens at the end of its largest branch, and a node leads to its functions.
  await user.pick("Result", "uarch.farprof");
  await user.openTab("Summary");
  await page.getByRole("link", { name: "Show the whole tree" }).click();
  await user.sees("huge pages");
  await user.row("backend-bound", "60.0%").click();
  await user.sees("--metric backend-bound");
  await page.getByRole("link", { name: "Show its flame graph" }).click();
  await user.sees(/report top-down .*--metric backend-bound/);
});
