// Turns signatures into the calls that start them, as Celery's `canvas.py` does. It does no I/O.
import { hash } from 'node:crypto';
import { asName, type Fields, fieldsOf, isFields, listOf, readTime } from './fields.js';
import { formatPython } from './python-json.js';
import { malformed, unsupported } from './rejection.js';
import { chordOf, type Workflow } from './workflow.js';

/** A call of one task. */
export interface Step {
  /** Unique among all steps, and the same if its plan is made again. */
  readonly name: string;
  readonly id: string;
  readonly task: string;
  readonly args: readonly unknown[];
  readonly kwargs: Fields;
  readonly queue: string | undefined;
  readonly priority: number | undefined;
  readonly etaMs: number | undefined;
  readonly expiresAtMs: number | undefined;
  readonly replyTo: string | undefined;
  /** Those that come from its signature's options, under Celery's names. */
  readonly headers: Fields;
  readonly workflow: Workflow;
}

interface Signature extends Fields {
  readonly subtask_type?: unknown;
  readonly args: readonly unknown[];
  readonly kwargs: Fields;
  readonly options: Fields;
}

/** Throws a `Rejection` if Sheaf could not start what directly follows a request. */
export function checkWorkflow(workflow: Workflow, hasRedisBackend: boolean): void {
  const { chain, chord, callbacks, errbacks } = workflow;
  const plan = new Plan('');
  for (const signature of [listOf(chain).slice(-1), chord, callbacks, errbacks].flatMap(listOf)) {
    plan.apply(signature, [], {});
  }
  if (!hasRedisBackend && (chordOf(workflow) || plan.chords.size > 0)) {
    throw unsupported('needs a chord, whose parts are counted in a Redis backend', 'give that as celery.backend');
  }
}

/** The calls that some signatures start. */
export class Plan {
  readonly steps: Step[] = [];
  /** The size of each chord that begins, by its id. */
  readonly chords = new Map<string, number>();
  #idCount = 0;

  /** @param name Steps are named after it, and ids made from it, so that the same plan always gives the same ones. */
  constructor(private readonly name: string) {}

  /**
   * @param leading What goes before the signature's own arguments, unless it is immutable.
   * @param given Options that override its own.
   */
  apply(value: unknown, leading: readonly unknown[], given: Fields): void {
    const signature = readSignature(value);
    const args = signature.immutable ? signature.args : [...leading, ...signature.args];
    const options = { ...signature.options, ...withoutNone(given) };
    if (!signature.subtask_type) this.#call(signature, args, options);
    else if (signature.subtask_type === 'chain') this.#chain(signature, args, options);
    else if (signature.subtask_type === 'group') this.#group(signature, args, options);
    else if (signature.subtask_type === 'chord') this.#chord(signature, args, options);
    else throw unsupported('is followed by a signature of a custom type', 'use chain, group and chord');
  }

  #call({ task, kwargs }: Signature, args: readonly unknown[], options: Fields): void {
    const name = asName(task);
    if (!name) throw malformed('a later step names no task');
    const queue = asName(options.queue);
    if (options.queue ? !queue : options.exchange && options.routing_key) {
      throw unsupported('is followed by a step that is not routed by a queue name', 'give that step queue="..."');
    }
    const { chain, chord, link: callbacks, link_error: errbacks } = options;
    const { group_id: group, group_index: groupIndex, root_id: rootId, parent_id: parentId } = options;
    this.steps.push({
      name: `${this.name}.${this.steps.length}`,
      id: asName(options.task_id) ?? this.#newId(),
      task: name,
      args,
      kwargs,
      queue,
      priority: readPriority(options.priority),
      etaMs: readMoment(options.countdown || options.eta, 'the eta of a later step'),
      expiresAtMs: readMoment(options.expires, 'the expiry of a later step'),
      replyTo: asName(options.reply_to),
      headers: readHeaders(options),
      workflow: { chain, chord, callbacks, errbacks, group, groupIndex, rootId, parentId },
    });
  }

  #chain(signature: Signature, args: readonly unknown[], options: Fields): void {
    const { task_id, group_id, group_index, chord, link, link_error, chain, ...shared } = options;
    const ended = withEnd(signature, { task_id, group_id, group_index, chord, link });
    const [first, ...rest] = stepsOf(ended).map((step) => withErrbacks(step, link_error));
    this.apply(first, args, { ...shared, chain: [...listOf(chain), ...rest.reverse()] });
  }

  #group(signature: Signature, args: readonly unknown[], options: Fields): void {
    const { task_id: id = this.#newId(), group_id: _outer, group_index: _index, ...shared } = options;
    for (const member of membersOf(signature)) {
      // A member that the caller made a part of a chord stays in that chord's group.
      this.apply(member, args, { ...shared, group_id: member.options.group_id ?? id });
    }
  }

  #chord({ kwargs }: Signature, args: readonly unknown[], options: Fields): void {
    const { task_id = this.#newId(), group_id, group_index, chord, link, link_error, chain, ...shared } = options;
    const ended = withEnd(readSignature(kwargs.body), { task_id, group_id, group_index, chord, link });
    const body = withOptions(withErrbacks(ended, link_error), { ...shared, chain });
    const members = membersOf(kwargs.header);
    if (members.length === 0) {
      this.apply(body, [[]], {});
      return;
    }
    const header = isFields(kwargs.header) ? readSignature(kwargs.header) : undefined;
    const id = asName(header?.options.task_id) ?? this.#newId();
    this.chords.set(id, members.length);
    for (const [index, member] of members.entries()) {
      const part = withEnd(member, { group_id: id, group_index: index, chord: body });
      this.apply(part, args, { queue: header?.options.queue, ...shared });
    }
  }

  #newId(): string {
    const digits = hash('sha256', `${this.name}#${this.#idCount++}`);
    return digits.replace(/^(.{8})(.{4}).(.{3}).(.{3})(.{12}).*/, '$1-$2-4$3-8$4-$5');
  }
}

function readSignature(value: unknown): Signature {
  const signature = fieldsOf(value, 'a later step');
  return {
    ...signature,
    args: listOf(signature.args),
    kwargs: fieldsOf(signature.kwargs ?? {}, 'kwargs of a later step'),
    options: withoutNone(fieldsOf(signature.options ?? {}, 'options of a later step')),
  };
}

/** The members of a group, or of a list, with nested groups flattened. */
function membersOf(value: unknown): Signature[] {
  return listOf(value)
    .map(readSignature)
    .flatMap((member) => (member.subtask_type === 'group' ? membersOf(member.kwargs.tasks) : [member]));
}

/** The steps of a chain, with nested chains flattened. A group and the step after it become a chord. */
function stepsOf(chain: Signature): Signature[] {
  const spread = (step: Signature): Signature[] =>
    step.subtask_type === 'chain' ? listOf(step.kwargs.tasks).map(readSignature).flatMap(spread) : [step];
  const steps: Signature[] = [];
  for (const step of spread(chain).reverse()) {
    const body = step.subtask_type === 'group' ? steps.pop() : undefined;
    const kwargs = { header: step, body, kwargs: {} };
    steps.push(body ? { task: 'celery.chord', subtask_type: 'chord', args: [], kwargs, options: {} } : step);
  }
  if (steps.length === 0) throw malformed('a later step is an empty chain');
  return steps.reverse();
}

/** Sets options on the last call of a signature, such as a chord's body. That call keeps its own id and links. */
function withEnd(signature: Signature, options: Fields): Signature {
  const { subtask_type: kind, kwargs, options: own } = signature;
  if (kind === 'chord') {
    return { ...signature, kwargs: { ...kwargs, body: withEnd(readSignature(kwargs.body), options) } };
  }
  if (kind === 'chain') {
    const tasks = stepsOf(signature).map((step, at, all) => (at === all.length - 1 ? withEnd(step, options) : step));
    return { ...signature, kwargs: { ...kwargs, tasks } };
  }
  if (kind !== 'group') {
    const link = union(own.link, options.link);
    return withOptions(signature, { ...options, task_id: own.task_id ?? options.task_id, link });
  }
  // A group can end a part of a chord only if the caller has set that chord up. Sheaf cannot write the tree of nested
  // results that Celery needs for a new one.
  const isSetUp = membersOf(signature).every((member) => member.options.chord && member.options.group_id);
  if ((options.chord && !isSetUp) || options.link) {
    throw unsupported(
      'is followed by a group that ends a part of a chord, or has a link',
      'add a step after that group',
    );
  }
  return signature;
}

function withErrbacks(signature: Signature, errbacks: unknown): Signature {
  const { subtask_type: kind, kwargs, options } = signature;
  if (listOf(errbacks).length === 0) return signature;
  if (kind === 'chord') {
    return { ...signature, kwargs: { ...kwargs, body: withErrbacks(readSignature(kwargs.body), errbacks) } };
  }
  if (kind !== 'group') return withOptions(signature, { link_error: union(options.link_error, errbacks) });
  const tasks = membersOf(signature).map((member) => withErrbacks(member, errbacks));
  return { ...signature, kwargs: { ...kwargs, tasks } };
}

function withOptions(signature: Signature, options: Fields): Signature {
  return { ...signature, options: { ...signature.options, ...withoutNone(options) } };
}

function withoutNone(options: Fields): Fields {
  return Object.fromEntries(Object.entries(options).filter(([, value]) => value !== undefined && value !== null));
}

/** Two lists of links as one, with each link once; or nothing, if both are empty. */
function union(first: unknown, second: unknown): unknown[] | undefined {
  const links = new Map([first, second].flatMap(listOf).map((link) => [formatPython(link), link]));
  return links.size > 0 ? [...links.values()] : undefined;
}

function readHeaders(options: Fields): Fields {
  const stamped = listOf(options.stamped_headers).map(String);
  return {
    ...(isFields(options.headers) && options.headers),
    shadow: options.shadow ?? null,
    timelimit: [options.time_limit, options.soft_time_limit].map((seconds) => Number(seconds) || null),
    ignore_result: options.ignore_result === true,
    stamped_headers: stamped,
    stamps: Object.fromEntries(stamped.map((stamp) => [stamp, options[stamp] ?? null])),
  };
}

function readPriority(value: unknown): number | undefined {
  if (value === undefined) return undefined;
  if (typeof value !== 'number' || value < 0 || value > 255) throw malformed("a later step's priority is not 0 to 255");
  return value;
}

/** Reads seconds from now, or a time. Since Celery 5.3 a time is wrapped in an object that names its type. */
function readMoment(value: unknown, what: string): number | undefined {
  const time = isFields(value) && '__value__' in value ? value.__value__ : value;
  if (time === undefined || typeof time === 'string') return readTime(time, what);
  const ms = new Date(Date.now() + Number(time) * 1000).getTime();
  if (Number.isNaN(ms)) throw malformed(`${what} is not a time`);
  return ms;
}
