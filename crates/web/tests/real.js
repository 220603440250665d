// The one-file export of a real Python program's profile.

import { inBrowser } from "./browser.js";

await inBrowser(async (user) => {
  await user.page.goto(process.argv[2]);
  await user.page.getByRole("searchbox", { name: "Search rows" }).fill("<module>");
  await user.row("<module>").waitFor();
  await user.clickFrame(1, 0.5);
});
