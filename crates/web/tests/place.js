// The page keeps the user's place, and a filter or a click does what it says.

import assert from "node:assert/strict";
import { inBrowser } from "./browser.js";

const [url, exported] = process.argv.slice(2);

await inBrowser(async (user) => {
  const { page } = user;
  const selectedRow = (/** @type {string} */ grid) =>
    page.getByRole("grid", { name: grid, exact: true }).getByRole("row", { selected: true });
  await page.goto(url);

  // A wait leads to a timeline on which the other threads still run, and is the same wait after a reload.
  await user.open("view=waits&filter=wait-kind%3Dlock");
  await page.getByRole("grid").press("ArrowDown");
  const wait = await selectedRow("Longest waits").innerText();
  await page.reload();
  assert.equal(await selectedRow("Longest waits").innerText(), wait);
  await user.press("Show on the timeline");
  await user.sees(/^running$/);
  await user.row(/\(\d+\)\s*[1-9][\d.]* ms/).waitFor();
  await user.open("view=timeline&group-by=wait-kind");
  await user.row("lock", /[1-9][\d.]* m?s/).waitFor();
  const hues = await page.evaluate(async () => {
    const { stateColour } = await import(`${location.origin}/static/views/lane.js`);
    return ["lock", "join"].map((state) => stateColour(state).split(" ").map(parseFloat));
  });
  assert(hues[0][1] > 0.05 && hues[1][1] === 0, "a join is grey");

  // Down on a closed picker takes each thread in turn.
  await user.open("view=functions");
  const [threads, filters] = [page.getByRole("combobox", { name: "Thread" }), new Set()];
  await threads.locator("option").nth(3).waitFor({ state: "attached" });
  for (let step = 0; step < 3; step++) {
    await threads.press("ArrowDown");
    await user.settle();
    filters.add(new URL(page.url()).searchParams.getAll("filter").join());
  }
  assert.equal(filters.size, 3);

  // The chips say how the filters join.
  await user.open("view=functions&filter=module%3Dwaits&filter=module%3Dlibc*&filter=thread!%3Dlocker");
  assert.match(await page.locator(".chips").innerText(), /waits\W+or\W+module.*\W+and\W+thread/);

  // A comparison offers only the metrics that both of its sides have.
  await user.open("view=compare&before=0&after=1");
  const metrics = await page.getByRole("combobox", { name: "Metric" }).locator("option").allTextContents();
  assert(metrics.includes("cpu-time") && !metrics.includes("wait-time"), metrics.join());

  // A double click zooms once.
  await user.open("r=1&view=flame&filter=function%3Dparse");
  const graph = page.getByRole("img", { name: "Flame graph" });
  const { x, y } = (await graph.boundingBox()) ?? assert.fail("the graph is hidden");
  const [clientX, clientY] = [x + 600, y + 20 * 4 + 10];
  await page.mouse.click(clientX, clientY);
  // Firefox's driver does not count its clicks.
  await graph.dispatchEvent("click", { clientX, clientY, detail: 2 });
  await user.settle();
  assert.equal(new URL(page.url()).searchParams.get("zoom")?.split(".").length, 4);

  // The source opens at its hot line each time, and at the function that Callers had.
  await user.open("r=1&view=callers&function=parse");
  await user.openTab("Source");
  await user.sees("--function parse");
  await user.open("r=1&view=source&function=spin");
  for (let visit = 0; visit < 2; visit++) {
    await selectedRow("Source").filter({ hasText: "BURN(ms)" }).waitFor();
    await page.goBack();
    await user.sees("--function parse");
    await page.goForward();
  }

  await user.open("r=2");
  await page
    .locator(".card code", { hasText: "farprof finalize -r stripped.farprof --search-dir DIR" })
    .waitFor();
  await page.goto(exported);
  await user.sees("Flame graph of wait-time");
});
