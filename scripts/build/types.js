import { readFileSync, rmSync } from 'node:fs';
import { join, posix, sep } from 'node:path';
import { filesUnder, write } from './files.js';

/**
 * Moves a compiled library's declarations to types/, where they count as CommonJS, and points those of the ES entry
 * points at them. An ES module can import CommonJS types, so one set serves both. With two, TypeScript would refuse a
 * CommonJS file's `App` where an ES module expects one.
 */
export function addTypes(library, entries) {
  for (const name of filesUnder(library).filter((name) => /\.d\.c?ts$/.test(name))) {
    if (!name.startsWith(`cli${sep}`)) write(join(library, 'types', name), readFileSync(join(library, name)));
    rmSync(join(library, name));
  }
  write(join(library, 'types/package.json'), '{ "type": "commonjs" }\n');
  for (const file of Object.values(entries)) {
    const target = posix.relative(posix.dirname(file), `types/${file}`);
    write(join(library, file.replace(/js$/, 'd.ts')), `export * from './${target}';\n`);
  }
}
