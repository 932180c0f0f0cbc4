import type { Command } from 'commander';
import type { App, AsyncResult, Result, TaskClient } from '../../index.js';
import type { AnswerFlags, ArgumentFlags, AskingFlags, SendingFlags } from '../command.js';
import {
  addCommand,
  argumentsOf,
  canWait,
  json,
  jsonFlag,
  seconds,
  secondsOrTime,
  sends,
  takesArguments,
  withFlags,
  yesFlag,
} from '../command.js';
import { EXIT, interruptible } from '../exit.js';
import { findRecipient, noteIfBuffered, noteIfStalled, requireResults, withTask } from '../find-task.js';
import { withApp } from '../open-app.js';
import { answer, confirm, note, print } from '../output.js';
import { counted, printable, timestamp, toJson } from '../text.js';

interface CallFlags extends SendingFlags, ArgumentFlags {
  headers?: Record<string, unknown>;
  countdown?: number;
  eta?: string;
  expires?: number | string;
  id?: string;
  collapseKey?: string;
}

interface ResultFlags extends AnswerFlags {
  wait?: boolean;
  timeout?: number;
}

/** Declares `sheaf call`, `sheaf result` and `sheaf revoke`. */
export function declareRequests(program: Command): void {
  const callCommand = addCommand(program, 'call <task>', 'send one request, and print its id', [
    'call add 2 3 --wait',
    `call send-email '{"to": "user1@example.com"}' --countdown 60`,
  ]);
  takesArguments(callCommand)
    .option('--headers <json>', 'headers, as a JSON object', json)
    .option('--countdown <seconds>', 'the wait before the request is ready', seconds)
    .option('--eta <time>', 'when the request is ready, as ISO text')
    .option('--expires <when>', 'revoke it unless it starts by then: seconds, or ISO text', secondsOrTime)
    .option('--id <id>', 'your own id, which is accepted once')
    .option('--collapse-key <key>', 'replace the request with this key that has not started, if there is one')
    .action(withFlags(call));
  sends(canWait(callCommand, 'wait for the result, and print it instead'));

  const resultCommand = addCommand(program, 'result <task> <id>', "print a request's state, and its value or error", [
    'result send-email invoice-1042',
    'result send-email invoice-1042 --timeout 60 --json',
  ]).action(withFlags(result));
  canWait(resultCommand, 'wait until the request has ended').addOption(jsonFlag());

  addCommand(program, 'revoke <task> <ids...>', 'end waiting requests as REVOKED', ['revoke send-email invoice-1042'])
    .addOption(yesFlag())
    .addOption(jsonFlag())
    .action(withFlags(revoke));
}

/** Sends one request, and prints its id, or with --wait its result. */
async function call(flags: CallFlags, name: string, given: unknown[]): Promise<void> {
  const { kwargs, headers, countdown, eta, expires, id, priority, collapseKey, allowEviction } = flags;
  const args = argumentsOf(flags, given);
  const send = async (app: App): Promise<void> => {
    const task = await findRecipient(app, name, flags);
    if (flags.wait) await requireResults(task);
    const request = await task.applyAsync(args, {
      kwargs,
      headers,
      countdown,
      eta,
      expires,
      id,
      priority,
      collapseKey,
    });
    if (!flags.wait) answer(flags, { id: request.id, duplicate: request.duplicate }, request.id);
    if (request.duplicate) note(`the id "${request.id}" was already taken, so nothing was added.`);
    else await noteIfStalled(task);
    if (!flags.wait) return;
    await noteIfBuffered(task);
    await showResult(task, request, flags);
  };
  await withApp(flags, send, { allowEviction });
}

/** Prints a request's state, with its value or its error. */
function result(flags: ResultFlags, name: string, id: string): Promise<void> {
  return withTask(flags, name, async (task) => {
    const request = task.result(id);
    // With ignoreResult, Redis still knows a request that has not ended, and one that overrode the option has a result.
    const { stage } = await request.peek();
    if (stage === 'unknown' || (stage !== undefined && flags.wait)) await requireResults(task);
    await showResult(task, request, flags);
  });
}

/** Ends waiting requests as REVOKED. */
function revoke(flags: AskingFlags, name: string, ids: string[]): Promise<void> {
  return withTask(flags, name, async (task) => {
    const requests = [...new Set(ids)].map((id) => task.result(id));
    await confirm(flags, `revoke ${counted(requests.length, 'request')} of "${name}"`);
    const outcomes = await interruptible(
      () => Promise.all(requests.map(async (one) => ({ id: one.id, revoked: await one.revoke() }))),
      'Some requests may be revoked. The rest are as they were.',
    );
    if (flags.json) print(toJson(outcomes));
    for (const { id, revoked } of outcomes) {
      if (!flags.json) print(printable(`${id}: ${revoked ? 'revoked' : 'not waiting, so not revoked'}`));
      if (!revoked) process.exitCode = EXIT.failed;
    }
  });
}

async function showResult(task: TaskClient, request: AsyncResult, flags: ResultFlags): Promise<void> {
  const waited = flags.wait
    ? await request.get({ timeout: flags.timeout }).catch((error: unknown) => error)
    : undefined;
  const result = await request.peek();
  const worker = (result.stage === 'running' && (await task.workerOf(request.id))) || undefined;
  answer(flags, { id: request.id, ...result, worker }, describe(result, worker));
  if (result.state === 'SUCCESS') return;
  const hasFailed = result.state === 'FAILURE' || result.state === 'REVOKED';
  process.exitCode = hasFailed ? EXIT.failed : EXIT.pending;
  // The request has no result, so the error says why the wait ended: a timeout, for example.
  if (!hasFailed && waited instanceof Error) throw waited;
}

function describe(result: Result, worker: string | undefined): string {
  const { state, stage, value, error } = result;
  const heading = stage ? `${state} (${worker ? `running on ${worker}` : describeStage(result)})` : state;
  if (error) return `${heading} ${error.name}: ${error.message}`;
  return value === undefined ? heading : `${heading} ${toJson(value)}`;
}

function describeStage({ stage, dueAt }: Result): string {
  if (stage === 'unknown') return 'unknown: never sent, or its result is gone';
  return dueAt ? `delayed until ${timestamp(dueAt)}` : String(stage);
}
