/** The value of each series in the text of a scrape. */
export function samplesOf(text) {
  const lines = text.split('\n').filter((line) => /^\w/.test(line));
  return Object.fromEntries(lines.map((line) => line.split(' ')).map(([name, value]) => [name, Number(value)]));
}
