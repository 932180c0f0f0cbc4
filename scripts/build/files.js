import { mkdirSync, readdirSync, statSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';

/** The paths of the files in a folder, at any depth, from that folder. */
export function filesUnder(folder) {
  const isFile = (name) => statSync(join(folder, name), { throwIfNoEntry: false })?.isFile();
  return readdirSync(folder, { recursive: true }).filter(isFile).sort();
}

/** Writes a file, and makes its folder if need be. */
export function write(path, content) {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, content);
}
