// Names that look like markup, recursion, a comparison, a huge tree, a damaged result and a lost server.

import assert from "node:assert/strict";
import { inBrowser } from "./browser.js";

await inBrowser(async (user) => {
  const { page } = user;
  await page.goto(process.argv[2]);
  await user.row("<img/src=x/onerror=alert(1)></script>", "50.0%").waitFor();
  for (const tab of ["Bottom-up", "Top-down", "Callers", "Source", "Timeline", "Modules", "Functions"]) {
    await user.openTab(tab);
    assert.equal(await page.locator("img, body script").or(page.getByRole("alert")).count(), 0);
  }
  const cells = await user.row("walk").getByRole("gridcell").allTextContents();
  assert.deepEqual(cells.slice(0, 4), ["100 ms", "10.0%", "100 ms", "10.0%"]);
  await page.getByRole("searchbox").fill("MAP;");
  await user.sees("1 row ·");

  await user.openTab("Flame graph");
  await page.getByRole("searchbox").fill("walk");
  await user.sees("Matches 10.0% of the graph");
  await user.clickFrame(2, 0.7);
  await user.sees(/^Ljava\/Map;::get$/);
  await user.sees("Total 400 ms (40.0%)");
  await user.settle();
  await page.goBack();
  await user.sees("Matches 10.0% of the graph");
  await page.getByRole("checkbox", { name: "Invert" }).check();
  await user.sees("report bottom-up");
  await page.getByRole("application", { name: "Click a frame" }).press("ArrowDown");
  await user.sees("Total 500 ms (50.0%) · Self 500 ms");

  // The first half second has only the first function.
  await user.openTab("Functions");
  await user.drag(0.1, 0.4);
  await user.sees("2 rows · 300 ms cpu-time");
  await user.press("Clear filters");

  await user.openTab("Compare");
  await user.pick("Before", "awkward.farprof");
  await user.pick("After", "changed.farprof");
  await user.row("Ljava/Map;::get", "+400 ms", "+100.0%").waitFor();
  await user.row("onerror", "gone").waitFor();
  await user.pick("Show as", "Flame graph");
  await user.clickFrame(1, 0.5);
  await user.sees("Before 1.00 s · After 900 ms");

  await user.pick("Result", "big.farprof");
  await user.openTab("Flame graph");
  await user.clickFrame(1, 0.999);
  await user.sees(/^root\d+$/);
  await user.press("Reset zoom");
  await user.settle();
  const graph = page.getByRole("application", { name: "Click a frame" });
  while ((await graph.evaluate((element) => ((element.scrollTop += 2000), element.scrollHeight))) < 241 * 20)
    await user.settle();
  await page.getByRole("searchbox").fill("level239");
  await user.sees("Matches 100% of the graph");
  await user.openTab("Functions");
  await page.getByRole("grid").press("End");
  await page.locator("[role=grid][aria-rowcount='515']").waitFor();
  assert((await page.getByRole("row").count()) < 60);

  await user.pick("Result", "damaged.farprof");
  await page.getByRole("alert").filter({ hasText: "cannot read damaged.farprof" }).waitFor();
  assert.equal(user.faults.join(), "");

  process.kill(Number(process.argv[3]));
  await user.sees("The server does not answer");
  await user.leave();
});
