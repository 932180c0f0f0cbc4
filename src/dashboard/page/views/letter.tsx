// One dead letter in full, and the replay and removal of any number of them.
import type { VNode } from 'preact';
import type { Actions, Field, LetterSummary, LetterView } from '../../wire.js';
import type { Query } from '../data/server.js';
import { perform, withOutlook } from '../parts/action.js';
import { Stat } from '../parts/basics.js';
import { counted, figure, joined, moment } from '../parts/format.js';
import type { Outcome } from '../parts/notices.js';
import { ask, Subject } from '../parts/question.js';

/** Whose dead letters: a task's, or those of one of its campaigns. */
export type Scope = { task: string; campaign?: string };

/** Some of those: one, those of one error, or all. */
export type Target = Scope & ({ letter: LetterSummary } | { group?: string; count: number });

/** All that is known of one dead letter. */
export function LetterDetails({ letter }: { letter: LetterView }): VNode {
  return (
    <div class="details">
      {letter.superseded && (
        <p class="caution">
          <strong>This dead letter is superseded.</strong> It is from an earlier request. The id has been sent again
          since, so a replay skips this letter.
        </p>
      )}
      {letter.mayHaveRun && <MayHaveRun />}
      <dl>
        <Stat label="Request id">
          <code>{letter.id}</code>
        </Stat>
        <Stat label="Enqueued">{moment(letter.enqueuedAt)}</Stat>
        <Stat label="Failed">{moment(letter.failedAt)}</Stat>
        <Stat label="Retries">{figure(letter.retries)}</Stat>
      </dl>
      <Fields fields={letter.fields} />
    </div>
  );
}

/** Values and errors, each in a box that scrolls. */
export function Fields({ fields }: { fields: Field[] }): VNode {
  return (
    <div class="fields">
      {fields.map(({ label, text }) => (
        <section key={label} aria-label={label}>
          <h4>{label}</h4>
          <pre>{text}</pre>
        </section>
      ))}
    </div>
  );
}

function MayHaveRun(): VNode {
  return (
    <p class="caution">
      <strong>This request may have run.</strong> A lost worker, a time limit or a shutdown ended it, so its work may
      already be done.
    </p>
  );
}

/** Replays dead letters, and gives the reply if it did. One that may have run goes back only if the reader says so. */
export async function replay(target: Target): Promise<Actions['replay'] | undefined> {
  const includeMayHaveRun = await askToReplay(target);
  if (includeMayHaveRun === undefined) return undefined;
  const query = { ...queryOf(target), includeMayHaveRun: String(includeMayHaveRun) };
  return perform(`Replaying ${nameOf(target)} of ${target.task}`, 'replay', query, ({ retried, skipped }) => {
    if (retried + skipped === 0) return alreadyGone(target, 'replayed');
    const reasons = `${includeMayHaveRun ? '' : 'it may have run, '}its id was sent again, or its campaign was cancelled`;
    const left = skipped > 0 && `Skipped ${figure(skipped)}: a letter is skipped if ${reasons}.`;
    if (retried === 0) return { text: `Nothing was replayed. ${left}`, isWarning: true };
    const { text, isWarning } = withOutlook(target.task, `Replayed ${counted(retried, 'dead letter')}.`);
    return { text: joined([text, left]), isWarning: isWarning || skipped > 0 };
  });
}

/** Removes dead letters after asking, and gives the reply if it did. */
export async function remove(target: Target): Promise<Actions['remove'] | undefined> {
  const scope = 'letter' in target ? '' : ' Any that fail before you answer are removed too.';
  const body = (
    <>
      {subjectOf(target)}
      <p>A removed request cannot be replayed or brought back.{scope}</p>
    </>
  );
  if (!(await ask({ title: `Remove ${nameOf(target)}?`, body, verb: 'Remove', isDangerous: true }))) return undefined;
  return perform(`Removing ${nameOf(target)} of ${target.task}`, 'remove', queryOf(target), ({ removed }) =>
    removed === 0 ? alreadyGone(target, 'removed') : { text: `Removed ${counted(removed, 'dead letter')}.` },
  );
}

// Gives whether to include those that may have run, or undefined not to replay.
async function askToReplay(target: Target): Promise<boolean | undefined> {
  const title = `Replay ${nameOf(target)}?`;
  if ('letter' in target) {
    if (!target.letter.mayHaveRun) return false;
    const body = (
      <>
        {subjectOf(target)}
        <MayHaveRun />
      </>
    );
    return (await ask({ title, body, verb: 'Replay anyway', isDangerous: true })) && true;
  }
  const body = (
    <>
      {subjectOf(target)}
      <p>Each goes back to the buffer with all its retries. So do any that fail before you answer.</p>
      <label class="caution">
        <input type="checkbox" name="include" />
        <span>
          <strong>Include any that may have run.</strong> Their work could be done twice.
        </span>
      </label>
    </>
  );
  return (await ask({ title, body, verb: 'Replay' }))?.has('include');
}

function alreadyGone(target: Target, verb: string): Outcome {
  const what = 'letter' in target ? 'this dead letter' : 'these dead letters';
  return { text: `Nothing was ${verb}: someone has already replayed or removed ${what}.`, isWarning: true };
}

function nameOf(target: Target): string {
  return counted('letter' in target ? 1 : target.count, 'dead letter');
}

function subjectOf(target: Target): VNode {
  const detail = 'letter' in target ? target.letter.id : (target.group ?? 'Every kind of error');
  return <Subject of={joined([target.task, target.campaign], ' › ')}>{detail}</Subject>;
}

function queryOf(target: Target): Query {
  const { task, campaign } = target;
  if ('letter' in target) return { task, id: target.letter.id };
  return target.group === undefined && campaign === undefined
    ? { task, all: 'true' }
    : { task, campaign, group: target.group };
}
