// Writes the messages that Sheaf sends to Celery's broker.
import { listOf } from './fields.js';
import { type CeleryOutcome, ORIGIN } from './outcome.js';
import { formatPython, formatTime } from './python-json.js';
import type { Step } from './steps.js';
import type { Sending } from './transport.js';

const REPR_LENGTH = 1_024;

/** The message that calls a step, in Celery's protocol 2. */
export function toMessage(step: Step, queue: string, defaultPriority: number): Sending {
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
    queue,
    correlationId: id,
    replyTo,
    priority: step.priority ?? defaultPriority,
    headers,
    body: formatPython([args, kwargs, { callbacks: links(callbacks), errbacks: links(errbacks), chain, chord }]),
  };
}

/** The `rpc://` reply for an outcome, or none if its caller named no queue. */
export function toReply({ name, id, status, result, traceback, replyTo }: CeleryOutcome): Sending[] {
  if (!replyTo) return [];
  const body = formatPython({ task_id: id, status, result, traceback, children: [] });
  return [{ name: `${name}r`, queue: replyTo, correlationId: id, headers: {}, body }];
}
