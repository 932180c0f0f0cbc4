import { randomUUID } from 'node:crypto';
import type { Stats } from 'node:fs';
import { type FileHandle, open, unlink, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import type { Readable } from 'node:stream';
import { CommandError, messageOf } from '../exit.js';
import { MAX_ROW_LENGTH, unreadable } from './row.js';

const CHUNK_BYTES = 32 * 1024;

/** A file as text that can be read more than once: first to check it, and then to send it. */
export class Source {
  private constructor(
    private readonly file: FileHandle,
    private readonly stats: Stats,
    private readonly encoding: string,
  ) {}

  /** Opens a file, or standard input for `-`. What can be read only once is first copied to a temporary file. */
  static async open(path: string, encoding: string): Promise<Source> {
    try {
      let file = path === '-' ? await spool(process.stdin) : await open(path);
      if (!(await file.stat()).isFile()) file = await spool(file.createReadStream());
      return new Source(file, await file.stat(), encoding);
    } catch (error) {
      throw new CommandError(`cannot read ${path === '-' ? 'standard input' : path}: ${messageOf(error)}`);
    }
  }

  /** The text, in pieces of whole lines. Every kind of line ending has become "\n", and the last line has one too. */
  async *text(): AsyncGenerator<string> {
    const decoder = new TextDecoder(this.encoding, { fatal: true });
    let line = 1;
    let rest = '';
    const decode = (bytes?: Buffer): string => {
      try {
        return decoder.decode(bytes, { stream: bytes !== undefined });
      } catch {
        throw this.#badBytes(line, bytes);
      }
    };
    for await (const bytes of this.#bytes()) {
      const text = decode(bytes);
      // A "\r" at the very end may be half of a "\r\n".
      const end = Math.max(text.lastIndexOf('\n'), text.slice(0, -1).lastIndexOf('\r')) + 1;
      if (rest.length > MAX_ROW_LENGTH) throw unreadable(line, 'it is longer than 8 MiB. A request may be 4 MiB.');
      if (end > 0) {
        const lines = withNewlines(rest + text.slice(0, end));
        line += countNewlines(lines);
        rest = '';
        yield lines;
      }
      rest += text.slice(end);
    }
    rest += decode();
    if (rest !== '') yield withNewlines(`${rest}\n`);
  }

  /** Throws if the file has changed since it was opened, because the rows to send would not be those checked. */
  async requireUnchanged(): Promise<void> {
    const { size, mtimeMs } = await this.file.stat();
    if (size !== this.stats.size || mtimeMs !== this.stats.mtimeMs) {
      throw new CommandError('the file changed while it was being checked. Nothing was sent.');
    }
  }

  close(): Promise<void> {
    return this.file.close();
  }

  async *#bytes(): AsyncGenerator<Buffer> {
    const buffer = Buffer.alloc(CHUNK_BYTES);
    for (let position = 0; position < this.stats.size; ) {
      const { bytesRead } = await this.file.read(
        buffer,
        0,
        Math.min(CHUNK_BYTES, this.stats.size - position),
        position,
      );
      if (bytesRead === 0) throw new CommandError('the file became shorter while it was being read.');
      position += bytesRead;
      yield buffer.subarray(0, bytesRead);
    }
  }

  #badBytes(firstLine: number, bytes: Buffer | undefined): CommandError {
    // A chunk after the first may start in the middle of a valid character, so its first three characters are skipped.
    const text = new TextDecoder(this.encoding).decode(bytes);
    const faultAt = Math.max(0, text.indexOf('\ufffd', firstLine > 1 ? 3 : 0));
    const advice = "Name the file's encoding, as in --encoding windows-1252 or --encoding utf-16le.";
    const line = firstLine + countNewlines(withNewlines(text.slice(0, faultAt)));
    return unreadable(line, `it has bytes that are not valid ${this.encoding}. ${advice}`);
  }
}

/** How many line breaks the text has. */
export function countNewlines(text: string): number {
  let count = 0;
  for (let at = text.indexOf('\n'); at >= 0; at = text.indexOf('\n', at + 1)) count++;
  return count;
}

function withNewlines(text: string): string {
  return text.replace(/\r\n?/g, '\n');
}

async function spool(input: Readable): Promise<FileHandle> {
  const path = join(tmpdir(), `sheaf-${randomUUID()}`);
  const file = await open(path, 'wx+', 0o600);
  // The system deletes an unlinked file when the process ends, even if it is killed.
  await unlink(path);
  await writeFile(file, input);
  return file;
}
