// The dialog that asks before something that cannot be undone.
import { signal } from '@preact/signals';
import type { ComponentChildren, VNode } from 'preact';
import { useLayoutEffect, useRef } from 'preact/hooks';
import type { Parent } from './basics.js';

interface Question {
  title: string;
  body: ComponentChildren;
  /** The text of the button that goes ahead. */
  verb: string;
  isDangerous?: boolean;
}

const question = signal<Question & { answer(values: FormData | undefined): void }>();

/** Asks, and gives the values of the body's inputs, or undefined for "no". */
export function ask(asked: Question): Promise<FormData | undefined> {
  return new Promise((answer) => {
    question.value = { ...asked, answer };
  });
}

/** The question that is being asked, if one is. */
export function Dialog(): VNode | null {
  const dialog = useRef<HTMLDialogElement>(null);
  const asked = question.value;
  useLayoutEffect(() => dialog.current?.showModal(), [asked]);
  if (!asked) return null;
  const close = (isYes: boolean): void => {
    const values = new FormData(dialog.current?.querySelector('form') ?? undefined);
    dialog.current?.close();
    question.value = undefined;
    asked.answer(isYes ? values : undefined);
  };
  // The second half of the double click that opened it must not answer it.
  const dropSecondClick = (event: MouseEvent): void => {
    if (event.detail < 2) return;
    event.preventDefault();
    event.stopPropagation();
  };
  return (
    <dialog ref={dialog} aria-label={asked.title} onClose={() => close(false)} onClickCapture={dropSecondClick}>
      <form method="dialog">
        <h2>{asked.title}</h2>
        {asked.body}
        <div class="actions">
          <button type="button" class="button" autofocus onClick={() => close(false)}>
            Go back
          </button>
          <button
            type="button"
            class="button"
            data-kind={asked.isDangerous ? 'danger' : 'primary'}
            onClick={() => close(true)}
          >
            {asked.verb}
          </button>
        </div>
      </form>
    </dialog>
  );
}

/** What a question is about. */
export function Subject({ of, children }: Parent & { of: string }): VNode {
  return (
    <p class="subject">
      <strong>{of}</strong>
      <code>{children}</code>
    </p>
  );
}
