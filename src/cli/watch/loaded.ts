// Finds out which of the user's files a worker process has loaded. It asks V8, and so works with any loader.
import { Session } from 'node:inspector';
import { createRequire } from 'node:module';
import { isAbsolute, join, sep } from 'node:path';
import { fileURLToPath } from 'node:url';
import type { Reporter } from '../serve/reports.js';

const JSON_CHECK_MS = 250;
const SHEAF = join(import.meta.dirname, '../../');

/** Reports each of the user's files that this process loads, for as long as it lives. */
export function reportLoadedFiles(report: Reporter): void {
  const seen = new Set<string>();
  const note = (file: string): void => {
    if (seen.has(file)) return;
    seen.add(file);
    const isUsers = isAbsolute(file) && !file.startsWith(SHEAF) && !file.split(sep).includes('node_modules');
    if (isUsers) report({ kind: 'loaded', file });
  };

  const session = new Session();
  session.connect();
  session.on('Debugger.scriptParsed', ({ params: { url } }) => {
    note(url.startsWith('file:///') ? fileURLToPath(url) : url);
  });
  session.post('Debugger.enable');
  // Otherwise a `debugger` statement would stop for this session.
  session.post('Debugger.setSkipAllPauses', { skip: true });

  // JSON is no script. Both `import` and `require` keep it in this cache.
  const { cache } = createRequire(import.meta.url);
  setInterval(() => Object.keys(cache).forEach(note), JSON_CHECK_MS).unref();
}
