// What commands are declared with: help and actions, the flags that several share, and parsers for flags' values.
import { type Command, InvalidArgumentError, Option } from 'commander';
import type { Priority } from '../index.js';
import { CommandError } from './exit.js';
import { parseJson } from './text.js';

/** The flags that every command takes. */
export interface GlobalFlags {
  app?: string;
  broker?: string;
  prefix?: string;
}

/** The flags of a command that prints an answer. */
export interface AnswerFlags extends GlobalFlags {
  json?: boolean;
}

/** The flags of a command that asks before it acts. */
export interface AskingFlags extends AnswerFlags {
  yes?: boolean;
}

/** The flags of a command that adds requests. */
export interface SendingFlags extends AnswerFlags {
  priority?: Priority;
  newTask?: boolean;
  allowEviction?: boolean;
  wait?: boolean;
  timeout?: number;
}

/** The flags of a command that takes a request's arguments. */
export interface ArgumentFlags {
  args?: unknown;
  kwargs?: Record<string, unknown>;
}

/** The flag of a command that can act on one key of `groupBy`. */
export interface KeyFlags {
  key?: string;
}

/** Adapts a function of a command's flags and operands to Commander. The flags include the global ones. */
export function withFlags(
  run: (flags: never, ...operands: never[]) => Promise<void>,
): (this: Command) => Promise<void> {
  // Commander passes the flags that the command declared, but its types cannot express that.
  return function (this: Command) {
    return run(this.optsWithGlobals() as never, ...(this.processedArgs as never[]));
  };
}

/** Adds a command whose help ends with examples. */
export function addCommand(parent: Command, usage: string, description: string, examples: string[]): Command {
  const lines = examples.map((example) => `  sheaf ${example}`);
  return parent
    .command(usage)
    .description(description)
    .addHelpText('after', `\nExamples:\n${lines.join('\n')}`);
}

/** The flag of a command that can print its answer as JSON. */
export const jsonFlag = (): Option => new Option('--json', 'print JSON');

/** The flag of a command that asks first. */
export const yesFlag = (): Option => new Option('-y, --yes', 'do not ask first');

/** The flag of a command that can act on one key of `groupBy`. A key is text, so `007` is not `7`. */
export const keyFlag = (description: string): Option => new Option('--key <key>', description);

/** Adds the operands and flags that give a request's arguments. */
export function takesArguments(command: Command): Command {
  return command
    .argument('[args...]', 'each argument, as JSON', (text, earlier: unknown[] = []) => [...earlier, json(text)])
    .option('--args <json>', 'all arguments, as one JSON array', json)
    .option('--kwargs <json>', 'named arguments, as a JSON object', json);
}

/** A request's arguments, from the operands or from --args. */
export function argumentsOf(flags: ArgumentFlags, operands: unknown[]): unknown[] {
  const { args = operands } = flags;
  if (flags.args !== undefined && operands.length > 0) throw new CommandError('give arguments or --args, not both.');
  if (!Array.isArray(args)) throw new CommandError(`--args must be a JSON array, as in '[1, "two"]'.`);
  return args;
}

/** Adds the flags of a command that can wait for work to end. */
export function canWait(command: Command, what: string): Command {
  const timeout = new Option('--timeout <seconds>', 'wait, but no longer than this');
  return command.option('--wait', what).addOption(timeout.argParser(timerSeconds).implies({ wait: true }));
}

/** Adds the flags of a command that adds requests. */
export function sends(command: Command): Command {
  const priority = new Option(
    '--priority <priority>',
    "batches are filled from the highest first (default: the task's)",
  );
  return command
    .addOption(priority.choices(['high', 'normal', 'low']))
    .option('--new-task', 'send even if the name is unknown and looks misspelt')
    .option('--allow-eviction', 'without -A, send even to a Redis that may evict a backlog')
    .addOption(jsonFlag());
}

/** Reads a whole number within bounds. */
export function wholeNumber(least: number, most = Number.MAX_SAFE_INTEGER): (text: string) => number {
  const bounds = most === Number.MAX_SAFE_INTEGER ? `of ${least} or more` : `from ${least} to ${most}`;
  return (text) => {
    if (/^\d+$/.test(text) && Number(text) >= least && Number(text) <= most) return Number(text);
    throw new InvalidArgumentError(`It must be a whole number ${bounds}.`);
  };
}

/** Reads a port. With 0, the system picks a free one. */
export const port = wholeNumber(0, 65_535);

/** Reads a number of seconds. */
export function seconds(text: string): number {
  if (/^\d*\.?\d+$/.test(text)) return Number(text);
  throw new InvalidArgumentError('It must be a number of seconds, such as 30 or 0.5.');
}

/** Reads a number of seconds, or leaves a time as text for the library to read. */
export function secondsOrTime(text: string): number | string {
  return /^[\d.]+$/.test(text) ? seconds(text) : text;
}

/** Reads a number of seconds for a timer, which cannot wait much longer than 24 days. */
export function timerSeconds(text: string): number {
  if (seconds(text) <= 24 * 86_400) return seconds(text);
  throw new InvalidArgumentError('It must be no more than 24 days, in seconds.');
}

/** Reads names with commas between them. The flag may be repeated. */
export function names(text: string, earlier: string[] = []): string[] {
  return [...earlier, ...text.split(',').map((name) => name.trim())];
}

/** Reads a JSON value. */
export function json(text: string): unknown {
  try {
    return parseJson(text);
  } catch {
    throw new InvalidArgumentError(`It must be JSON. Text needs quotes of its own, as in '"hello"'.`);
  }
}
