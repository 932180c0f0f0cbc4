import Table from 'cli-table3';
import { COST_TOLERANCE, type Cost, type CostRow } from './costs.js';
import type { ContenderName, Figure, Row } from './row.js';

/** How a row compares with the other build. */
export interface Comparison {
  /** Above 1, the current build is better. */
  ratio: number;
  /** The current build is more than 10% worse. */
  isWorse: boolean;
}

type Column<Line> = [head: string, cell: (line: Line) => string];

const TOLERANCE = 0.1;
const MARK = '◀';

/** Compares the two builds' medians, if the row has both. Rates are better high, and times and sizes low. */
export function compareBuilds({ unit, figures: { sheaf, other } }: Row): Comparison | undefined {
  if (!sheaf || !other) return undefined;
  const [ours, theirs] = [sheaf.median, other.median];
  if (unit.endsWith('/s')) return { ratio: ours / theirs, isWorse: ours < theirs * (1 - TOLERANCE) };
  // Lateness and a gain in memory can be measured at zero or below, where a ratio has no meaning.
  const ratio = ours > 0 && theirs > 0 ? theirs / ours : Number.NaN;
  return { ratio, isWorse: ours > theirs + Math.abs(theirs) * TOLERANCE };
}

/** The rows as a table for a terminal. `otherLabel` names the other build. */
export function formatRows(rows: readonly Row[], otherLabel = ''): string {
  const labels: [ContenderName, string][] = [
    ['sheaf', 'Sheaf'],
    ['other', otherLabel],
    ['bullmq', 'BullMQ'],
    ['loop', 'ioredis loop'],
    ['amqplib', 'amqplib consumer'],
  ];
  const present = labels.filter(([name]) => rows.some(({ figures }) => figures[name]));
  const columns: Column<Row>[] = [
    ['', ({ name }) => name],
    ['unit', ({ unit }) => unit],
    ...present.map(([name, label]): Column<Row> => [label, ({ figures }) => spread(figures[name])]),
    ...present
      .slice(1)
      .map(
        ([name, label]): Column<Row> =>
          name === 'other'
            ? [`against ${label}`, formatComparison]
            : [`÷ ${label}`, ({ figures }) => ratio(figures.sheaf, figures[name])],
      ),
  ];
  if (rows.some(({ figures }) => figures.sheaf?.redisUs !== undefined)) {
    columns.push([
      'Redis µs/request',
      ({ figures }) =>
        figures.sheaf?.redisUs === undefined ? '' : present.map(([name]) => round(figures[name]?.redisUs)).join(' / '),
    ]);
  }

  const lines = [draw(columns, rows), 'Each figure is a median. ± is half of the range of its rounds.'];
  const comparisons = rows.flatMap((row) => compareBuilds(row) ?? []);
  if (comparisons.length > 0) {
    const worse = comparisons.filter(({ isWorse }) => isWorse).length;
    lines.push(
      `Against ${otherLabel}, above 1 is better. ${MARK} is more than ${TOLERANCE * 100}% worse: ${worse} of ${comparisons.length} rows.`,
    );
  }
  return lines.join('\n');
}

/** The costs as one table for each situation. `otherLabel` names the other build, if it was measured. */
export function formatCosts(rows: readonly CostRow[], otherLabel?: string): string {
  const costColumns = (name: keyof CostRow['costs'], prefix: string): Column<CostRow>[] => {
    const cell =
      (format: (cost: Cost, row: CostRow) => string) =>
      (row: CostRow): string => {
        const cost = row.costs[name];
        return cost ? format(cost, row) : '';
      };
    return [
      [`${prefix}small, µs`, cell(({ smallUs }) => round(smallUs))],
      ['large, µs', cell(({ largeUs }) => round(largeUs))],
      ['µs/request', cell(({ largeUs }, row) => (row.expected === 'linear' ? round(largeUs / row.sizes[1]) : ''))],
      ['ratio', cell(({ ratio, exceeds }) => marked(ratio.toFixed(1), exceeds))],
    ];
  };
  const tables = [...new Set(rows.map((row) => row.situation))].map((situation) =>
    draw<CostRow>(
      [
        [situation, ({ operation }) => operation],
        ['expected', ({ expected }) => expected],
        ['requests', ({ sizes }) => sizes.map((size) => size.toLocaleString('en')).join(' → ')],
        ...costColumns('sheaf', ''),
        ...(otherLabel ? costColumns('other', `${otherLabel}: `) : []),
      ],
      rows.filter((row) => row.situation === situation),
    ),
  );
  const exceeding = rows.filter(({ costs }) => costs.sheaf?.exceeds);
  return [
    ...tables,
    "Each figure is a median of Redis's time. The ratio should be about 1 where flat, and about 10 where linear.",
    `${MARK} is over ${COST_TOLERANCE} times that: ${exceeding.length} of ${rows.length} rows in the current build.`,
    ...exceeding.map(({ operation, situation }) => `  ${operation}, ${situation}`),
  ].join('\n');
}

/** Draws a table whose first two columns are words, and whose others are figures. */
function draw<Line>(columns: readonly Column<Line>[], lines: readonly Line[]): string {
  const table = new Table({
    head: columns.map(([head]) => head),
    colAligns: columns.map((_, place) => (place < 2 ? 'left' : 'right')),
    style: { head: [], border: [], compact: true },
  });
  table.push(...lines.map((line) => columns.map(([, cell]) => cell(line))));
  return table.toString();
}

function formatComparison(row: Row): string {
  const comparison = compareBuilds(row);
  if (!comparison) return '';
  return marked(Number.isNaN(comparison.ratio) ? '-' : comparison.ratio.toFixed(2), comparison.isWorse);
}

function marked(text: string, isMarked: boolean): string {
  return `${text} ${isMarked ? MARK : ' '}`;
}

function spread(figure: Figure | undefined): string {
  if (!figure) return '';
  const { median, min, max } = figure;
  return round(median) + (min === max ? '' : ` ±${Math.round((50 * (max - min)) / Math.abs(median))}%`);
}

function ratio(ours: Figure | undefined, theirs: Figure | undefined): string {
  return ours && theirs ? round(ours.median / theirs.median) : '';
}

function round(value: number | undefined): string {
  return value?.toLocaleString('en', { maximumSignificantDigits: 3 }) ?? '-';
}
