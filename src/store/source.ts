import { createHash } from 'node:crypto';
import { SheafError } from '../batch/errors.js';
import type { Script } from './contract.js';
import { scripts, statements } from './lua/bundle.js';

const hashes = new Map<Script, string>();

function statementsOf({ name }: Script): (typeof statements)[number][] {
  return (scripts[name] ?? []).flatMap((index) => (statements[index] ? [statements[index]] : []));
}

/** The text that Redis is sent for a script. */
export function sourceOf(script: Script): string {
  return statementsOf(script)
    .map(([lua]) => lua)
    .join('\n');
}

/** What Redis knows a script by, once it has been sent. */
export function hashOf(script: Script): string {
  if (!hashes.has(script)) hashes.set(script, createHash('sha1').update(sourceOf(script)).digest('hex'));
  return hashes.get(script) as string;
}

/** Rewrites the line numbers in an error from a script as the files and lines that they were bundled from. */
export function locate(error: unknown, script: Script): unknown {
  if (!(error instanceof SheafError)) return error;
  error.message = error.message.replace(/@?user_script:(\d+)/g, (place, number) => {
    let linesLeft = Number(number);
    for (const [lua, file, line = 0] of statementsOf(script)) {
      const length = lua.split('\n').length;
      if (linesLeft <= length) return file ? `${file}:${line + linesLeft - 1}` : `the arguments of ${script.name}`;
      linesLeft -= length;
    }
    return place;
  });
  return error;
}
