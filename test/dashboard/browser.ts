import { existsSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { type Browser, chromium, type Page } from 'playwright-core';
import { afterAll, beforeAll, beforeEach, expect, onTestFinished } from 'vitest';

const NAMES = ['chromium', 'chromium-browser', 'google-chrome'];
const MISSING = 'no Chromium is on PATH. Install one, or set SHEAF_CHROMIUM to the path of Chromium or Chrome';

const UNUSED_FEATURES = [
  // Chromium spends about as much time on these as on the page.
  ...['WebUIOmniboxPopup', 'WebUIOmniboxAimPopup', 'InitialWebUI', 'WebUIReloadButton', 'RenderDocument'],
  // This list replaces Playwright's, so it repeats those that would delay input or use the network.
  ...['PaintHolding', 'HttpsUpgrades', 'MediaRouter', 'OptimizationHints', 'NetworkTimeServiceQuerying', 'AimEnabled'],
  ...['LensOverlay', 'Translate'],
];
const FLAGS = ['--disable-gpu', '--disable-quic', `--disable-features=${UNUSED_FEATURES}`];

function findChromium() {
  const folders = (process.env.PATH ?? '').split(delimiter);
  const paths = NAMES.flatMap((name) => folders.map((folder) => join(folder, name)));
  return process.env.SHEAF_CHROMIUM || paths.find(existsSync);
}

/**
 * Starts one Chromium for the tests of a file, and gives a function that opens a page. With no browser the tests are
 * skipped, except in CI. A page fails its test if it throws, breaks its policy or asks anything of another origin.
 */
export function useBrowser() {
  const executablePath = findChromium();
  let browser: Browser;
  beforeAll(async () => {
    if (executablePath) browser = await chromium.launch({ executablePath, args: FLAGS });
    else if (process.env.CI === 'true') throw new Error(MISSING);
    else process.stderr.write(`The dashboard's browser tests are skipped: ${MISSING}.\n`);
  });
  beforeEach(({ skip }) => skip(!browser, MISSING));
  afterAll(() => browser?.close());

  // A new page costs a new renderer process, so the tests that give no options take turns on one.
  let sharedPage: Page | undefined;
  const newPage = async (options) => {
    const page = await browser.newPage(options);
    await page.addInitScript(hurry);
    return page;
  };

  return async (url, options = undefined) => {
    const page = options ? await newPage(options) : (sharedPage ?? (await newPage({})));
    if (!options) sharedPage = page;
    const faults = [];
    page.on('pageerror', (error) => faults.push(error.message));
    page.on('console', (line) => /Content Security Policy|Trusted/.test(line.text()) && faults.push(line.text()));
    page.on(
      'request',
      (request) => new URL(request.url()).origin === new URL(url).origin || faults.push(request.url()),
    );
    onTestFinished(async () => {
      await (options ? page.close() : reset(page));
      expect(faults).toEqual([]);
    });
    await page.goto(url);
    return page;
  };
}

async function reset(page) {
  for (const event of ['pageerror', 'console', 'request']) page.removeAllListeners(event);
  await page.unrouteAll({ behavior: 'ignoreErrors' });
  await Promise.all([page.mouse.move(0, 0), page.keyboard.up('Enter'), page.evaluate(() => sessionStorage.clear())]);
  await page.goto('about:blank');
}

/** Runs in the page, and shortens two waits: the second between polls, and the half second after each change. */
function hurry() {
  const { setInterval, setTimeout } = window;
  window.setInterval = (run, ms) => setInterval(run, ms === 1_000 ? 250 : ms);
  window.setTimeout = (run, ms) => setTimeout(run, ms === 500 ? 100 : ms);
}

/** Moves the page's clock on, so that its slower reads are due and its notices have been up for long enough. */
export function skipAhead(page, ms) {
  return page.evaluate((ms) => {
    const now = performance.now.bind(performance);
    performance.now = () => now() + ms;
  }, ms);
}

/** The section of the page that has this name. */
export const region = (scope, name) => scope.locator(`section[aria-label=${JSON.stringify(name)}]:visible`);

export const button = (scope, name) => scope.getByRole('button', { name, exact: true });

/** Waits until the text of an element matches. */
export const shows = (locator, text) => expect.poll(() => locator.textContent(), { interval: 50 }).toMatch(text);

/** Waits for a notice of how an action went. */
export const tells = (page, text) => shows(page.getByRole('status'), text);

/** Answers the question that the page is asking. */
export const answer = (page, verb) => button(page.getByRole('dialog'), verb).click();

export async function lookUp(page, id) {
  await page.getByLabel('Look up a request id').fill(id);
  await page.keyboard.press('Enter');
  return region(page, 'Request');
}

/** Opens the first group of dead letters, and gives the row of its newest letter. */
export async function openFirstGroup(page, card = 'Dead letters') {
  const group = region(page, card).getByRole('listitem').first();
  await group.getByRole('button', { expanded: false }).click();
  return group.getByRole('listitem').first();
}

/** Opens that letter too. */
export async function openFirstLetter(page, card = undefined) {
  const letter = await openFirstGroup(page, card);
  await letter.getByRole('button', { expanded: false }).click();
  return letter;
}
