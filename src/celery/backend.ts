import type { Values } from '../store/contract.js';
import { isFinal } from '../store/results.js';
import { type Fields, listOf } from './fields.js';
import type { CeleryOutcome } from './outcome.js';
import { formatPython, parseVerbatim } from './python-json.js';
import { type CHORD, hasPart, returnParts, storeResults } from './scripts.js';
import type { CeleryServer } from './server.js';
import { chordOf, type Workflow } from './workflow.js';

/** A chord whose parts are all in. */
export interface ClosedChord {
  readonly id: string;
  /** The outcome that brought the last part. */
  readonly closer: CeleryOutcome;
  /** Why the body is not to run. */
  readonly failure?: string;
  /** What the body is given. */
  readonly values?: unknown[];
}

type Part = [version: 1, id: string, status: string, result: unknown];
/** A result, and the results in it if it is a group's. */
type Tree = [[id: string, parent: unknown], Tree[] | null];

// Celery's default. A chord whose keys expire between two of its parts never ends.
const LEAST_CHORD_MS = 86_400_000;

/** Celery's result backend on Redis. */
export class Backend {
  #isSharded = false;

  constructor(
    readonly server: CeleryServer,
    private readonly keyPrefix: string,
    private readonly resultMs: number,
  ) {}

  get #chordMs(): number {
    return Math.max(this.resultMs, LEAST_CHORD_MS);
  }

  /**
   * Stores results in Celery's format, and wakes those who wait for them.
   * @param stamp The stamp of their page.
   */
  async store(outcomes: readonly CeleryOutcome[], stamp: string): Promise<void> {
    const doneAt = formatPython(new Date(Number(stamp) / 1000));
    // Of several outcomes for one id, the last is stored.
    const results = new Map<string, string>();
    for (const outcome of outcomes) {
      results.set(`${this.keyPrefix}celery-task-meta-${outcome.id}`, formatResult(outcome, stamp, doneAt));
    }
    const store = (resultKeys: string[], texts: string[]): Promise<unknown> =>
      this.server.run(storeResults, { resultKeys }, { resultMs: this.resultMs, stamp: Number(stamp), results: texts });
    try {
      if (!this.#isSharded) await store([...results.keys()], [...results.values()]);
    } catch (error) {
      // A service that is sharded behind one endpoint lets a script have the keys of one slot only.
      if (!(error as Error).message.includes('CROSSSLOT')) throw error;
      this.#isSharded = true;
    }
    if (this.#isSharded) await Promise.all(Array.from(results, ([key, text]) => store([key], [text])));
  }

  /** Adds outcomes to the chords that they are parts of, each id once. Gives the chords that now have all their parts. */
  async returnParts(outcomes: readonly CeleryOutcome[]): Promise<ClosedChord[]> {
    const chords = new Map<string, CeleryOutcome[]>();
    for (const outcome of outcomes) {
      const id = outcome.workflow && isFinal(outcome.status) ? chordOf(outcome.workflow) : undefined;
      if (id && !chords.get(id)?.push(outcome)) chords.set(id, [outcome]);
    }
    return (await Promise.all(Array.from(chords, ([id, parts]) => this.#returnTo(id, parts)))).flat();
  }

  /** Whether Sheaf has added a call to its chord already. */
  async isReturned(id: string, workflow: Workflow): Promise<boolean> {
    const chord = chordOf(workflow);
    if (!chord) return false;
    return (await this.server.run(hasPart, this.#keysOf(chord), placeOf(id, workflow))).isReturned;
  }

  /** Says how many parts a new chord has. */
  async openChord(id: string, size: number): Promise<void> {
    await this.server.request((client) => client.set(this.#keysOf(id).size, size, 'PX', this.#chordMs));
  }

  /** Removes a chord whose body has been sent. */
  async removeChord(id: string): Promise<void> {
    const { parts, size, added, closer } = this.#keysOf(id);
    await this.server.request((client) => client.del(parts, size, added, closer));
  }

  async #returnTo(id: string, outcomes: readonly CeleryOutcome[]): Promise<ClosedChord[]> {
    const rows = outcomes.map(({ name, id, status, result, workflow = {} }) => ({
      name,
      ...placeOf(id, workflow),
      member: formatPython([1, id, status, result]),
    }));
    const reply = await this.server.run(returnParts, this.#keysOf(id), { keptMs: this.#chordMs, rows });
    const closer = outcomes.find(({ name }) => name === reply.closer);
    if (!closer) return [];
    if (reply.isUnordered) return [{ id, closer, failure: 'Sheaf needs result_chord_ordered, which is turned off' }];
    try {
      return [{ id, closer, ...join(reply.members ?? [], reply.tree) }];
    } catch (error) {
      return [{ id, closer, failure: `Join error: ${(error as Error).message}` }];
    }
  }

  #keysOf(chord: string): Values<typeof CHORD> {
    const tree = `${this.keyPrefix}celery-taskset-meta-${chord}`;
    return { tree, parts: `${tree}.j`, size: `${tree}.s`, added: `${tree}.t`, closer: `${tree}.sheaf` };
  }
}

/** lua/backend.lua reads the first two fields. */
function formatResult(outcome: CeleryOutcome, stamp: string, doneAt: string): string {
  const { id, status, result, traceback, workflow, extended } = outcome;
  const more = { ...extended, ...(workflow && { group_id: workflow.group, parent_id: workflow.parentId }) };
  return (
    `{"sheaf_stamp":${stamp},"status":"${status}","result":${formatPython(result)},` +
    `"traceback":${formatPython(traceback)},"children":[],"date_done":${isFinal(status) ? doneAt : null},` +
    `"task_id":${JSON.stringify(id)}${workflow || extended ? `,${formatPython(more).slice(1)}` : '}'}`
  );
}

/** The score of a part's member, and how the member starts. */
function placeOf(id: string, { groupIndex }: Workflow): { index: string; start: string } {
  return { index: typeof groupIndex === 'number' ? String(groupIndex) : '+inf', start: `[1,${JSON.stringify(id)},` };
}

/** @param saved The chord's tree, which Celery saves if there are groups within its header. */
function join(members: readonly Buffer[], saved: string | undefined): Pick<ClosedChord, 'failure' | 'values'> {
  const parts = members.map((member) => parseVerbatim(String(member)) as Part);
  const failed = parts.find(([, , status]) => status === 'FAILURE' || status === 'REVOKED');
  if (failed) return { failure: `Dependency ${failed[1]} raised ${describe(failed[3] as Fields)}` };
  if (!saved) return { values: parts.map(([, , , value]) => value) };
  const values = new Map(parts.map(([, id, , value]) => [id, value]));
  const valueOfNode = ([[id], children]: Tree): unknown => (children ? children.map(valueOfNode) : values.get(id));
  return { values: valueOfNode((JSON.parse(saved) as { result: Tree }).result) as unknown[] };
}

/** An exception, much as Python's `repr()` shows it. */
function describe({ exc_type: type, exc_message: args }: Fields): string {
  const show = (arg: unknown): string =>
    typeof arg === 'string' && !arg.includes("'") ? `'${arg}'` : formatPython(arg);
  return `${type}(${listOf(args).map(show).join(', ')})`;
}
