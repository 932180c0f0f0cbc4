import { describe, expect, test } from 'vitest';
import { nextTick } from '../../dist/schedule/timetable.js';

const MINUTE_MS = 60_000;
const HOUR_MS = 60 * MINUTE_MS;
const DAY_MS = 24 * HOUR_MS;
const ZONES = Intl.supportedValuesOf('timeZone');

/** Reads a zone's offset from Node itself, and not through the libraries that Sheaf uses. */
function offsetReader(timeZone) {
  const format = new Intl.DateTimeFormat('en-US', { timeZone, timeZoneName: 'longOffset' });
  return (atMs) => {
    const [, sign = '+', hours = 0, minutes = 0] = /GMT(?:([+-])(\d+):(\d+))?/.exec(format.format(atMs));
    return Number(`${sign}1`) * (hours * HOUR_MS + minutes * MINUTE_MS);
  };
}

/** The changes of a zone's clocks in one year. */
function changesIn(timezone, year) {
  const offsetAt = offsetReader(timezone);
  const changes = [];
  for (let fromMs = Date.UTC(year, 0); fromMs < Date.UTC(year + 1, 0); fromMs += 14 * DAY_MS) {
    const [beforeMs, afterMs] = [offsetAt(fromMs), offsetAt(fromMs + 14 * DAY_MS)];
    if (beforeMs === afterMs) continue;
    let atMs = fromMs;
    for (const stepMs of [DAY_MS, HOUR_MS, MINUTE_MS]) while (offsetAt(atMs + stepMs) === beforeMs) atMs += stepMs;
    changes.push({ timezone, atMs: atMs + MINUTE_MS, beforeMs, afterMs });
  }
  return changes;
}

const minuteIs = (minute) => (wall) => wall.getUTCMinutes() === minute;

/** Cron expressions around a change, each with what it matches and whether it runs every hour. */
function timetablesFor({ atMs, beforeMs }) {
  const last = new Date(atMs + beforeMs - MINUTE_MS);
  const [hour, day, month] = [last.getUTCHours(), last.getUTCDate(), last.getUTCMonth() + 1];
  const nextHour = (hour + 1) % 24;
  const inHours = (wall) => [hour, nextHour].includes(wall.getUTCHours());
  return [
    ['0 * * * *', minuteIs(0), true],
    ['50 * * * *', minuteIs(50), true],
    ['*/20 * * * *', (wall) => wall.getUTCMinutes() % 20 === 0, true],
    [`40 * ${day} ${month} *`, (wall) => minuteIs(40)(wall) && wall.getUTCDate() === day, true],
    [`*/25 ${hour},${nextHour} * * *`, (wall) => wall.getUTCMinutes() % 25 === 0 && inHours(wall), false],
    ['0 */2 * * *', (wall) => minuteIs(0)(wall) && wall.getUTCHours() % 2 === 0, false],
  ];
}

/** The ticks that the manual promises, found by watching the clock minute by minute. */
function watchClock({ atMs, beforeMs, afterMs }, matches, isEveryHour, fromMs, toMs) {
  const ticks = [];
  let reachedMs = fromMs + beforeMs;
  for (let nowMs = fromMs + MINUTE_MS; nowMs <= toMs; nowMs += MINUTE_MS) {
    const wallMs = nowMs + (nowMs < atMs ? beforeMs : afterMs);
    let hasReachedMatch = false;
    for (; reachedMs < wallMs; reachedMs += MINUTE_MS) hasReachedMatch ||= matches(new Date(reachedMs + MINUTE_MS));
    if (isEveryHour ? matches(new Date(wallMs)) : hasReachedMatch) ticks.push(nowMs);
  }
  return ticks;
}

/** Where `nextTick` is wrong near a change. It is asked at each tick, just before each, and around the change. */
function mistakesAt(change) {
  const { timezone, atMs } = change;
  const [fromMs, toMs] = [atMs - 2 * HOUR_MS, atMs + 2 * HOUR_MS];
  const iso = (ms) => new Date(ms).toISOString();
  return timetablesFor(change).flatMap(([cron, matches, isEveryHour]) => {
    const ticks = watchClock(change, matches, isEveryHour, fromMs, toMs);
    const asked = [fromMs, atMs - 1, atMs, atMs + 10 * MINUTE_MS + 7, ...ticks, ...ticks.map((tickMs) => tickMs - 1)];
    return asked.flatMap((askedMs) => {
      const gotMs = nextTick({ cron, timezone }, askedMs, 'seed');
      const rightMs = ticks.find((tickMs) => tickMs > askedMs);
      const isRight = rightMs === undefined ? gotMs > toMs : gotMs === rightMs;
      return isRight ? [] : [`"${cron}" in ${timezone} after ${iso(askedMs)} gave ${iso(gotMs)}`];
    });
  });
}

describe('each tick comes once, and none is skipped', () => {
  test('across the clock changes of every zone', () => {
    const changes = ZONES.flatMap((zone) => changesIn(zone, 2027));
    expect(changes.map(({ timezone }) => timezone)).toEqual(
      expect.arrayContaining(['Australia/Lord_Howe', 'Pacific/Chatham', 'Antarctica/Troll', 'America/Havana']),
    );
    // Zones that change at the same moment between the same offsets are the same case.
    const cases = new Map(changes.map((change) => [`${change.atMs} ${change.beforeMs} ${change.afterMs}`, change]));
    expect([...cases.values()].flatMap(mistakesAt)).toEqual([]);
  });

  test.each([
    ['skips a whole day', 'Pacific/Apia', 2011],
    ['changes a minute after midnight', 'America/St_Johns', 2010],
    ['goes back three hours', 'Antarctica/Casey', 2010],
    ['goes back half an hour for good', 'Asia/Pyongyang', 2015],
    ['goes forward a quarter of an hour', 'Asia/Kathmandu', 1985],
  ])('where a zone %s', (_, zone, year) => {
    const changes = changesIn(zone, year);
    expect(changes).not.toEqual([]);
    expect(changes.flatMap(mistakesAt)).toEqual([]);
  });
});

test('in every zone, a tick that is months and a clock change away is at its local time', () => {
  const wallMs = Date.UTC(2027, 6, 15, 0, 10);
  for (const timezone of ZONES) {
    const offsetAt = offsetReader(timezone);
    for (const cron of ['10 * 15 7 *', '10 0 15 7 *']) {
      const tickMs = nextTick({ cron, timezone }, Date.UTC(2027, 0), 'seed');
      expect(tickMs + offsetAt(tickMs), `"${cron}" in ${timezone}`).toBe(wallMs);
    }
  }
});
