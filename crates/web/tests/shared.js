// The one-file export of the profile with awkward names, with no network.

import assert from "node:assert/strict";
import { inBothBrowsers } from "./browser.js";

await inBothBrowsers(async (user) => {
  const { page } = user;
  await page.context().setOffline(true);
  await page.goto(process.argv[2]);
  await user.row("</script><script>alert(2)</script>", "50.0%").waitFor();

  await user.clickFrame(2, 0.95);
  await user.sees("Total 100 ms (10.0%)");
  await page.getByRole("searchbox", { name: "Search rows" }).fill("map;");
  await page.locator("[role=grid][aria-rowcount='2']").getByText("Ljava/Map;::get").waitFor();
  assert.equal(await page.locator("img").count(), 0);
});
