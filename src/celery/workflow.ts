// Celery's workflows, as its messages describe them. A *signature* is a call that is yet to be made: of one task, or of
// a chain, a group or a chord of other signatures.
import { asName, type Fields, isFields, listOf } from './fields.js';

/** What follows a request, and its place in a chord. The values are as Python wrote them, and not checked. */
export interface Workflow {
  /** The later steps, with the next one last. */
  readonly chain?: unknown;
  /** The body of the chord that it is a part of. */
  readonly chord?: unknown;
  readonly callbacks?: unknown;
  readonly errbacks?: unknown;
  readonly group?: unknown;
  readonly groupIndex?: unknown;
  readonly rootId?: unknown;
  readonly parentId?: unknown;
}

/** A later step for which a caller may be waiting. */
export interface Follower {
  readonly id: string;
  readonly replyTo: string | undefined;
  /** Its place in a chord that is under way, if it has one. */
  readonly workflow: Workflow;
}

/** Whether anything follows a request. */
export function hasSteps({ chain, chord, callbacks, errbacks }: Workflow): boolean {
  if (!(chain || chord || callbacks || errbacks)) return false;
  return [chain, chord, callbacks, errbacks].some((steps) => listOf(steps).length > 0);
}

/** The id of the chord that a request is a part of. A chord's body has a group too, but no chord. */
export function chordOf({ chord, group }: Workflow): string | undefined {
  return chord ? asName(group) : undefined;
}

/** The options of a signature, or none if it is malformed. */
export function optionsOf(signature: unknown): Fields {
  return isFields(signature) && isFields(signature.options) ? signature.options : {};
}

/**
 * The single calls within some signatures. It leaves out those that have no id, or are malformed.
 * @param isInHeader Whether they are parts of a chord that has not begun, and so must not be added to it.
 */
export function followersIn(signatures: unknown, isInHeader = false): Follower[] {
  return listOf(signatures).flatMap((signature) => {
    if (!isFields(signature)) return [];
    if (signature.subtask_type) {
      const { header, tasks, body }: Fields = isFields(signature.kwargs) ? signature.kwargs : {};
      return [...followersIn(header, true), ...followersIn(tasks ?? body, isInHeader)];
    }
    const { task_id, reply_to, chord, group_id: group, group_index: groupIndex } = optionsOf(signature);
    const id = asName(task_id);
    return id ? [{ id, replyTo: asName(reply_to), workflow: isInHeader ? {} : { chord, group, groupIndex } }] : [];
  });
}
