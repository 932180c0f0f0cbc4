import { join } from 'node:path';
import sqlite from 'node-sqlite3-wasm';

const TABLE = 'CREATE TABLE IF NOT EXISTS sales (receipt TEXT PRIMARY KEY, day TEXT, product TEXT, cents INTEGER)';

/** The path of a file in REPORT_DIR. */
export const pathOf = (name: string): string => join(process.env.REPORT_DIR ?? '.', name);

/** Runs one statement on the table of sales, and gives its rows. */
export function sql(statement: string, values: (string | number)[]): Record<string, unknown>[] {
  const db = new sqlite.Database(pathOf('sales.db'));
  try {
    db.exec(TABLE);
    return db.all(statement, values);
  } finally {
    db.close();
  }
}
