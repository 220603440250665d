// Every view, on real results of hotspots/split.c, threading/waits.c and memory/known.c.

import assert from "node:assert/strict";
import { inBothBrowsers } from "./browser.js";

await inBothBrowsers(async (user) => {
  const { page } = user;
  await page.goto(process.argv[2]);
  await user.sees("Next step");
  assert.equal(await page.getByRole("tab", { name: "Collect" }).count(), 0);

  // A name leads to its callers, and from there to its source.
  await user.row("spin").getByRole("link").click();
  await page.getByRole("grid", { name: "Called by" }).getByRole("link", { name: "parse" }).click();
  await user.sees("farprof report callers -r hotspots.farprof --function parse");
  await page.goBack();
  await user.sees("--function spin");
  await user.openTab("Source");
  await user.row("BURN(ms)", "%").waitFor();
  await page
    .getByRole("grid", { name: "Assembly" })
    .getByRole("row")
    .filter({ hasText: /%.*0x/ })
    .first()
    .waitFor();

  // The trees unfold by mouse and by keyboard.
  await user.openTab("Top-down");
  await user.row("parse").waitFor();
  await user.openTab("Bottom-up");
  await user.press("Show all functions");
  await user.row("spin").getByRole("button", { name: "Expand" }).click();
  await user.row("blend").click();
  await page.keyboard.press("ArrowRight");
  await user.row("render").waitFor();

  await user.openTab("Modules");
  await user.row("split", "symbols and lines").click();
  await page.getByRole("grid", { name: "Functions of the module" }).getByText("spin").waitFor();

  // A drag filters every view, and the address holds it.
  await user.openTab("Functions");
  await user.drag(0.3, 0.9);
  await user.sees(/report hotspots -r hotspots.farprof --time-filter [\d.]+:[\d.]+/);
  await user.openTab("Flame graph");
  await page.reload();
  await user.sees(/report top-down -r hotspots.farprof --time-filter/);
  await user.press("Clear filters");

  await user.pick("Result", "threading.farprof");
  await user.openTab("Timeline");
  await page.getByRole("img", { name: /^locker .* over time/ }).waitFor();
  await user.sees(/^running$/);
  await user.openTab("Waits");
  await user.row("take_lock", "locker").click();
  await page.getByRole("link", { name: "run_job" }).waitFor();
  await user.pick("Metric", "wait-time");
  await user.pick("Thread", "napper");
  await user.openTab("Functions");
  await user.row("nap").waitFor();
  assert.equal(await user.row("take_lock").count(), 0);

  await user.pick("Result", "memory-consumption.farprof");
  await user.pick("Metric", "leaked-bytes");
  await user.row("main", /\d (Ki|Mi)?B/).waitFor();
  await user.openTab("Timeline");
  await user.row("heap-bytes", "peak").waitFor();
});
