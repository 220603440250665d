// Each view shows what the command at its foot prints, and views agree with each other.

import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { inBrowser } from "./browser.js";

const [url, farprof, directory] = process.argv.slice(2);

await inBrowser(async (user) => {
  const { page } = user;
  const open = async (/** @type {string} */ state) => {
    await page.goto(`${url}&${state}`);
    await page.locator("footer code").waitFor();
    await user.settle();
  };
  const printed = async () => {
    const command = (await page.locator("footer code").innerText()).replaceAll(
      "farprof report",
      `${farprof} report`,
    );
    return execSync(command, { cwd: directory, encoding: "utf8" });
  };

  // The first row with a figure, of each list that the view's command covers.
  const lists = {
    functions: ["Functions"],
    "top-down": ["Top-down tree"],
    "bottom-up": ["Bottom-up tree"],
    callers: ["Called by"],
    source: ["Source", "Assembly"],
    loops: ["Loops"],
    modules: ["Modules"],
  };
  const selections = [
    "",
    "filter=function%3Dvectors&no-inline=1",
    "time-filter=0.1:&filter=function!%3Ddivides&stack-mode=own",
  ];
  for (const [view, names] of Object.entries(lists)) {
    for (const selection of selections) {
      await open(`r=1&metric=cpu-time&view=${view}&${selection}`);
      const lines = (await printed()).split("\n");
      for (const name of names) {
        const row = page
          .locator(`.grid[aria-label="${name}"] [role=rowgroup] [role=row]`)
          .filter({ hasText: /\d%/ });
        const cells = (await row.first().getByRole("gridcell").allTextContents()).slice(0, 3);
        assert(
          lines.some((line) => cells.every((cell) => line.includes(cell))),
          `${view} ${selection}: ${cells}\n${lines.join("\n")}`,
        );
      }
    }
  }

  // A search counts the frames that are too narrow to draw, and its command does too, under a zoom as well.
  await open("view=flame&find=RARE");
  await user.sees("Matches 0.1% of the graph");
  await open("view=flame&find=rare&filter=function%3Dparse");
  await user.clickFrame(2, 0.5);
  await user.sees("--zoom");
  await user.sees("Matches 50.5% of the graph");
  assert.match(await printed(), /Matches 50\.5% of the graph/);
  await open("view=functions&find=small");
  assert.doesNotMatch(await printed(), /big_buffers/);

  // A function has one total and one top caller, and the views follow it.
  await open("view=callers&function=malloc");
  await user.row("big_buffers", "406 ms").waitFor();
  await user.openTab("Bottom-up");
  await user.row("malloc", "450 ms").waitFor();
  await user.row("big_buffers", "406 ms").waitFor();
  await user.press("Show all functions");
  await user.row("clear_page").getByRole("button", { name: "Expand" }).click();
  await user.row("malloc", "400 ms").waitFor();
  await page.reload();
  await user.row("malloc", "400 ms").waitFor();

  // Each "Keep only" leaves fewer samples.
  await open("view=functions&sort=total");
  for (const [name, total] of [
    ["small_strings", "544 ms"],
    ["malloc", "44.0 ms"],
  ]) {
    await user.row(name).getByRole("gridcell").first().click();
    await page.getByRole("link", { name: "Keep only" }).click();
    await user.sees(`${total} cpu-time`);
  }
  await user.openTab("Summary");
  await page.locator(".card code", { hasText: "function&=malloc" }).waitFor();

  // A function that is gone leaves the list to pick from.
  await page.goto(`${url}&r=1&metric=cpu-time&view=callers&function=twice_plus&no-inline=1`);
  await user.sees("Pick a function from the list");
  await user.row("vectors").waitFor();

  // At 800 px the selected frame's name and the code can be read, and nothing runs off the edge.
  await page.setViewportSize({ width: 800, height: 800 });
  await open(
    `r=1&metric=cpu-time&view=flame&${[1, 2, 3, 4].map((n) => `filter=function!%3D${"long_name".repeat(5)}${n}`).join("&")}`,
  );
  await page.locator(".flame").focus();
  for (let step = 0; step < 3; step++) await page.keyboard.press("ArrowDown");
  assert(((await page.locator(".details strong").boundingBox())?.width ?? 0) > 60);
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 800);
  await open("r=1&metric=cpu-time&view=source&function=long_one");
  await user.row("lock ").waitFor();
  assert(((await page.getByRole("grid", { name: "Assembly" }).boundingBox())?.width ?? 0) > 700);
  await user.sees(/show [\d,]+ cold instructions/);
});
