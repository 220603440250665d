// Each view shows what the command at its foot prints, and views agree with each other.

import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { inBrowser } from "./browser.js";

const [url, farprof, directory] = process.argv.slice(2);

await inBrowser(async (user) => {
  const { page } = user;
  const open = (/** @type {string} */ state) => user.open(state);
  const printed = async (more = "") => {
    const command = (await page.locator("footer code").innerText()).replaceAll(
      /farprof (?=report|diff)/g,
      `${farprof} `,
    );
    return execSync(`${command} ${more}`, { cwd: directory, encoding: "utf8" });
  };

  await page.goto(url);

  /** The figures of the first rows of each list or table. They must be on one line of what the command prints. */
  const figures = () =>
    [...document.querySelectorAll("main :is(.grid [role=rowgroup], tbody)")].flatMap((list) =>
      [...list.children]
        .map((row) => [...row.querySelectorAll(".number")].map((cell) => cell.textContent ?? ""))
        .filter((cells) => cells.some((cell) => /[1-9]/.test(cell)))
        .slice(0, 4),
    );
  const ofAnyResult = [
    ...[
      "summary",
      "functions",
      "top-down",
      "bottom-up",
      "callers",
      "source",
      "loops",
      "timeline",
      "modules",
      "flame",
    ],
    "functions&group-by=source-line&sort=total:asc",
    "flame&invert=1",
    "compare&before=1&after=1&before-time=0:0.3&after-time=0.1:",
  ];
  // Between them, the selections have every kind of filter.
  const cases = /** @type {[string, string[], string[]][]} */ ([
    [
      "r=1&metric=cpu-time",
      ofAnyResult,
      [
        "",
        "filter=function%3Dmain&filter=function%26%3Dvectors&no-inline=1&filter=thread%3Dloops&filter=host%3Dlocalhost",
        "time-filter=0.1:&filter=function!%3Ddivides&stack-mode=own&filter=module%3Dloops&filter=module%3Dlibc*",
      ],
    ],
    [
      "r=2",
      ["summary", "waits", "latency"],
      ["", "slower-than=25ms&time-filter=0.05:&filter=process%3Dserver"],
    ],
    [
      "r=3",
      ["summary", "uarch", "uarch&node=0", "functions&metric=dtlb-load"],
      ["", "filter=function%3Dtouch_few"],
    ],
  ]);
  const unprinted = new Map();
  for (const [result, views, selections] of cases) {
    for (const state of views.flatMap((view) =>
      selections.map((filters) => `${result}&view=${view}&${filters}`),
    )) {
      await open(state);
      // A terminal's tree leaves out the smallest calls, where the page has them folded.
      const whole = /view=(top-down|bottom-up|flame)/.test(state) ? "--limit 0" : "";
      const [text, rows] = [await printed(whole), await page.evaluate(figures)];
      if (state.includes("view=flame")) {
        await page.locator(".flame").press("ArrowDown");
        rows.push(
          /Total (.*?) \(/.exec(await page.locator(".details").innerText())?.slice(1) ?? ["no frame"],
        );
      }
      assert(rows.length > 0, `${state} shows no figures`);
      for (const cells of rows) {
        const isPrinted = text
          .split("\n")
          .some((line) => cells.every((cell) => line.includes(cell.replace(/\s\*/, "*"))));
        if (!isPrinted) unprinted.set(state, `${cells.join(" | ")}\n${text}`);
      }
    }
  }
  assert.equal(unprinted.size, 0, [...unprinted].flat().join("\n"));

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
  await open("r=1&metric=cpu-time&view=callers&function=twice_plus&no-inline=1");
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
