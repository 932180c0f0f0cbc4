import { SheafError } from '../batch/errors.js';
import type { Backend, ClosedChord } from './backend.js';
import { asName, type Fields, listOf } from './fields.js';
import type { CelerySettings } from './options.js';
import { type CeleryOutcome, celeryException, ORIGIN, type Page, readPage, toException } from './outcome.js';
import { formatPython, formatTime } from './python-json.js';
import { Rejection } from './rejection.js';
import { Plan, type Step } from './steps.js';
import type { Sending, Transport } from './transport.js';
import { followersIn, optionsOf } from './workflow.js';

/** What a dispatcher works with. */
export interface DispatcherContext {
  readonly settings: CelerySettings;
  readonly transport: Transport;
  /** Absent unless the backend is Redis. */
  readonly backend: Backend | undefined;
  /** Whether the app defines or declares a task. */
  defines(task: string): boolean;
  onError(error: unknown): void;
}

/** Signatures to apply, with the arguments that go before their own and the options that override theirs. */
interface Start {
  readonly name: string;
  readonly signatures: readonly unknown[];
  readonly args: readonly unknown[];
  readonly options: Fields;
}

const REPR_LENGTH = 1_024;

/**
 * Does for outcomes what a Celery worker does when a task ends: it stores results, returns the parts of chords, and
 * sends the steps that follow. A page may be dispatched again after a crash, or by two workers at once. So each of
 * these is harmless to repeat, and what a page causes is named after its place in that page.
 */
export class Dispatcher {
  constructor(private readonly context: DispatcherContext) {}

  async dispatch(page: Page): Promise<void> {
    let outcomes = readPage(page);
    while (outcomes.length > 0) outcomes = await this.#end(outcomes, page.stamp);
  }

  /** Gives the failures that these outcomes cause in turn: of the bodies of chords, and of steps that cannot be sent. */
  async #end(own: readonly CeleryOutcome[], stamp: string): Promise<CeleryOutcome[]> {
    const { backend } = this.context;
    const inWorkflows = own.filter(({ workflow }) => workflow);
    const followers = inWorkflows.flatMap(endFollowers);
    await this.#store([...own, ...followers], stamp);
    if (inWorkflows.length === 0) return [];

    const chords = (await backend?.returnParts([...inWorkflows, ...followers])) ?? [];
    const complete = chords.filter(({ values }) => values);
    const starts = await Promise.all(inWorkflows.map((outcome) => this.#startsAfter(outcome)));
    const unsent = await this.#send([...starts.flat(), ...complete.map(startBody)]);
    await Promise.all(complete.map(({ id }) => backend?.removeChord(id)));
    return [...chords.filter(({ failure }) => failure).map(failBody), ...unsent];
  }

  async #store(outcomes: readonly CeleryOutcome[], stamp: string): Promise<void> {
    const { settings, backend, transport } = this.context;
    const wanted = outcomes.filter(({ ignoresResult }) => !ignoresResult);
    if (wanted.length === 0) return;
    if (settings.backend === 'rpc') await transport.reply(wanted.flatMap(toReply));
    else await backend?.store(wanted, stamp);
  }

  async #startsAfter({ name, id, status, result, workflow = {} }: CeleryOutcome): Promise<Start[]> {
    const options = { parent_id: id, root_id: workflow.rootId ?? id };
    if (status === 'FAILURE') return [{ name, signatures: listOf(workflow.errbacks), args: [id], options }];
    if (status !== 'SUCCESS') return [];
    const links = { name, signatures: listOf(workflow.callbacks), args: [result], options };
    const chain = listOf(workflow.chain);
    if (await this.#hasBeenCounted(chain)) return [links];
    const rest = { ...options, chain: chain.slice(0, -1) };
    return [links, { name: `${name}n`, signatures: chain.slice(-1), args: [result], options: rest }];
  }

  /** After a replay or a corrected loss, a chain must not go on if a chord has counted it as a part that failed. */
  async #hasBeenCounted(chain: readonly unknown[]): Promise<boolean> {
    const { backend } = this.context;
    const answers = await Promise.all(followersIn(chain).map(({ id, workflow }) => backend?.isReturned(id, workflow)));
    return answers.includes(true);
  }

  /** Gives a failure for each step that can never be sent. */
  async #send(starts: readonly Start[]): Promise<CeleryOutcome[]> {
    const { backend, transport, onError } = this.context;
    const plans = starts.flatMap((start) => this.#plan(start));
    await Promise.all(plans.flatMap(({ chords }) => Array.from(chords, ([id, size]) => backend?.openChord(id, size))));
    const steps = new Map(plans.flatMap((plan) => plan.steps).map((step) => [this.#toSending(step), step]));
    if (steps.size === 0) return [];
    return Array.from(await transport.send([...steps.keys()]), ([sending, reason]) => {
      const { name, id, task, workflow } = steps.get(sending) as Step;
      const message = `the Celery task ${JSON.stringify(task)} could not be sent: ${reason}.`;
      onError(new SheafError(message));
      const result = toException({ name: 'SendError', message });
      return { name, id, status: 'FAILURE', result, workflow, replyTo: sending.replyTo };
    });
  }

  /** The intake has checked what directly follows a request. That leaves the errbacks of a rejected or a later step. */
  #plan({ name, signatures, args, options }: Start): Plan[] {
    const plan = new Plan(name);
    try {
      for (const signature of signatures) plan.apply(signature, args, options);
      return [plan];
    } catch (error) {
      this.context.onError(error instanceof Rejection ? new SheafError(error.error.message) : error);
      return [];
    }
  }

  #toSending(step: Step): Sending {
    const { name, id, task, args, kwargs, replyTo, workflow } = step;
    const { chain, chord, callbacks, errbacks } = workflow;
    const links = (signatures: unknown): unknown => signatures && listOf(signatures);
    const time = (ms: number | undefined): string | null => (ms === undefined ? null : formatTime(new Date(ms)));
    const headers = {
      ...step.headers,
      lang: 'py',
      task,
      id,
      eta: time(step.etaMs),
      expires: time(step.expiresAtMs),
      group: workflow.group ?? null,
      group_index: workflow.groupIndex ?? null,
      retries: 0,
      root_id: workflow.rootId ?? id,
      parent_id: workflow.parentId ?? null,
      argsrepr: formatPython(args).slice(0, REPR_LENGTH),
      kwargsrepr: formatPython(kwargs).slice(0, REPR_LENGTH),
      origin: ORIGIN,
    };
    return {
      name,
      queue: step.queue ?? this.#route(task),
      correlationId: id,
      replyTo,
      priority: step.priority ?? this.context.settings.defaultPriority,
      headers,
      body: formatPython([args, kwargs, { callbacks: links(callbacks), errbacks: links(errbacks), chain, chord }]),
    };
  }

  #route(task: string): string {
    const { routes, queues, defaultQueue } = this.context.settings;
    const route = routes.find(({ pattern }) => pattern.test(task));
    // On the default queue, one of Sheaf's own tasks would reach the empty definition that Python keeps for it.
    return route?.queue ?? (this.context.defines(task) ? (queues[0] as string) : defaultQueue);
  }
}

/** The later steps of a chain fail with it. A revoke leaves them PENDING, as in Celery, but a chord still counts them. */
function endFollowers({ name, status, result, traceback, workflow }: CeleryOutcome): CeleryOutcome[] {
  if (status !== 'FAILURE' && status !== 'REVOKED') return [];
  const ending = { status, result, traceback, ignoresResult: status === 'REVOKED' };
  return followersIn(workflow?.chain).map((follower, index) => ({ name: `${name}f${index}`, ...follower, ...ending }));
}

function startBody({ closer: { name, id, workflow = {} }, values }: ClosedChord): Start {
  const options = { parent_id: id, root_id: workflow.rootId ?? id };
  return { name: `${name}b`, signatures: [workflow.chord], args: [values], options };
}

/** A failure whose chain is the body and what follows that, so that all of it fails. */
function failBody({ id, closer: { name, workflow = {} }, failure = '' }: ClosedChord): CeleryOutcome {
  const { task_id, link_error: errbacks, chain } = optionsOf(workflow.chord);
  return {
    name: `${name}b`,
    id: asName(task_id) ?? followersIn(workflow.chord).at(-1)?.id ?? id,
    status: 'FAILURE',
    result: celeryException('ChordError', failure),
    ignoresResult: true,
    workflow: { chain: [...listOf(chain), workflow.chord], errbacks, rootId: workflow.rootId },
  };
}

function toReply({ name, id, status, result, traceback, replyTo }: CeleryOutcome): Sending[] {
  if (!replyTo) return [];
  const body = formatPython({ task_id: id, status, result, traceback, children: [] });
  return [{ name: `${name}r`, queue: replyTo, correlationId: id, headers: {}, body }];
}
