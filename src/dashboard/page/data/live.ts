// Keeps what is on show fresh. A reading belongs to one query, so no view can show the answer to another.
import { computed, signal } from '@preact/signals';
import { useLayoutEffect, useMemo } from 'preact/hooks';
import type { Reads, TaskView, Time } from '../../wire.js';
import { type CallError, type Query, read, spell } from './server.js';

/** What a read last gave. It is empty until the first answer. In an outage it has the error, and the old data too. */
export interface Reading<Data> {
  data?: Data;
  error?: CallError;
}

/** Why the page is not live. */
export interface Outage {
  of: 'redis' | 'silence' | 'server' | 'token';
  reason: string;
}

const POLL_MS = 1_000;
const SILENCE_MS = 2_500;
const SILENCE: Outage = { of: 'silence', reason: 'Redis, or the way to it, is away or overloaded.' };
const OUTAGES: Record<number, Outage['of']> = { 401: 'token', 503: 'redis' };

class Reader<Data> {
  readonly reading = signal<Reading<Data>>({});
  dueAtMs = 0;
  #turn = 0;

  constructor(
    private readonly load: () => Promise<Data>,
    private readonly everyMs: number,
  ) {}

  /** Reads now. If an earlier read is still under way, its answer is ignored. */
  async read(): Promise<void> {
    const turn = ++this.#turn;
    this.dueAtMs = Infinity;
    const reading: Reading<Data> = await this.load().then(
      (data) => ({ data }),
      (error: CallError) => ({ error, data: error.isOutage ? this.reading.peek().data : undefined }),
    );
    if (turn !== this.#turn) return;
    this.dueAtMs = reading.error ? 0 : performance.now() + this.everyMs - POLL_MS;
    this.reading.value = reading;
  }
}

// If Redis hangs, no call fails until the app's sendTimeout. The page must stop saying "Live" sooner than that.
const isSilent = signal(false);
const ofOverview = new Reader(() => {
  const timer = setTimeout(() => {
    isSilent.value = true;
  }, SILENCE_MS);
  return read('overview').finally(() => {
    clearTimeout(timer);
    isSilent.value = false;
  });
}, POLL_MS);
const readers = new Set<Reader<unknown>>([ofOverview]);

/** The figures that every view needs: tasks, workers, limits and so on. */
export const overview = computed(() => ofOverview.reading.value.data);

/** Why the page is not live, or undefined while it is. */
export const outage = computed((): Outage | undefined => {
  const { error } = ofOverview.reading.value;
  if (error) return { of: OUTAGES[error.status] ?? 'server', reason: error.message };
  return isSilent.value ? SILENCE : undefined;
});

/** Repeats the reads that are due, while the page is in view. They go out together, so that their figures agree. */
export function keepFresh(): void {
  ofOverview.read();
  setInterval(() => {
    if (document.hidden || outage.value?.of === 'token') return;
    for (const reader of readers) if (reader.dueAtMs <= performance.now()) reader.read();
  }, POLL_MS);
}

/** Reads everything that is on show again, now. */
export async function refresh(): Promise<void> {
  await Promise.all([...readers].map((reader) => reader.read()));
}

/** Reads from the server for as long as the component is on show. With `Infinity`, only a refresh repeats it. */
export function useRead<Name extends keyof Reads>(name: Name, query: Query, everyMs = POLL_MS): Reading<Reads[Name]> {
  const reader = useMemo(() => new Reader(() => read(name, query), everyMs), [name, spell(query)]);
  useLayoutEffect(() => {
    readers.add(reader);
    reader.read();
    return () => void readers.delete(reader);
  }, [reader]);
  return reader.reading.value;
}

/** A task's latest status. */
export function taskNamed(name: string): TaskView | undefined {
  return overview.value?.tasks.find((task) => task.name === name);
}

/** The seconds from now until a time, on the server's clock. They are negative for one that is past. */
export function secondsUntil(time: Time): number {
  return (new Date(time).getTime() - new Date(overview.value?.now ?? Date.now()).getTime()) / 1000;
}
