// The pictures of latency, io and gpu-offload, on real results.

import assert from "node:assert/strict";
import { inBrowser } from "./browser.js";

const [url] = process.argv.slice(2);

await inBrowser(async (user) => {
  const { page } = user;
  await page.goto(url);
  await page.getByRole("link", { name: "Show the slow spans" }).click();
  const bars = page.locator(".histogram button");
  await bars.first().waitFor();
  const counts = (await bars.evaluateAll((all) => all.map((bar) => bar.ariaLabel ?? ""))).map((title) =>
    parseInt(title.replace(",", "")),
  );
  assert.equal(
    counts.reduce((sum, count) => sum + count),
    1000,
  );
  await page.getByRole("button", { name: /from 25.0 ms/ }).click();
  await user.sees("--slower-than");
  await user.sees("took 25.0 ms or more");
  await user.row("sleep", "back_off").waitFor();

  await user.pick("Show", "Slow against usual");
  await page.getByRole("searchbox", { name: "Search functions" }).fill("back_off");
  await user.sees(/Matches .*\d%/);
  await user.pick("Show", "Slowest spans");
  await user.sees("function:handle in");
  await user.press("Show on the timeline");
  await user.sees(/--filter thread=\d+/);
  await user.sees(/\d lanes?/);

  await page.goto(`${url}&r=1&view=timeline`);
  assert.equal(await page.getByRole("tab", { name: "Latency" }).count(), 0);
  await page.getByRole("link", { name: "Files and sockets" }).click();
  await user.row("/dev/zero", "64.0 MiB").waitFor();

  await page.goto(`${url}&r=2&view=gpu`);
  await user.sees(/[1-9][\d,]* pieces of work/);
  const picture = await page.getByRole("img", { name: "Work on the GPU" }).boundingBox();
  assert(picture);
  // Along each queue, until the pointer is on the long kernel.
  const heavy = page.getByRole("tooltip").filter({ hasText: "heavy" });
  const rows = await page.locator(".names a").all();
  search: for (const row of rows) {
    const y = ((await row.boundingBox())?.y ?? 0) + 8;
    for (let x = picture.width - 1; x > 0; x -= 2) {
      await page.mouse.move(picture.x + x, y);
      if (await heavy.count()) break search;
    }
  }
  assert.match(await heavy.innerText(), /Launched by\s+solve/);
  await page.mouse.down();
  await page.mouse.up();
  await user.row("clEnqueueNDRangeKernel").waitFor();
});
