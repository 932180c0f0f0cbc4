// A pipeline of two campaigns, both named after the day. The first fetches sales, and the second saves them.
import { writeFile } from 'node:fs/promises';
import { DateTime } from 'luxon';
import { App, type Campaign, type CampaignEnding } from 'sheaf';
import { pathOf, sql } from './database.js';
import { type Sale, salesOf, shops } from './shops.js';

export const app = new App();

const yesterday = (): string => DateTime.utc().minus({ days: 1 }).toISODate();
const saving = (day: string): Campaign<[Sale]> => saveSale.campaign(day, { onEnd: { task: buildReport } });

/** Step 1 fans out, with one request for each shop. */
export const startReport = app.task('start-report', {}, async (day: string = yesterday()) => {
  const fetching = fetchSales.campaign(day, { onEnd: { task: sealSales } });
  await fetching.add(shops, (shop) => ({ args: [shop, day], id: shop }));
  await fetching.seal();
});

/** Step 2 streams a shop's sales into the second campaign. They have ids, so a retry adds none twice. */
const fetchSales = app.task('fetch-sales', { autoRetry: true }, async (shop: string, day: string) => {
  await saving(day).add(salesOf(shop, day), (sale) => ({ args: [sale], id: sale.receipt }));
});

/** Step 3 writes the sales of all shops, a thousand to a statement. */
const saveSale = app.batches<[sale: Sale]>('save-sale', { flushEvery: 1000, exclusive: true }, (requests) => {
  const rows = requests.map(() => '(?, ?, ?, ?)').join(', ');
  const values = requests.flatMap(({ args: [sale] }) => [sale.receipt, sale.day, sale.product, sale.cents]);
  sql(`INSERT OR REPLACE INTO sales VALUES ${rows}`, values);
});

/** Step 4 runs when every shop has been fetched. No more sales will come, so it seals the second campaign. */
const sealSales = app.task('seal-sales', {}, async (ending: CampaignEnding) => {
  assertComplete(ending);
  await saving(ending.name).seal();
});

/** Step 5 runs when every sale has been saved. */
const buildReport = app.task('build-report', {}, async (ending: CampaignEnding) => {
  assertComplete(ending);
  const lines = sql(
    `SELECT format('%9.2f EUR  %s', sum(cents) / 100.0, product) AS line
     FROM sales WHERE day = ? GROUP BY product ORDER BY sum(cents) DESC`,
    [ending.name],
  ).map((row) => `${row.line}\n`);
  await writeFile(pathOf(`${ending.name}.txt`), [`Sales of ${ending.name}\n`, ...lines]);
});

/** Stops the pipeline if something is missing. Replaying the campaign's dead letters calls back again. */
function assertComplete({ task, state, succeeded, total }: CampaignEnding): void {
  if (state !== 'finished' || succeeded < total) throw new Error(`${task} is ${state}, with ${succeeded} of ${total}.`);
}

app.schedule('nightly-report', { task: startReport, args: [], cron: '0 2 * * *' });
