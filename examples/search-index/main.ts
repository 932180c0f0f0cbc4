// Two shops save their products at every keystroke. Only the last version of each is indexed.
import { emptyOutputFolder } from '../support/output.js';
import { withWorker } from '../support/sheaf-command.js';
import { untilDrained, untilServed } from '../support/until.js';
import { app, indexProduct, openIndex, productChanged } from './tasks.js';

process.env.INDEX_DIR = emptyOutputFolder('search-index');

let edits = 0;

async function type(shop: string, id: number, text: string): Promise<void> {
  for (let length = 1; length <= text.length; length++) {
    await productChanged({ shop, id, text: text.slice(0, length) });
    edits++;
  }
}

function search(word: string): void {
  for (const shop of ['bakery', 'dairy']) {
    const db = openIndex(shop);
    const found = db.all('SELECT text FROM products WHERE products MATCH ? ORDER BY rowid', [word]);
    console.log(`"${word}" at the ${shop}: ${found.map(({ text }) => text).join('; ') || 'nothing'}`);
    db.close();
  }
}

await Promise.all([
  type('bakery', 1, 'Rye bread with caraway'),
  type('bakery', 2, 'Oat biscuits with honey'),
  type('bakery', 3, 'Honey cake'),
  type('dairy', 1, 'Yoghurt with honey'),
  type('dairy', 2, 'Salted butter'),
]);
console.log(`${edits} edits left ${(await indexProduct.stats()).waiting} requests waiting.`);

await withWorker(import.meta.dirname, '-A tasks.ts worker', async () => {
  await untilServed(indexProduct, 1);
  await untilDrained(indexProduct);
  search('honey');

  console.log('The dairy changes its yoghurt.');
  await type('dairy', 1, 'Yoghurt with plums');
  await untilDrained(indexProduct);
  search('honey');
});

await app.close();
