// What the scripts here share. Each is run by a test of crates/farprof/tests/e2e/web.rs, which makes its results.

import assert from "node:assert/strict";
import { chromium, firefox } from "playwright-core";

/** Longer than even a loaded machine needs. */
const PATIENCE_MS = 120_000;

/** A user at the page, who finds things by their roles and their text. */
export class User {
  /** Console errors, uncaught exceptions, dialogs, and requests to anywhere else. @type {string[]} */
  faults = [];

  /** @param {import("playwright-core").Page} page */
  constructor(page) {
    this.page = page;
    page.setDefaultTimeout(PATIENCE_MS);
    page.on("console", (message) => message.type() === "error" && this.faults.push(message.text()));
    page.on("pageerror", (error) => this.faults.push(String(error.stack)));
    page.on("dialog", (dialog) => (this.faults.push("a script ran"), dialog.dismiss()));
    page.on(
      "request",
      (request) =>
        /^(http:\/\/127\.0\.0\.1:|file:|data:)/.test(request.url()) || this.faults.push(request.url()),
    );
  }

  /** Waits until the page has drawn what was last asked of it. */
  settle = () => this.page.locator("main:not([aria-busy=true])").waitFor();

  /** Goes to another state of the page, as a link would. @param {string} state */
  async open(state) {
    await this.page.locator("main[aria-busy=false]").waitFor();
    await this.page.evaluate((state) => {
      history.pushState(null, "", `?token=${new URLSearchParams(location.search).get("token")}&${state}`);
      dispatchEvent(new PopStateEvent("popstate"));
    }, state);
    await this.settle();
  }

  /** For after the server has ended, since the browser itself logs each request that fails. */
  async leave() {
    await this.page.close();
    this.faults = this.faults.filter((fault) => !fault.includes("net::ERR_"));
  }

  /** @param {string} name */
  async openTab(name) {
    await this.page.getByRole("tab", { name, exact: true }).click();
    await this.page.getByRole("tab", { name, selected: true }).waitFor();
    await this.settle();
  }

  /** Picks the first option that has the text. @type {(name: string, text: string) => Promise<void>} */
  async pick(name, text) {
    const select = this.page.getByRole("combobox", { name, exact: true });
    await select.selectOption(
      await select.locator("option", { hasText: text }).first().getAttribute("value"),
    );
    await this.settle();
  }

  /** @param {string} name */
  press = (name) => this.page.getByRole("button", { name, exact: true }).click();

  /** @param {string | RegExp} text */
  sees = (text) => this.page.getByText(text).filter({ visible: true }).first().waitFor();

  /** The first row that has all of these. @param {(string | RegExp)[]} texts */
  row = (...texts) =>
    texts.reduce((rows, hasText) => rows.filter({ hasText }), this.page.getByRole("row")).first();

  /** Clicks the frame in a row of the flame graph, at a share of its width. @type {(row: number, share: number) => Promise<void>} */
  async clickFrame(row, share) {
    const graph = this.page.getByRole("img", { name: "Flame graph" });
    const width = (await graph.boundingBox())?.width ?? 0;
    await graph.click({ position: { x: share * width, y: 20 * row + 10 } });
  }

  /** Drags over the timeline, between two shares of its width. @type {(from: number, to: number) => Promise<void>} */
  async drag(from, to) {
    const box = await this.page.getByRole("img", { name: "Timeline of the whole recording" }).boundingBox();
    assert(box);
    await this.page.mouse.move(box.x + from * box.width, box.y + 30);
    await this.page.mouse.down();
    await this.page.mouse.move(box.x + to * box.width, box.y + 30);
    await this.page.mouse.up();
  }
}

/** Debian's. That channel drives a Firefox without Playwright's patches. From 1.65, it sends a command that Firefox 153 lacks. */
const BROWSERS = {
  chromium: () => chromium.launch({ executablePath: "/usr/bin/chromium", timeout: PATIENCE_MS }),
  firefox: () =>
    firefox.launch({ channel: "moz-firefox", executablePath: "/usr/bin/firefox-esr", timeout: PATIENCE_MS }),
};

/** @typedef {(user: User) => Promise<void>} Visit */

/** For a session that leaves the server as it found it. @param {Visit} session */
export async function inBothBrowsers(session) {
  for (const name of Object.keys(BROWSERS)) await inBrowser(session, name);
}

/** Runs a session, and fails on any fault. @param {Visit} session */
export async function inBrowser(session, name = process.env.FARPROF_BROWSER ?? "chromium") {
  const browser = await BROWSERS[/** @type {keyof BROWSERS} */ (name)]();
  const user = new User(await browser.newPage({ viewport: { width: 1280, height: 800 } }));
  try {
    await session(user);
    assert.deepEqual(user.faults, []);
  } catch (error) {
    console.error(name, user.page.url(), user.faults, await user.page.locator("body").innerText());
    throw error;
  } finally {
    await browser.close();
  }
}
