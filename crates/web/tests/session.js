// What the page says of a collection is true, whoever changes it. sudo asks in the terminal of `farprof view`.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { inBrowser } from "./browser.js";

const [url, target, farprof, directory] = process.argv.slice(2);

await inBrowser(async (user) => {
  const { page } = user;
  const output = page.getByLabel("Output");
  /** Enter in a field starts it. @param {string} program */
  const start = async (program) => {
    await user.openTab("Collect");
    await page.getByLabel("Program and arguments").fill(program);
    await page.getByLabel("Program and arguments").press("Enter");
    await page.getByRole("tab", { name: "Summary", selected: true }).waitFor();
  };
  await page.goto(url);
  await user.sees("Next step");
  await user.openTab("Collect");
  await page.getByLabel("Target", { exact: true }).fill(target);

  // The same error opens the output again, and the form outlasts a reload.
  for (let attempt = 0; attempt < 2; attempt++) {
    await start("./absent");
    await output.filter({ hasText: "absent", visible: true }).waitFor();
    await page.getByText("Output", { exact: true }).click();
  }
  await user.openTab("Collect");
  await page.reload();
  assert.equal(await page.getByLabel("Target", { exact: true }).inputValue(), target);

  // A child that is left behind does not keep it collecting. The program is still the login user's under sudo.
  await page.getByLabel("Raise the collector's rights with sudo").check();
  await start(`sh -c 'sleep 20 & echo ran as $(id -un); dd if=/dev/zero of=/dev/null bs=1M count=4000'`);
  await user.sees("Collection finished");
  assert.match((await output.textContent()) ?? "", /^(?!.*absent).*ran as tester/s);
  await user.sees("[kernel]");

  // The runs that failed are not among the results.
  await page.goto(`${url}&view=compare`);
  await page.locator(".verdict").waitFor();
  await user.pick("Result", "All results together");
  assert.equal(await page.getByRole("alert").filter({ visible: true }).count(), 0);

  await user.openTab("Collect");
  await page.getByLabel("Raise the collector's rights with sudo").uncheck();
  await start("sleep 600");
  await user.sees(/^Live$/);
  const result = await page.locator(".run-bar .muted").first().innerText();
  execFileSync(farprof, ["control", "pause", "-r", result], { cwd: directory });
  await user.sees(/^Paused$/);
  await page.getByLabel("Name of the mark").fill("warm");
  await user.press("Mark");
  await page.getByRole("status").filter({ hasText: "warm" }).waitFor();

  console.log("interrupt the server");
  await user.sees("No longer connected");
  await user.leave();
});
