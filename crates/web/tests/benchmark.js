// Prints the figures of `cargo xtask bench page`, for a farprof binary and a large result.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { inBrowser } from "./browser.js";

const [farprof, result] = process.argv.slice(2);

/**
 * Runs in the page. The first time is until the frame after an event is painted, and the second
 * until the server's answer is.
 * @param {string} event
 * @returns {Promise<number[]>}
 */
async function timeNext(event) {
  const painted = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  const start = await new Promise((done) =>
    addEventListener(event, () => done(performance.now()), { once: true, capture: true }),
  );
  await painted();
  const first = performance.now() - start;
  while (document.querySelector("[aria-busy=true]")) await painted();
  return [first, performance.now() - start];
}

await inBrowser(async (user) => {
  const { page } = user;
  /** @type {import("node:child_process").ChildProcess | undefined} */
  let server;
  process.on("exit", () => server?.kill());

  /** @param {string} view */
  async function firstPicture(view) {
    await page.goto("about:blank");
    server?.kill();
    const start = performance.now();
    const { stdout } = (server = spawn(farprof, ["view", "--no-open", "-r", result]));
    await page.goto(`${String(await once(stdout, "data")).trim()}&view=${view}`, { waitUntil: "commit" });
    await page.waitForFunction(() => document.querySelector("[aria-busy=false]"));
    return performance.now() - start;
  }

  /** @type {(event: string, act: () => Promise<unknown>) => Promise<number[]>} */
  async function time(event, act) {
    await page.waitForLoadState("networkidle");
    await user.settle();
    const timed = page.evaluate(timeNext, event);
    await act();
    return timed;
  }

  const figures = [await firstPicture("summary"), await firstPicture("flame")];
  figures.push(...(await time("click", () => user.clickFrame(12, 0.3))));
  await user.press("Reset zoom");
  figures.push((await time("pointerup", () => user.drag(0.2, 0.7)))[1]);
  await user.press("Clear filters");
  figures.push((await time("change", () => user.pick("Thread", "worker-7")))[1]);
  await user.press("Clear filters");
  figures.push((await time("click", () => user.openTab("Timeline")))[1]);
  for (const tab of ["Functions", "Bottom-up", "Top-down", "Callers", "Source", "Modules", "Summary"])
    figures.push((await time("click", () => user.openTab(tab)))[1]);
  const { usedSize } = await (await page.context().newCDPSession(page)).send("Runtime.getHeapUsage");
  console.log(...figures, usedSize / 1e6);
  await page.close();
  server?.kill();
});
