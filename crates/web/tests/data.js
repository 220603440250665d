// The Data tab of a result with false sharing: it shows what its command prints, and leads on to filters and source.

import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { inBrowser } from "./browser.js";

const [url, farprof, directory] = process.argv.slice(2);

await inBrowser(async (user) => {
  const { page } = user;
  const agrees = async () => {
    await user.settle();
    const command = (await page.locator("footer code").innerText()).replace(/^farprof/, farprof);
    const printed = execSync(command, { cwd: directory, encoding: "utf8" });
    const shown = page.locator(
      ".cache-line h3 span, .cache-line .number, .cache-lines .notice span, .grid .number",
    );
    for (const text of await shown.allTextContents()) assert(printed.includes(text), `${text}\n${printed}`);
  };
  await page.goto(url);
  await page.getByRole("link", { name: "Show the data and its cache lines" }).click();
  await user.sees("False sharing of line 1");
  await page.getByRole("img", { name: "writes bytes 8-15" }).waitFor();
  await agrees();

  await user.row("heap:make_tally").click();
  await user.sees("Show all lines");
  await page.reload();
  await page.getByRole("row", { selected: true }).filter({ hasText: "heap:make_tally" }).waitFor();
  assert.equal(await page.locator(".cache-line").count(), 1);

  await page.setViewportSize({ width: 800, height: 800 });
  await page.getByTitle("Keep only this thread").first().click();
  await user.sees(/--filter thread=\d+/);
  await agrees();
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 800);
  await page
    .getByRole("link", { name: /^count_/ })
    .first()
    .click();
  await user.row("WORKER(count_").waitFor();
});
