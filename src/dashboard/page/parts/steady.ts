// Keeps the reader's place on a page that changes by itself.
import { useRef } from 'preact/hooks';

/** Gives rows in the order that they last had, with new ones at the end, for as long as `isSteady` holds. */
export function useSteadyOrder<Row>(rows: Row[], keyOf: (row: Row) => string, isSteady = true): Row[] {
  const places = useRef(new Map<string, number>());
  const placeOf = (row: Row): number => places.current.get(keyOf(row)) ?? places.current.size;
  const ordered = isSteady ? rows.toSorted((a, b) => placeOf(a) - placeOf(b)) : rows;
  places.current = new Map(ordered.map((row, place) => [keyOf(row), place]));
  return ordered;
}

/**
 * When the focused element is removed, moves the focus to its nearest ancestor that is still on the page. Otherwise
 * the Tab key would start again at the top.
 */
export function keepFocus(root: HTMLElement): void {
  let path: HTMLElement[] = [];
  root.addEventListener('focusin', (event) => {
    path = event.composedPath().filter((target) => target instanceof HTMLElement);
  });
  // A click on plain text gives the focus up, and the reader may be selecting it.
  root.addEventListener('click', () => {
    if (path[0]?.isConnected && document.activeElement === document.body) path = [];
  });
  new MutationObserver(() => {
    if (path[0]?.isConnected !== false || document.activeElement !== document.body) return;
    const holder = path.find((element) => element.isConnected);
    holder?.setAttribute('tabindex', '-1');
    holder?.focus({ preventScroll: true });
  }).observe(root, { childList: true, subtree: true });
}
