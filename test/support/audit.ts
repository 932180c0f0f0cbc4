// Checks every counter and index of a task against its real keys. It reads the stored format by itself, and shares
// nothing with the engine but the names of the keys and the layouts of three records.
import { createHash } from 'node:crypto';
import type { Redis } from 'ioredis';
import {
  KEY_RECORD,
  KEYS,
  LANE_RECORD,
  PACK_COUNT,
  SHORT_KEY_RECORD,
  SHORT_LANE_RECORD,
  TAKE_RECORD,
  VERSION,
} from '../../dist/store/format.js';

// One script, so that the audit may run at any moment. Gives each key's name, whether it expires, and its contents.
const READ_TASK = `#!lua flags=no-writes,allow-oom
local base, found = ARGV[1], {}
local READS = {
  hash = { 'HGETALL' }, string = { 'STRLEN' }, set = { 'SMEMBERS' }, list = { 'LRANGE', 0, -1 },
  zset = { 'ZRANGE', 0, -1, 'WITHSCORES' }, stream = { 'XRANGE', '-', '+' },
}
local LAYOUTS = {
  ['${KEYS.lanes}'] = { '${SHORT_LANE_RECORD}', '${LANE_RECORD}' },
  ['${KEYS.buffers}'] = { '${SHORT_KEY_RECORD}', '${KEY_RECORD}' },
  ['${KEYS.takes}'] = { '${TAKE_RECORD}' },
}
for _, key in ipairs(redis.call('KEYS', base:gsub('[%[%]*?\\\\]', '\\\\%0') .. '*')) do
  local name, read = key:sub(#base + 1), READS[redis.call('TYPE', key).ok]
  if read and not name:find('^${KEYS.result}') then
    local contents = redis.call(read[1], key, unpack(read, 2))
    for field, value in pairs(name == '${KEYS.meta}' and cmsgpack.unpack(redis.call('HGET', key, 'state') or '\\128') or {}) do
      contents[#contents + 1] = field
      contents[#contents + 1] = value
    end
    local layouts = LAYOUTS[name]
    for i = 2, (layouts or name == '${KEYS.campaigns}') and #contents or 0, 2 do
      local layout = layouts and layouts[#contents[i] == struct.size(layouts[1]) and 1 or 2]
      local values = layout and { struct.unpack(layout, contents[i]) } or { cmsgpack.unpack(contents[i]) }
      if layout then values[#values] = nil end
      for at, value in ipairs(values) do values[at] = type(value) == 'number' and string.format('%d', value) or value end
      contents[i] = cjson.encode(values)
    end
    for i = 2, name:find('^${KEYS.outcomes}') and #contents or 0, 2 do
      if contents[i - 1]:sub(1, 1) ~= '\\t' then contents[i] = contents[i]:sub(1, 18) end
    end
    for _, entry in ipairs(name == '${KEYS.letters}' and contents or {}) do
      entry[2][10] = entry[2][10] ~= '' and cmsgpack.unpack(entry[2][10]) or ''
    end
    found[#found + 1] = { name, redis.call('PTTL', key) >= 0 and 1 or 0, contents }
  end
end
return found`;

const MAY_EXPIRE = [KEYS.error, KEYS.history, KEYS.oldClaim, KEYS.celeryChunk];
const NEVER = 9e15;
const BAND = 1e14;
const [MAIN, PLAIN] = ['!', '2/'];
const LANE_FIELDS = 'turn age due dueBytes nextDueAt nextDueSerial streamed streamedBytes largestEntry head headBytes';

const pairs = (values = []) => new Map(values.flatMap((value, at) => (at % 2 ? [] : [[value, values[at + 1]]])));
const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);
const sizeOf = ({ line }) => Buffer.byteLength(line) + 1;
const stamp = (lane, at, serial) => `${lane}${String(at).padStart(13, '0')}${String(serial).padStart(16, '0')}`;
const ageOf = (all) => all.reduce((oldest, { age }) => Math.min(oldest, age), NEVER);
const campaignOf = (tag) => tag.slice(1, -1);
// The tag of a packed run has its time after it.
const placeInRun = (tag, serial) => (/\d$/.test(tag) ? MAIN : '') + tag + serial;
const shortHash = (text) => createHash('sha1').update(text).digest('hex').slice(0, 12);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) if (!groups.get(keyOf(item))?.push(item)) groups.set(keyOf(item), [item]);
  return groups;
}

function readMark(mark) {
  const form = /^(.*[!"])(\d+\/)(\d{13})(\d{16})(?:,\d+,(\d+),-?\d+\*?)?$/s;
  const [, buffer, tag, readyAt, serial, age] = form.exec(mark);
  const [lane, position] = [buffer + tag, buffer + tag + readyAt + serial];
  return { buffer, tag, lane, position, readyAt: Number(readyAt), serial: Number(serial), age: Number(age ?? readyAt) };
}

class Audit {
  faults = [];

  constructor(found) {
    this.keys = new Map(found.map(([name, , contents]) => [name, contents]));
    this.expiring = found.filter(([, expires]) => expires).map(([name]) => name);
    this.meta = this.map(KEYS.meta);
    this.campaigns = new Map([...this.map(KEYS.campaigns)].map(([number, json]) => [number, JSON.parse(json)[0]]));
    this.lanes = new Map(
      [...this.map(KEYS.lanes)].map(([name, json]) => {
        const [aside, ...values] = JSON.parse(json).map(Number);
        const fields = values.map((value, at) => [LANE_FIELDS.split(' ')[at], value]);
        return [name, { isAside: aside === 1, nextDueAt: NEVER, ...Object.fromEntries(fields) }];
      }),
    );
  }

  #maps = new Map();
  map = (name) => this.#maps.get(name) ?? this.#maps.set(name, pairs(this.keys.get(name))).get(name);
  number = (field, otherwise = 0) => Number(this.meta.get(field) ?? otherwise);
  family = (start) => [...this.keys.keys()].filter((name) => name.startsWith(start));
  members = (start) => this.family(start).map((name) => name.slice(start.length));

  check(isTrue, fault) {
    if (!isTrue) this.faults.push(fault);
  }

  counter(field, real) {
    this.check(this.number(field) === real, `meta.${field} is ${this.number(field)}, and should be ${real}`);
  }

  /** Compares an index, as a map or a list of names, with what it should hold. */
  index(name, stored, real) {
    const [has, should] = [stored, real].map((all) => (all instanceof Map ? all : new Map(all.map((one) => [one, 1]))));
    const wrong = [...new Set([...has.keys(), ...should.keys()])].filter(
      (key) => String(has.get(key)) !== String(should.get(key)),
    );
    const [first] = wrong;
    this.check(!first, `${name}: ${wrong.length} wrong, such as ${first}: ${has.get(first)}, not ${should.get(first)}`);
  }

  /** A field of a lane's record. That of the main lane is the task's `meta`. */
  field(lane, field) {
    const otherwise = field === 'nextDueAt' ? NEVER : 0;
    return lane === MAIN + PLAIN ? this.number(field, otherwise) : (this.lanes.get(lane)?.[field] ?? otherwise);
  }

  laneCounter(lane, field, real) {
    const name = lane === MAIN + PLAIN ? `meta.${field}` : `${field} of lane ${lane}`;
    this.check(this.field(lane, field) === real, `${name} is ${this.field(lane, field)}, and should be ${real}`);
  }

  stream(key, tag) {
    const [buffer, lane] = [MAIN, MAIN + tag];
    return (this.keys.get(key) ?? []).flatMap(([id, [field, text]], at) => {
      const [[first, age], lines] = [id.split('-').map(Number), text.split('\n')];
      this.check(Number.parseInt(field, 10) === lines.length, `entry ${id} miscounts its lines`);
      this.check(Buffer.byteLength(text) < this.field(lane, 'largestEntry'), `entry ${id} is above largestEntry`);
      const all = lines.map((line, offset) => ({ line, buffer, tag, lane, age, readyAt: age, serial: first + offset }));
      const gone = all.filter(({ serial }) => serial < this.field(lane, 'head'));
      this.check(gone.length < all.length, `entry ${id} is before the head`);
      if (at === 0) this.laneCounter(lane, 'headBytes', sum(gone, sizeOf));
      return all.slice(gone.length);
    });
  }

  parked() {
    const packs = [];
    const requests = [...this.map(KEYS.parked).keys()].flatMap((member) => {
      const [mark, ...lines] = member.split('\n');
      const [first, isPack] = [readMark(mark), mark.endsWith('*')];
      this.check(Buffer.byteLength(member) <= this.number('largestParked'), 'a member is above meta.largestParked');
      this.check(lines.length === (isPack ? PACK_COUNT : 1), `the member ${mark} has ${lines.length} lines`);
      if (isPack) packs.push(first.position);
      return lines.map((line, at) => {
        const serial = first.serial + at;
        return { ...first, line, serial, position: stamp(first.lane, first.readyAt, serial) };
      });
    });
    this.index(KEYS.packs, [...this.map(KEYS.packs).keys()], packs);
    this.counter('packs', packs.length);
    return requests;
  }

  /** Checks the lanes and the buffers, and gives all their requests. */
  waiting() {
    const others = this.members(KEYS.laneStream).map((tag) => this.stream(KEYS.laneStream + tag, tag));
    this.check(!others.some((all) => all.length === 0), 'an empty stream is left');
    this.counter('othersStreamed', others.flat().length);
    const requests = [...this.stream(KEYS.stream, PLAIN), ...others.flat(), ...this.parked()];
    const ready = requests.filter(({ lane, position, readyAt, serial }) => {
      const [dueAt, dueSerial] = [this.field(lane, 'nextDueAt'), this.field(lane, 'nextDueSerial')];
      return !position || readyAt < dueAt || (readyAt === dueAt && serial < dueSerial);
    });
    this.check(!ready.some(({ readyAt }) => readyAt > this.number('seenAt')), 'a delayed request is counted as ready');
    const retried = ready.filter(({ age, readyAt }) => age !== readyAt);
    this.counter('retried', retried.length);
    const ages = retried.map(({ lane, age, serial }) => stamp(lane, age, serial));
    this.index(KEYS.retryAges, [...this.map(KEYS.retryAges).keys()], ages);

    const tagged = [...groupBy(requests, ({ lane }) => lane).values()]
      .map(([first]) => first)
      .filter(({ tag }) => tag !== PLAIN);
    this.taggedLanes(
      tagged,
      groupBy(ready, ({ lane }) => lane),
    );
    const active = ready.filter(({ lane }) => !this.lanes.get(lane)?.isAside);
    this.counter('aside', ready.length - active.length);
    this.counter('high', ready.filter(({ tag }) => tag[0] === '1').length);
    this.counter('low', ready.filter(({ tag }) => tag[0] === '3').length);
    this.buffers(groupBy(active, ({ buffer }) => buffer));
    return requests;
  }

  /** @param lanes One request of each lane that has a tag. */
  taggedLanes(lanes, readyIn) {
    for (const name of [MAIN + PLAIN, ...this.lanes.keys()]) {
      const all = readyIn.get(name) ?? [];
      for (const [field, isParked] of [
        ['due', true],
        ['streamed', false],
      ]) {
        const some = all.filter(({ position }) => Boolean(position) === isParked);
        this.laneCounter(name, field, some.length);
        this.laneCounter(name, `${field}Bytes`, sum(some, sizeOf));
      }
    }
    this.counter('laneCount', lanes.length);
    const sorted = (key) => [...this.map(key).keys()];
    this.index(
      KEYS.lanes,
      sorted(KEYS.lanes),
      lanes.map(({ lane }) => lane),
    );
    this.index(
      KEYS.laneList,
      sorted(KEYS.laneList),
      lanes.map(({ lane, tag }) => campaignOf(tag).padStart(16, '0') + lane),
    );

    const [turns, ages, dues, stops] = [[], [], new Map(), this.keys.get(KEYS.campaignStops) ?? []];
    for (const { lane, buffer, tag } of lanes.filter(({ lane }) => this.lanes.has(lane))) {
      const { isAside, turn, nextDueAt } = this.lanes.get(lane);
      const { number, isPaused, closesAs, sweep } = this.campaigns.get(campaignOf(tag)) ?? {};
      const isStopped = Boolean(isPaused) || closesAs === 'cancelled';
      const mayLag = buffer !== MAIN && sweep && isStopped === stops.includes(number);
      this.check(isAside === isStopped || mayLag, `lane ${lane} does not follow its campaign`);
      this.check(closesAs !== 'cancelled' || sweep, `lane ${lane} is left of a cancelled campaign`);
      if (nextDueAt < NEVER) dues.set(lane, nextDueAt + (isAside ? BAND : 0));
      if (!readyIn.has(lane)) continue;
      const age = ageOf(readyIn.get(lane));
      this.laneCounter(lane, 'age', age);
      ages.push(isAside ? `~${age}${lane}` : buffer + tag[0] + age + tag);
      if (!isAside) turns.push(buffer + tag[0] + String(turn).padStart(16, '0') + tag);
    }
    this.index(KEYS.laneTurns, sorted(KEYS.laneTurns), turns);
    this.index(KEYS.laneAges, sorted(KEYS.laneAges), ages);
    this.index(KEYS.laneDues, this.map(KEYS.laneDues), dues);
    const firstDue = [...dues.values()].reduce((first, at) => (at < BAND ? Math.min(first, at) : first), NEVER);
    this.check(this.number('lanesDueAt', NEVER) === firstDue, `meta.lanesDueAt should be ${firstDue}`);
  }

  buffers(byName) {
    const split = (all = []) => [all.filter(({ tag }) => tag === PLAIN), all.filter(({ tag }) => tag !== PLAIN)];
    const [, others] = split(byName.get(MAIN));
    this.counter('others', others.length);
    this.counter('othersBytes', sum(others, sizeOf));

    const keys = [...byName].filter(([name]) => name !== MAIN);
    this.counter(
      'keyed',
      sum(keys, ([, all]) => all.length),
    );
    const rankOf = (all) => all.reduce((top, { tag }) => Math.min(top, Number(tag[0])), 3);
    const records = new Map([...this.map(KEYS.buffers)].map(([name, json]) => [name, JSON.parse(json).map(Number)]));
    const realRecords = keys.map(([name, all]) => {
      const [plain, others] = split(all);
      return [name, [plain.length, sum(plain, sizeOf), ageOf(all), rankOf(all), others.length, sum(others, sizeOf)]];
    });
    const whole = ([name, record]) => [name, record.length === 3 ? [...record, 2, 0, 0] : record.slice(0, 6)];
    this.index(KEYS.buffers, new Map([...records].map(whole)), new Map(realRecords));

    const restsUntil = (name) => records.get(name)?.[9] ?? 0;
    const scored = (key, some, measure) =>
      this.index(
        key,
        this.map(key),
        new Map(
          some.map(([name, all]) => [name, ((restsUntil(name) ? 4 : rankOf(all)) - 2) * BAND + measure(all, name)]),
        ),
      );
    const long = keys.filter(([, all]) => all.length > 1);
    const flushedUpTo = (_, name) => records.get(name)?.[7] ?? 0;
    const flushed = keys.filter(([name, all]) => ageOf(all) <= flushedUpTo(all, name));
    scored(KEYS.bufferCounts, long, (all) => all.length);
    // While a scan is adding the keys that a higher `flushBytes` left out, some are still missing.
    const isAwaited = (name) => this.meta.has('listingAt') && !this.map(KEYS.bufferBytes).has(name);
    const large = long.filter(([name, all]) => sum(all, sizeOf) >= this.number('leastListedBytes') && !isAwaited(name));
    scored(KEYS.bufferBytes, large, (all) => sum(all, sizeOf));
    scored(KEYS.bufferAges, keys, ageOf);
    scored(KEYS.bufferFlushes, flushed, flushedUpTo);
    this.counter('flushedKeys', flushed.length);
    const arrivedAt = (_, name) => records.get(name)?.[8] ?? 0;
    scored(
      KEYS.bufferArrivals,
      keys.filter(([name, all]) => arrivedAt(all, name) > 0),
      arrivedAt,
    );
    // One that is to be looked at again is in another set.
    const isListed = (name) => this.map(KEYS.bufferRests).has(name) || !this.map(KEYS.restsToReview).has(name);
    const rests = keys.filter(([name]) => restsUntil(name) && isListed(name)).map(([name]) => [name, restsUntil(name)]);
    this.index(KEYS.bufferRests, this.map(KEYS.bufferRests), new Map(rests));
    this.counter(
      'firstRestEnd',
      rests.reduce((first, [, at]) => Math.min(first || at, at), 0),
    );
    this.counter('keyLimitCount', this.map(KEYS.keyLimits).size);
    this.check(keys.length > 0 || this.family(KEYS.round).length === 0, 'a round is left, with no key');
  }

  /** @param requests All that have not ended. */
  campaignCounts(requests) {
    const all = [...this.campaigns.values()];
    const pendingIn = groupBy(requests, ({ tag }) => campaignOf(tag));
    const numbers = (some) => some.map(({ number }) => number);
    this.counter('campaignCount', all.length);
    this.index(
      KEYS.campaignNames,
      this.map(KEYS.campaignNames),
      new Map(all.map(({ name, number }) => [name, number])),
    );
    this.index(KEYS.campaignOrder, [...this.map(KEYS.campaignOrder).keys()], numbers(all));
    const active = all.filter(({ endedAt }) => !endedAt);
    this.index(KEYS.activeCampaigns, [...this.map(KEYS.activeCampaigns).keys()], numbers(active));
    const chores = all.filter(({ choreAt }) => choreAt).map(({ number, choreAt }) => [number, choreAt]);
    this.index(KEYS.campaignChores, this.map(KEYS.campaignChores), new Map(chores));
    const stopping = all.filter(({ sweep, isPaused, closesAs }) => sweep && (isPaused || closesAs === 'cancelled'));
    this.index(KEYS.campaignStops, this.keys.get(KEYS.campaignStops) ?? [], numbers(stopping));
    this.counter('stopping', stopping.length);
    for (const number of [
      ...this.members(KEYS.outcomes),
      ...this.map(KEYS.campaignCallbacks).keys(),
      ...pendingIn.keys(),
    ]) {
      this.check(number === '' || this.campaigns.has(number), `campaign ${number} has gone, and left something`);
    }
    this.check(!this.keys.has(KEYS.callbacks) || this.number('hasCallbacks') === 1, 'a callback would never be sent');

    for (const { number, name, total, succeeded, failed, revoked, choreAt } of all) {
      const [outcomes, pending] = [this.map(KEYS.outcomes + number), pendingIn.get(number) ?? []];
      const ended = { S: 0, U: 0, F: 0, X: 0 };
      for (const [field, outcome] of outcomes) {
        for (const [, hex, code] of field[0] === '\t' ? outcome.matchAll(/..(..)(.)[^\n]*\n/g) : []) {
          ended[code] += Number.parseInt(hex, 16);
        }
        if (field[0] !== '\t' && field[0] !== '\n') ended[outcome[0]]++;
        if (outcome[1] === '@')
          this.check(outcomes.has(`\n${outcome.slice(2)}`), `the error of ${name}/${field} is gone`);
      }
      const real = [pending.length + ended.S + ended.U + ended.F + ended.X, ended.S + ended.U, ended.F, ended.X];
      const counts = [total, succeeded, failed, revoked];
      this.check(String(counts) === String(real), `campaign ${name} counts ${counts}, and has ${real}`);
      this.check(pending.length > 0 || choreAt, `campaign ${name} would never end or go`);
      for (const id of pending.map(({ line }) => line.split('\t', 1)[0])) {
        this.check(id.startsWith(`${name}/`), `${id} is in a lane of campaign ${name}`);
        this.check(!outcomes.has(id.slice(name.length + 1)), `${id} is pending, and has an outcome`);
      }
    }
  }

  openRequests(takeId) {
    const settled = new Set();
    for (const [field, value] of this.map(KEYS.takeState + takeId)) {
      if (field.startsWith('ended:')) settled.add(Number(field.slice(6)));
      for (const [, from, to] of field.startsWith('done:') ? value.matchAll(/(\d+)-(\d+)/g) : []) {
        for (let index = Number(from); index <= Number(to); index++) settled.add(index);
      }
    }
    const requests = [];
    let mark = {};
    for (const line of (this.keys.get(KEYS.takeText + takeId) ?? []).flatMap((piece) => piece.split('\n'))) {
      const position = mark.position && stamp(mark.lane, mark.readyAt, mark.serial);
      if (line.includes('\t')) requests.push({ ...mark, line, position, serial: mark.serial++ });
      else if (/^\d/.test(line)) mark = { serial: Number.parseInt(line, 10), tag: line.split(',')[2] ?? PLAIN };
      else if (!line.startsWith('\x1c')) mark = readMark(line);
    }
    return requests.filter((_, index) => !settled.has(index));
  }

  takes() {
    const [takes, orphans, leases] = [KEYS.takes, KEYS.orphans, KEYS.leases].map(this.map);
    const ids = [...takes.keys()];
    this.index('the texts of takes', this.members(KEYS.takeText), ids);
    const named = [...this.members(KEYS.takeState), ...orphans.keys(), this.meta.get('partition') || []].flat();
    for (const id of named) this.check(takes.has(id), `take ${id} is closed, and left something`);
    const lockOf = (id) => this.map(KEYS.takeState + id).get('lock');
    this.index(KEYS.locks, this.map(KEYS.locks), new Map(ids.filter(lockOf).map((id) => [lockOf(id), id])));
    this.counter('lockCount', ids.filter(lockOf).length);

    this.index('the keys of workers', this.members(KEYS.worker), [...leases.keys()]);
    for (const worker of this.map(KEYS.idle).keys()) this.check(leases.has(worker), `${worker} is idle, with no lease`);
    return ids.flatMap((id) => {
      const [open, count] = [this.openRequests(id), Number(JSON.parse(takes.get(id))[0])];
      this.check(count === open.length, `take ${id} counts ${count} open requests, and has ${open.length}`);
      this.check(orphans.has(id) || leases.has(id.slice(0, id.lastIndexOf('.'))), `take ${id} has no lease`);
      return open;
    });
  }

  ids(requests) {
    const indexed = new Map(this.map(KEYS.places));
    for (let at = 0; this.meta.get('runBlock')?.length > 1 && at < this.number('runCount'); at++) {
      const id = `${this.meta.get('runBlock')}.${(this.number('runSlot') + at).toString(16).padStart(2, '0')}`;
      this.check(!indexed.has(id), `${id} is in both indexes`);
      indexed.set(id, placeInRun(this.meta.get('runTag'), this.number('runSerial') + at));
    }
    for (const [name, text] of this.map(KEYS.blocks)) {
      const [count, base, log] = text.split(' ');
      const serials = new Map();
      for (const [, sign, ...parts] of log.matchAll(/([+-])(..)(..)([0-9a-f]*):?([\d/]*)/g)) {
        const [slot, length, distance] = parts.map((hex) => Number.parseInt(hex, 16));
        for (let at = 0; at < length; at++) {
          const id = `${name}.${(slot + at).toString(16).padStart(2, '0')}`;
          if (sign === '+') serials.set(id, placeInRun(parts[3], Number(base) + distance + at));
          else this.check(serials.delete(id), `${id} left its block twice`);
        }
      }
      this.check(serials.size === Number(count), `block ${name} counts ${count} ids, and has ${serials.size}`);
      for (const id of serials.keys()) this.check(!indexed.has(id), `${id} is in both indexes`);
      for (const [id, serial] of serials) indexed.set(id, serial);
    }
    const placeOf = ({ position, tag, serial }) => position ?? (tag === PLAIN ? '' : tag) + serial;
    const real = new Map(requests.map((request) => [request.line.split('\t', 1)[0], placeOf(request)]));
    this.index('the index of ids', indexed, real);
    this.check(new Set(requests.map(({ serial }) => serial)).size === requests.length, 'two requests share a serial');
    this.check(!requests.some(({ serial }) => serial > this.number('lastSerial')), 'a serial is past meta.lastSerial');

    const swept = new Set([...this.map(KEYS.claimEnds).keys()].flatMap((run) => run.split('\n').slice(1)));
    for (const id of this.map(KEYS.claims).keys()) this.check(swept.has(id), `the claim on ${id} would never go`);
  }

  /** Each collapse key names its latest request or that one's letter, and no earlier request of it is waiting. */
  collapses(waiting, taken) {
    const keyOf = (line) => /^[^\t]*\t[^\t]*=([0-9A-F]+)/.exec(line)?.[1];
    const idOf = (line) => line.split('\t', 1)[0];
    const latest = this.map(KEYS.collapses);
    const letters = (this.keys.get(KEYS.letters) ?? []).map(([id, fields]) => [
      `\t${Number.parseInt(id, 10)}`,
      pairs(fields).get('line'),
    ]);
    const named = new Map([...[...waiting, ...taken].map(({ line }) => [idOf(line), line]), ...letters]);
    for (const [key, name] of latest)
      this.check(keyOf(named.get(name) ?? '') === key, `collapse key ${key} names ${name}`);
    for (const { line } of waiting.filter(({ line }) => keyOf(line))) {
      this.check(latest.get(keyOf(line)) === idOf(line), `${idOf(line)} waits, though it was replaced`);
    }
  }

  schedules() {
    const names = [...this.map(KEYS.savedSchedules).keys()];
    for (const key of [KEYS.savedCalls, KEYS.savedLooks]) this.index(key, [...this.map(key).keys()], names);
    this.index(KEYS.markEnds, [...this.map(KEYS.markEnds).keys()], [...this.map(KEYS.marks).keys()]);
    this.counter('hasMarks', Number(this.keys.has(KEYS.marks)));
  }

  letters() {
    const errors = this.map(KEYS.letterErrors);
    const letters = (this.keys.get(KEYS.letters) ?? []).map(([id, fields]) => {
      const { error, line, origin, tag } = Object.fromEntries(pairs(fields));
      const group = errors.get(error)?.split('\n', 1)[0];
      const [requestId, flags] = line.split('\t', 2);
      const name = flags.includes('c') && requestId.split('/', 1)[0];
      const scopes = [name, campaignOf(tag) && `/${campaignOf(tag)}`].filter(Boolean);
      return { serial: Number.parseInt(id, 10), id: requestId, scopes, error, group, lostIn: origin };
    });
    const countBy = (keyOf, some = letters) =>
      new Map([...groupBy(some, keyOf)].map(([key, all]) => [key, all.length]));
    const uses = countBy(({ error }) => error);
    this.index(KEYS.letterErrorUses, this.map(KEYS.letterErrorUses), uses);
    this.index(KEYS.letterErrors, [...errors.keys()], [...uses.keys()]);
    this.index(
      KEYS.letterGroups,
      this.map(KEYS.letterGroups),
      countBy(({ group }) => group),
    );
    const byCampaign = groupBy(
      letters.flatMap(({ scopes, group }) => scopes.map((scope) => ({ scope, group }))),
      ({ scope }) => KEYS.campaignLetterGroups + shortHash(scope),
    );
    for (const key of new Set([...byCampaign.keys(), ...this.family(KEYS.campaignLetterGroups)])) {
      this.index(
        key,
        this.map(key),
        countBy(({ group }) => group, byCampaign.get(key) ?? []),
      );
    }
    const bySerial = new Map(letters.map((letter) => [letter.serial, letter]));
    for (const [id, serial] of this.map(KEYS.letterIds)) {
      this.check(bySerial.get(Math.abs(Number(serial)))?.id === id, `${KEYS.letterIds} has ${id}, with no such letter`);
    }

    const listed = [...this.map(KEYS.letterRuns).keys()].flatMap((run) => {
      const found = [];
      for (let serial = Number(run.slice(12, 28)); serial <= Number(run.slice(28)); serial++) {
        if (bySerial.has(serial)) found.push(`${run.slice(0, 12)} ${serial}`);
      }
      this.check(found.length > 0, `the run ${run} has no letter`);
      return found;
    });
    const real = letters.flatMap(({ serial, group, scopes, lostIn }) =>
      [
        group,
        ...scopes.flatMap((scope) => [`\t${scope}\t`, `\t${scope}\t${group}`]),
        ...(lostIn ? [`\n${lostIn}`] : []),
      ].map((name) => `${shortHash(String(name))} ${serial}`),
    );
    this.index(KEYS.letterRuns, listed, real);
  }

  names() {
    const isNamed = (name) => (known) => (known.endsWith(':') ? name.startsWith(known) : name === known);
    for (const name of this.keys.keys()) this.check(Object.values(KEYS).some(isNamed(name)), `${name} is no known key`);
    // A caller of format 1 left its receipt with an expiry.
    const isOld = (name) =>
      this.meta.has('hasOldClaims') && name.startsWith(KEYS.receipt) && this.expiring.includes(name);
    for (const name of this.expiring.filter((name) => !isOld(name)))
      this.check(MAY_EXPIRE.some(isNamed(name)), `eviction could take ${name}`);
    const expiries = this.map(KEYS.expiries);
    for (const name of [KEYS.receipt, KEYS.meter].flatMap(this.family)) {
      this.check(expiries.has(name) || isOld(name), `${name} would never go`);
    }
  }
}

/**
 * Gives the discrepancies in one task. A task in another format, or on its way from one, has none.
 * @param base The start of its keys, as in `sheaf:{send-email}:`.
 */
export async function auditTask(client: Redis, base: string): Promise<string[]> {
  const audit = new Audit(await client.eval(READ_TASK, 1, base + KEYS.meta, base));
  if (audit.number('format') !== VERSION || audit.number('migration') !== 0) return [];
  const [waiting, taken] = [audit.waiting(), audit.takes()];
  const requests = [...waiting, ...taken];
  audit.collapses(waiting, taken);
  audit.schedules();
  audit.ids(requests);
  audit.campaignCounts(requests);
  audit.letters();
  audit.names();
  return audit.faults.slice(0, 10).map((fault) => `${base} ${fault}`);
}

/** Gives one field of the state in a task's `meta` hash. */
export function readState(client: Redis, base: string, field: string): Promise<unknown> {
  return client.eval(
    "return cmsgpack.unpack(redis.call('HGET', KEYS[1], 'state'))[ARGV[1]]",
    1,
    base + KEYS.meta,
    field,
  );
}

/** Gives the discrepancies in every task of a Redis, or in those of one prefix. */
export async function auditAll(client: Redis, prefix = '*'): Promise<string[]> {
  const metas = await client.keys(`${prefix}:{*}:${KEYS.meta}`);
  const faults = await Promise.all(metas.map((meta) => auditTask(client, meta.slice(0, -KEYS.meta.length))));
  return faults.flat();
}
