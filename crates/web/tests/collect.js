// Collects hotspots/phases.c, which runs until it is stopped, on a target.

import { inBrowser } from "./browser.js";

const [url, target, program] = process.argv.slice(2);

await inBrowser(async (user) => {
  const { page } = user;
  const start = async () => {
    await user.press("Start");
    await page.getByRole("tab", { name: "Summary", selected: true }).waitFor();
  };
  await page.goto(url);
  await page.getByLabel("Target", { exact: true }).fill(target);
  await user.press("Check target");
  await page
    .getByRole("listitem")
    .filter({ hasText: /^hotspots.*ready/ })
    .waitFor();

  await page.getByLabel("Program and arguments").fill("./absent");
  await start();
  await user.sees("Collection failed");
  await page.getByLabel("Output").filter({ hasText: "absent" }).waitFor();

  await user.openTab("Collect");
  await page.getByLabel("Program and arguments").fill(program);
  await user.sees(new RegExp(`farprof collect hotspots --target ${target} .*-- ${program}`));
  await start();
  await user.sees(/^Live$/);
  await user.openTab("Functions");
  await user.row("before").waitFor();
  const soFar = await page.getByText(/rows? · .* cpu-time/).innerText();
  await page.getByText(soFar, { exact: true }).waitFor({ state: "hidden" });

  await user.openTab("Collect");
  await page.getByRole("radio", { name: "Attach" }).check();
  await user.press("List processes");
  await page.getByRole("searchbox").fill(program);
  await user.row(program).click();
  await user.sees(/--pid \d+/);

  await user.press("Pause");
  await user.press("Resume");
  await user.press("Stop");
  await user.sees("Collection finished");
  await user.openTab("Summary");
  await user.sees("stopped by farprof");
});
