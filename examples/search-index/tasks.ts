import { join } from 'node:path';
import sqlite from 'node-sqlite3-wasm';
import { App } from 'sheaf';

export const app = new App();

export interface Product {
  shop: string;
  id: number;
  text: string;
}

/** Opens a shop's full-text index, which is a SQLite file in INDEX_DIR. */
export function openIndex(shop: string): sqlite.Database {
  const db = new sqlite.Database(join(process.env.INDEX_DIR ?? '.', `${encodeURIComponent(shop)}.db`));
  db.exec('CREATE VIRTUAL TABLE IF NOT EXISTS products USING fts5 (text)');
  return db;
}

export const indexProduct = app.batches<[product: Product], void>(
  'index-product',
  {
    groupBy: ({ args: [product] }) => product.shop, // a batch is for one shop's index
    flushEvery: 500,
    flushQuiet: 1, // index a shop once its edits have stopped for a second,
    flushInterval: 60, // or after a minute if they never stop
    exclusive: true, // one batch at a time for each shop, so an old version cannot overwrite a new one
    acksLate: true, // indexing twice does no harm
    ignoreResult: true,
  },
  (requests, { key: shop }) => {
    const rows = requests.map(() => '(?, ?)').join(', ');
    const values = requests.flatMap(({ args: [product] }) => [product.id, product.text]);
    const db = openIndex(String(shop));
    try {
      db.run(`INSERT OR REPLACE INTO products (rowid, text) VALUES ${rows}`, values);
    } finally {
      db.close();
    }
  },
);

/** Call this at every edit. If an earlier version of the product is still waiting, this one replaces it. */
export async function productChanged(product: Product): Promise<void> {
  await indexProduct.applyAsync([product], { collapseKey: `${product.shop}/${product.id}` });
}
