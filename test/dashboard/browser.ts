import { existsSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { type Browser, chromium } from 'playwright-core';
import { afterAll, beforeAll, beforeEach, expect, onTestFinished } from 'vitest';

const NAMES = ['chromium', 'chromium-browser', 'google-chrome'];
const MISSING = 'no Chromium is on PATH. Install one, or set SHEAF_CHROMIUM to the path of Chromium or Chrome';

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
    if (executablePath) browser = await chromium.launch({ executablePath, args: ['--disable-gpu', '--disable-quic'] });
    else if (process.env.CI === 'true') throw new Error(MISSING);
    else process.stderr.write(`The dashboard's browser tests are skipped: ${MISSING}.\n`);
  });
  beforeEach(({ skip }) => skip(!browser, MISSING));
  afterAll(() => browser?.close());

  return async (url, options = {}) => {
    const page = await browser.newPage(options);
    const faults = [];
    page.on('pageerror', (error) => faults.push(error.message));
    page.on('console', (line) => /Content Security Policy|Trusted/.test(line.text()) && faults.push(line.text()));
    page.on(
      'request',
      (request) => new URL(request.url()).origin === new URL(url).origin || faults.push(request.url()),
    );
    onTestFinished(async () => {
      await page.close();
      expect(faults).toEqual([]);
    });
    await page.goto(url);
    return page;
  };
}

/** The section of the page that has this name. */
export const region = (scope, name) => scope.getByRole('region', { name, exact: true });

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
