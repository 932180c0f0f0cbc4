// How the demo looks.
import { styleText } from 'node:util';
import type { BatchEndEvent, CampaignProgress } from 'sheaf';

type Style = Parameters<typeof styleText>[0];

const BAR_WIDTH = 25;
const CLEAR_LINE = '\r\x1b[K';

// Node leaves the colour out for a pipe, or when NO_COLOR is set.
const paint = (style: Style, text: string): string => styleText(style, text, { stream: process.stdout });

function bar(colour: Style, share: number): string {
  const filled = Math.ceil(share * BAR_WIDTH);
  return paint(colour, '█'.repeat(filled)) + paint('dim', '░'.repeat(BAR_WIDTH - filled));
}

// On a terminal, the progress bar stays below all that is printed.
let lastLine = '';

function print(line: string): void {
  process.stdout.write(`${process.stdout.isTTY ? CLEAR_LINE : ''}${line}\n${lastLine}`);
}

/** Starts a part of the demo. */
export function heading(title: string, explanation = ''): void {
  print(`\n${paint('bold', title)} ${explanation}`.trimEnd());
}

/** Shows labelled lines. */
export function facts(rows: Record<string, string>): void {
  const width = Math.max(...Object.keys(rows).map((label) => label.length));
  for (const [label, text] of Object.entries(rows)) print(`  ${paint('dim', label.padEnd(width))}  ${text}`);
}

/** Shows a line that stands out among the batches. */
export function showUrgent(text: string): void {
  print(`  ${paint('magenta', `urgent    ${text}`)}`);
}

/** Shows a batch as a bar, which is full at `flushEvery`. */
export function showBatch(worker: string, batch: BatchEndEvent, flushEvery: number): void {
  const colour = batch.trigger === 'count' ? 'green' : 'cyan';
  const outcomes = [`${batch.succeeded} sent`];
  if (batch.retried > 0) outcomes.push(paint('yellow', `${batch.retried} to retry`));
  if (batch.failed > 0) outcomes.push(paint('red', `${batch.failed} failed`));
  const columns = [
    paint('dim', worker),
    bar(colour, batch.size / flushEvery),
    `${String(batch.size).padStart(2)} by ${paint(colour, batch.trigger.padEnd(8))}`,
    outcomes.join(', '),
  ];
  print(`  ${columns.join('  ')}`);
}

/** Redraws the campaign's progress bar. A pipe gets it only once, when nothing is pending. */
export function showProgress({ state, total, pending }: CampaignProgress): void {
  const done = total - pending;
  const line = `  ${paint('bold', 'campaign')}  ${bar('blue', done / total)}  ${done} of ${total}, ${state}`;
  lastLine = pending > 0 && process.stdout.isTTY ? line : '';
  if (pending === 0) print(line);
  else if (lastLine) process.stdout.write(CLEAR_LINE + lastLine);
}
