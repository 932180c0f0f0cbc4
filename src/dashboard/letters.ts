import { inspect } from 'node:util';
import type { App, DeadLetter, ErrorRecord, Result, TaskClient } from '../index.js';
import { isNamed } from './reply.js';
import type { Field, LetterSummary, LetterView, RequestView } from './wire.js';

// The server formats values, as Node.js prints them, since JSON would lose bigint, Date, bytes and undefined.
const IN_FULL = { depth: 100, maxArrayLength: 200, maxStringLength: 5_000, breakLength: 80 };
const IN_BRIEF = { depth: 2, maxArrayLength: 8, maxStringLength: 80, breakLength: Infinity, compact: true };
const MAX_FIELD_LENGTH = 20_000;
const MAX_PREVIEW_LENGTH = 160;

/** A dead letter in one line. */
export function summarizeLetter(letter: DeadLetter): LetterSummary {
  const { id, args, kwargs, raw, failedAt, mayHaveRun, superseded } = letter;
  const values = raw === undefined ? [...args, ...(isEmpty(kwargs) ? [] : [kwargs])] : [raw];
  const preview = values
    .slice(0, MAX_PREVIEW_LENGTH)
    .map((value) => inspect(value, IN_BRIEF))
    .join(', ');
  return {
    id,
    preview: preview.length > MAX_PREVIEW_LENGTH ? `${preview.slice(0, MAX_PREVIEW_LENGTH)}…` : preview,
    failedAt,
    mayHaveRun,
    superseded,
  };
}

/** A dead letter with its arguments and its stack. */
export function presentLetter(letter: DeadLetter): LetterView {
  const { args, kwargs, headers, raw, error, retries, enqueuedAt, campaign } = letter;
  const fields = [raw === undefined ? valueField('Arguments', args) : valueField('Unreadable request', raw)];
  if (!isEmpty(kwargs)) fields.push(valueField('Keyword arguments', kwargs));
  if (!isEmpty(headers)) fields.push(valueField('Headers', headers));
  fields.push(errorField(error));
  return { ...summarizeLetter(letter), campaign, enqueuedAt, retries, fields };
}

/** Asks every task about a request id, and gives the answers of those that know it. */
export async function findRequest(app: App, id: string): Promise<RequestView[]> {
  const ask = (name: string): Promise<RequestView[]> =>
    findIn(app.taskNamed(name), id).catch((error) => (isNamed(error, 'FormatError') ? [] : Promise.reject(error)));
  return (await Promise.all((await app.taskNames()).map(ask))).flat();
}

async function findIn(task: TaskClient, id: string): Promise<RequestView[]> {
  const [result, letter] = await Promise.all([task.result(id).peek(), task.deadLetters.get(id)]);
  // A dead letter outlives its result.
  if (letter && !letter.superseded)
    return [{ task: task.name, state: 'FAILURE', fields: [], letter: presentLetter(letter) }];
  const { state, stage, dueAt } = result;
  if (stage === 'unknown' && !letter) return [];
  const worker = (stage === 'running' && (await task.workerOf(id))) || undefined;
  const supersededLetter = letter && presentLetter(letter);
  return [{ task: task.name, state, stage, dueAt, worker, fields: resultFields(result), supersededLetter }];
}

function resultFields({ state, value, error }: Result): Field[] {
  if (error) return [errorField(error)];
  return state === 'SUCCESS' ? [valueField('Result', value)] : [];
}

function valueField(label: string, value: unknown): Field {
  const text = inspect(value, IN_FULL);
  const excess = text.length - MAX_FIELD_LENGTH;
  return { label, text: excess > 0 ? `${text.slice(0, MAX_FIELD_LENGTH)}\n... ${excess} more characters` : text };
}

// A stack usually starts with the name and the message, but not if either was set after the error was made.
function errorField({ name, message, stack = '', code }: ErrorRecord): Field {
  const heading = `${name}: ${message}`;
  return {
    label: code === undefined ? 'Error' : `Error (code ${code})`,
    text: stack.startsWith(heading) ? stack : `${heading}\n${stack}`.trimEnd(),
  };
}

function isEmpty(record: object): boolean {
  return Object.keys(record).length === 0;
}
