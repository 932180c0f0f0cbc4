import type { ContenderName, Row } from './row.js';

const SERIES: [ContenderName, label: string, colour: string][] = [
  ['sheaf', 'Sheaf', '#b7791f'],
  ['loop', 'hand-written ioredis loop', '#8896a5'],
  ['bullmq', 'BullMQ', '#3d6fb4'],
];
const SHOWN = /^(drain, (no )?results|bulk enqueue|producer and worker)/;
const [WIDTH, LABEL_WIDTH, BAR_WIDTH, BAR_HEIGHT, GAP] = [800, 270, 460, 16, 14];

/** The main rates as an SVG bar chart. Each bar carries its figure, so there is no axis. */
export function drawChart(allRows: readonly Row[]): string {
  const rows = allRows.filter((row) => SHOWN.test(row.name));
  const most = Math.max(...rows.flatMap((row) => SERIES.map(([contender]) => row.figures[contender]?.median ?? 0)));
  const box = (x: number, y: number, width: number, colour: string): string =>
    `<rect x="${x}" y="${y}" width="${width.toFixed(1)}" height="${BAR_HEIGHT - 3}" rx="2" fill="${colour}"/>`;
  const text = (x: number, y: number, words: string, anchor = 'start'): string =>
    `<text x="${Math.round(x)}" y="${y + 11}" text-anchor="${anchor}">${words}</text>`;

  const parts = [text(LABEL_WIDTH - 12, GAP, 'thousands of requests a second', 'end')];
  let x = LABEL_WIDTH;
  for (const [, label, colour] of SERIES) {
    parts.push(box(x, GAP, 13, colour), text(x + 18, GAP, label));
    x += 44 + 7 * label.length;
  }
  let y = 2 * GAP + BAR_HEIGHT;
  for (const { name, figures } of rows) {
    parts.push(text(LABEL_WIDTH - 12, y, name, 'end'));
    for (const [contender, , colour] of SERIES) {
      const rate = figures[contender]?.median;
      if (rate === undefined) continue;
      const width = (rate / most) * BAR_WIDTH;
      parts.push(box(LABEL_WIDTH, y, width, colour), text(LABEL_WIDTH + width + 6, y, (rate / 1000).toFixed(0)));
      y += BAR_HEIGHT;
    }
    y += GAP;
  }
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${y}" font-family="sans-serif" font-size="13" fill="#1f2933">`,
    '<title>Requests a second: Sheaf, a hand-written loop and BullMQ</title>',
    `<rect width="${WIDTH}" height="${y}" fill="#fff"/>`,
    ...parts,
    '</svg>\n',
  ].join('\n');
}
