import { SheafError } from '../batch/errors.js';
import type { Backend, ClosedChord } from './backend.js';
import { asName, type Fields, listOf } from './fields.js';
import type { CelerySettings } from './options.js';
import { type CeleryOutcome, celeryException, type Page, readPage, toException } from './outcome.js';
import { Rejection } from './rejection.js';
import { toMessage, toReply } from './sending.js';
import { Plan, type Step } from './steps.js';
import type { Transport } from './transport.js';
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

/**
 * Does for outcomes what a Celery worker does when a task ends: it stores results, returns the parts of chords, and
 * sends the steps that follow. A page of outcomes may be dispatched again after a crash, or by two workers at once, so
 * each of these must be harmless to repeat. For that, each step gets a name from its outcome's place in the page, and
 * the transport sends a name only once.
 */
export class Dispatcher {
  constructor(private readonly context: DispatcherContext) {}

  async dispatch(page: Page): Promise<void> {
    let outcomes = readPage(page);
    while (outcomes.length > 0) outcomes = await this.#end(outcomes, page.stamp);
  }

  /** Gives the further failures that these outcomes cause: bodies of failed chords, and steps that cannot be sent. */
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

  async #startsAfter(outcome: CeleryOutcome): Promise<Start[]> {
    const { name, id, status, result, workflow = {} } = outcome;
    const options = parentOptions(outcome);
    if (status === 'FAILURE') return [{ name, signatures: listOf(workflow.errbacks), args: [id], options }];
    if (status !== 'SUCCESS') return [];
    const links = { name, signatures: listOf(workflow.callbacks), args: [result], options };
    const chain = listOf(workflow.chain);
    if (await this.#hasBeenCounted(chain)) return [links];
    const rest = { ...options, chain: chain.slice(0, -1) };
    return [links, { name: `${name}n`, signatures: chain.slice(-1), args: [result], options: rest }];
  }

  /** Whether a chord has counted this chain as a failed part. If so, a replay that succeeds must not continue it. */
  async #hasBeenCounted(chain: readonly unknown[]): Promise<boolean> {
    const { backend } = this.context;
    const answers = await Promise.all(followersIn(chain).map(({ id, workflow }) => backend?.isReturned(id, workflow)));
    return answers.includes(true);
  }

  /** Gives a failure for each step that can never be sent. */
  async #send(starts: readonly Start[]): Promise<CeleryOutcome[]> {
    const { settings, backend, transport, onError } = this.context;
    const plans = starts.flatMap((start) => this.#plan(start));
    await Promise.all(plans.flatMap(({ chords }) => Array.from(chords, ([id, size]) => backend?.openChord(id, size))));
    const steps = new Map(
      plans
        .flatMap((plan) => plan.steps)
        .map((step) => [toMessage(step, this.#queueOf(step), settings.defaultPriority), step]),
    );
    if (steps.size === 0) return [];
    return Array.from(await transport.send([...steps.keys()]), ([sending, reason]) => {
      const { name, id, task, workflow } = steps.get(sending) as Step;
      const message = `the Celery task ${JSON.stringify(task)} could not be sent: ${reason}.`;
      onError(new SheafError(message));
      const result = toException({ name: 'SendError', message });
      return { name, id, status: 'FAILURE', result, workflow, replyTo: sending.replyTo };
    });
  }

  /**
   * Logs signatures that cannot be applied, and gives no plan for them. That is rare, since the intake has checked what
   * directly follows a request. It has not checked the errbacks of a rejected message, or those of a later step.
   */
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

  #queueOf({ task, queue }: Step): string {
    if (queue) return queue;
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

/** The options that make a step the child of this outcome's call. */
function parentOptions({ id, workflow }: CeleryOutcome): Fields {
  return { parent_id: id, root_id: workflow?.rootId ?? id };
}

function startBody({ closer, values }: ClosedChord): Start {
  const { name, workflow } = closer;
  return { name: `${name}b`, signatures: [workflow?.chord], args: [values], options: parentOptions(closer) };
}

/** A `ChordError` for a chord's body. The body and its later steps are put in `chain`, so `endFollowers` fails them. */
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
