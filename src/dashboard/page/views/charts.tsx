import type { VNode } from 'preact';
import { useLayoutEffect, useRef, useState } from 'preact/hooks';
import uPlot from 'uplot';
import type { HistoryView, TaskView } from '../../wire.js';
import { clock, figure, NONE, percent, perSecond, shortFigure } from '../parts/format.js';

type Column = (number | null)[];

interface ChartProps {
  title: string;
  scale: keyof typeof SPELLINGS;
  /** The name of a CSS variable for each line. A second line is of failures. */
  colours: string[];
  atMs: number[] | undefined;
  columns: Column[];
  /** What the caption gives while the pointer is on no chart. */
  now: number | null;
  note?: string | false;
}

const SPELLINGS = { rate: perSecond, count: figure, share: percent };
const HEIGHT = 132;
const WHOLE_STEPS = Array.from({ length: 10 }, (_, power) => [1, 2, 5].map((step) => step * 10 ** power)).flat();

/** The three charts of a task. */
export function Charts({ task, history }: { task: TaskView; history: HistoryView | undefined }): VNode {
  const { atMs, succeeded = [], failed = [], waiting = [], batchSize = [] } = history ?? {};
  const limit = task.rule?.flushEvery;
  const fill = batchSize.map((size) => (size === null || !limit ? null : Math.min(1, size / limit)));
  const batches: Omit<ChartProps, 'colours' | 'atMs'> = limit
    ? { title: 'Batch fill', scale: 'share', columns: [fill], now: task.batchFill }
    : { title: 'Batch size', scale: 'count', columns: [batchSize], now: task.meanBatchSize };
  const peak = Math.max(0, ...waiting.map(Number));
  return (
    <div class="charts">
      <Chart
        title="Throughput"
        scale="rate"
        colours={['--good', '--bad']}
        atMs={atMs}
        columns={[succeeded, failed.map(unlessFlat)]}
        now={task.throughput}
      />
      <Chart
        title="Backlog"
        scale="count"
        colours={['--busy']}
        atMs={atMs}
        columns={[waiting]}
        now={task.waiting}
        note={peak > 0 && `peak ${figure(peak)}`}
      />
      <Chart key={batches.title} {...batches} colours={['--violet']} atMs={atMs} />
    </div>
  );
}

function Chart({ title, scale, colours, atMs, columns, now, note }: ChartProps): VNode {
  const box = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot>(null);
  const [index, setIndex] = useState(-1);
  useLayoutEffect(() => {
    const element = box.current as HTMLElement;
    const hooks = { setLegend: [({ cursor }: uPlot) => setIndex(cursor.idx ?? -1)] };
    const made = new uPlot({ ...optionsOf(scale, colours), hooks }, [[], ...colours.map(() => [])], element);
    const sizes = new ResizeObserver(() => made.setSize({ width: element.clientWidth, height: HEIGHT }));
    const scheme = matchMedia('(prefers-color-scheme: dark)');
    sizes.observe(element);
    scheme.onchange = () => made.redraw();
    plot.current = made;
    return () => {
      scheme.onchange = null;
      sizes.disconnect();
      made.destroy();
    };
  }, []);
  useLayoutEffect(() => plot.current?.setData([atMs ?? [], ...columns]), [atMs]);

  const spell = SPELLINGS[scale];
  const pointedAtMs = atMs?.[index];
  const [value = null, failures] = pointedAtMs ? columns.map((column) => column[index]) : [now];
  const hasFailures = pointedAtMs ? Boolean(failures) : columns[1]?.some(Boolean);
  return (
    <figure aria-label={title}>
      <figcaption>
        <h3>
          {title}
          <span>{pointedAtMs ? clock(pointedAtMs) : note}</span>
        </h3>
        {hasFailures && <span class="failures">{failures ? `${spell(failures)} failed` : 'failures'}</span>}
        <strong>{value === null ? NONE : spell(value)}</strong>
      </figcaption>
      <div ref={box} />
    </figure>
  );
}

function optionsOf(scale: ChartProps['scale'], colours: string[]): uPlot.Options {
  const label = scale === 'share' ? percent : shortFigure;
  const axis: uPlot.Axis = {
    stroke: () => colour('--muted'),
    font: `11px ${getComputedStyle(document.body).fontFamily}`,
    ticks: { show: false },
    gap: 6,
  };
  return {
    width: 0,
    height: HEIGHT,
    ms: 1,
    padding: [8, 18, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false, y: false }, sync: { key: 'task' } },
    scales: { y: { range: (_, _min, max) => [0, scale === 'share' ? 1 : Math.max(1, max * 1.1)] } },
    axes: [
      { ...axis, size: 24, space: 60, grid: { show: false }, values: '{HH}:{mm}', incrs: [6e4, 12e4, 3e5, 9e5, 18e5] },
      {
        ...axis,
        size: 46,
        space: 28,
        grid: { stroke: () => colour('--line'), width: 1 },
        values: (_, ticks) => ticks.map((tick) => label(tick)),
        ...(scale === 'count' && { incrs: WHOLE_STEPS }),
      },
    ],
    series: [{}, ...colours.map(line)],
  };
}

function line(variable: string): uPlot.Series {
  return {
    stroke: () => colour(variable),
    fill: () => `${colour(variable)}1c`,
    width: 1.5,
    points: { show: false, size: 4, fill: () => colour(variable), filter: lonePoints },
  };
}

// A reading between two gaps is on no line, so it needs a dot.
function lonePoints(plot: uPlot, series: number): number[] {
  const values = Array.from(plot.data[series] ?? []);
  const has = (index: number): boolean => typeof values[index] === 'number';
  return [...values.keys()].filter((index) => has(index) && !has(index - 1) && !has(index + 1));
}

// Hides the line of failures where it lies along zero, since a red line would suggest trouble.
function unlessFlat(value: number, index: number, column: number[]): number | null {
  return value || column[index - 1] || column[index + 1] ? value : null;
}

function colour(variable: string): string {
  return getComputedStyle(document.documentElement).getPropertyValue(variable);
}
