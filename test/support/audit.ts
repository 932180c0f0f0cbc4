// Checks every counter and index of a task against its real keys. It reads the stored format by itself, and shares
// nothing with the engine but the names of the keys.
import { createHash } from 'node:crypto';
import type { Redis } from 'ioredis';
import { KEYS, VERSION } from '../../dist/store/format.js';

// One script, so that the audit may run at any moment. Gives each key's name, whether it expires, and its contents.
const READ_TASK = `#!lua flags=no-writes,allow-oom
local base, found = ARGV[1], {}
local READS = {
  hash = { 'HGETALL' }, string = { 'STRLEN' }, set = { 'SMEMBERS' }, list = { 'LRANGE', 0, -1 },
  zset = { 'ZRANGE', 0, -1, 'WITHSCORES' }, stream = { 'XRANGE', '-', '+' },
}
for _, key in ipairs(redis.call('KEYS', base:gsub('[%[%]*?\\\\]', '\\\\%0') .. '*')) do
  local name, read = key:sub(#base + 1), READS[redis.call('TYPE', key).ok]
  if read and not name:find('^${KEYS.result}') then
    local contents = redis.call(read[1], key, unpack(read, 2))
    for field, value in pairs(name == '${KEYS.meta}' and cmsgpack.unpack(redis.call('HGET', key, 'state') or '\\128') or {}) do
      contents[#contents + 1] = field
      contents[#contents + 1] = value
    end
    for i = 2, name == '${KEYS.lanes}' and #contents or 0, 2 do contents[i] = { cmsgpack.unpack(contents[i]) } end
    for _, entry in ipairs(name == '${KEYS.letters}' and contents or {}) do
      entry[2][10] = entry[2][10] ~= '' and cmsgpack.unpack(entry[2][10]) or ''
    end
    found[#found + 1] = { name, redis.call('PTTL', key) >= 0 and 1 or 0, contents }
  end
end
return found`;

const MAY_EXPIRE = [KEYS.error, KEYS.history, KEYS.oldClaim, KEYS.celeryChunk];
const NEVER = 9e15;

const pairs = (values = []) => new Map(values.flatMap((value, at) => (at % 2 ? [] : [[value, values[at + 1]]])));
const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);
const sizeOf = ({ line }) => Buffer.byteLength(line) + 1;
const stamp = (lane, at, serial) => `${lane}${String(at).padStart(13, '0')}${String(serial).padStart(16, '0')}`;
const shortHash = (text) => createHash('sha1').update(text).digest('hex').slice(0, 12);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) if (!groups.get(keyOf(item))?.push(item)) groups.set(keyOf(item), [item]);
  return groups;
}

function readMark(mark) {
  const [, lane, readyAt, serial, age] = /^(.*[!"])(\d{13})(\d{16})(?:,\d+,(\d+),-?\d+)?$/s.exec(mark);
  const position = lane + readyAt + serial;
  return { lane, position, readyAt: Number(readyAt), serial: Number(serial), age: Number(age ?? readyAt) };
}

class Audit {
  faults = [];

  constructor(found) {
    this.keys = new Map(found.map(([name, , contents]) => [name, contents]));
    this.expiring = found.filter(([, expires]) => expires).map(([name]) => name);
    this.meta = this.map(KEYS.meta);
  }

  map = (name) => pairs(this.keys.get(name));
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

  stream() {
    const requests = (this.keys.get(KEYS.stream) ?? []).flatMap(([id, [field, text]], at) => {
      const [first, lines] = [Number.parseInt(id, 10), text.split('\n')];
      this.check(Number.parseInt(field, 10) === lines.length, `entry ${id} miscounts its lines`);
      this.check(Buffer.byteLength(text) < this.number('largestEntry'), `entry ${id} is above meta.largestEntry`);
      const all = lines.map((line, offset) => ({ line, serial: first + offset }));
      const gone = all.filter(({ serial }) => serial < this.number('head'));
      this.check(gone.length < all.length, `entry ${id} is before meta.head`);
      if (at === 0) this.counter('headBytes', sum(gone, sizeOf));
      return all.slice(gone.length);
    });
    this.counter('streamed', requests.length);
    this.counter('streamedBytes', sum(requests, sizeOf));
    return requests;
  }

  parked() {
    const requests = [...this.map(KEYS.parked).keys()].map((member) => {
      const markEnd = member.indexOf('\n');
      this.check(Buffer.byteLength(member) <= this.number('largestParked'), 'a member is above meta.largestParked');
      return { ...readMark(member.slice(0, markEnd)), line: member.slice(markEnd + 1) };
    });
    const [dueAt, dueSerial] = [this.number('nextDueAt', NEVER), this.number('nextDueSerial')];
    const isCounted = ({ readyAt, serial }) => readyAt < dueAt || (readyAt === dueAt && serial < dueSerial);
    const due = requests.filter((request) => request.lane === '!' && isCounted(request));
    const keyed = requests.filter(({ lane }) => lane !== '!');
    this.check(!due.some(({ readyAt }) => readyAt > this.number('seenAt')), 'a delayed request is counted as ready');
    this.counter('due', due.length);
    this.counter('dueBytes', sum(due, sizeOf));
    this.counter('keyed', keyed.length);

    const retried = [...due, ...keyed].filter(({ age, readyAt }) => age !== readyAt);
    this.counter('retried', retried.length);
    const ages = retried.map(({ lane, age, serial }) => stamp(lane, age, serial));
    this.index(KEYS.retryAges, [...this.map(KEYS.retryAges).keys()], ages);

    const lanes = [...groupBy(keyed, ({ lane }) => lane)];
    const byLane = (name, some, measure) =>
      this.index(name, this.map(name), new Map(some.map(([lane, all]) => [lane, measure(all)])));
    const ageOf = (all) => all.reduce((oldest, { age }) => Math.min(oldest, age), NEVER);
    const longLanes = lanes.filter(([, all]) => all.length > 1);
    byLane(KEYS.lanes, lanes, (all) => [all.length, sum(all, sizeOf), ageOf(all)]);
    byLane(KEYS.laneCounts, longLanes, (all) => all.length);
    byLane(KEYS.laneBytes, longLanes, (all) => sum(all, sizeOf));
    byLane(KEYS.laneAges, lanes, ageOf);
    this.check(lanes.length > 0 || !this.keys.has(KEYS.round), 'a round is left, with no key');
    return requests;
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
      if (line.includes('\t')) requests.push({ ...mark, line, serial: mark.serial++ });
      else if (/^\d/.test(line)) mark = { serial: Number.parseInt(line, 10) };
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
      const [open, count] = [this.openRequests(id), Number.parseInt(takes.get(id), 10)];
      this.check(count === open.length, `take ${id} counts ${count} open requests, and has ${open.length}`);
      this.check(orphans.has(id) || leases.has(id.slice(0, id.lastIndexOf('.'))), `take ${id} has no lease`);
      return open;
    });
  }

  ids(requests) {
    const indexed = this.map(KEYS.places);
    for (const [name, text] of this.map(KEYS.blocks)) {
      const [count, base, log] = text.split(' ');
      const serials = new Map();
      for (const [, sign, ...numbers] of log.matchAll(/([+-])(..)(..)([0-9a-f]*)/g)) {
        const [slot, length, distance] = numbers.map((hex) => Number.parseInt(hex, 16));
        for (let at = 0; at < length; at++) {
          const id = `${name}.${(slot + at).toString(16).padStart(2, '0')}`;
          if (sign === '+') serials.set(id, Number(base) + distance + at);
          else this.check(serials.delete(id), `${id} left its block twice`);
        }
      }
      this.check(serials.size === Number(count), `block ${name} counts ${count} ids, and has ${serials.size}`);
      for (const id of serials.keys()) this.check(!indexed.has(id), `${id} is in both indexes`);
      for (const [id, serial] of serials) indexed.set(id, serial);
    }
    const real = new Map(requests.map(({ line, position, serial }) => [line.split('\t', 1)[0], position ?? serial]));
    this.index('the index of ids', indexed, real);
    this.check(new Set(requests.map(({ serial }) => serial)).size === requests.length, 'two requests share a serial');
    this.check(!requests.some(({ serial }) => serial > this.number('lastSerial')), 'a serial is past meta.lastSerial');

    const swept = new Set([...this.map(KEYS.claimEnds).keys()].flatMap((run) => run.split('\n').slice(1)));
    for (const id of this.map(KEYS.claims).keys()) this.check(swept.has(id), `the claim on ${id} would never go`);
  }

  letters() {
    const errors = this.map(KEYS.letterErrors);
    const letters = (this.keys.get(KEYS.letters) ?? []).map(([id, fields]) => {
      const { error, line, origin } = Object.fromEntries(pairs(fields));
      const group = errors.get(error)?.split('\n', 1)[0];
      return { serial: Number.parseInt(id, 10), id: line.split('\t', 1)[0], error, group, lostIn: origin };
    });
    const countBy = (keyOf) => new Map([...groupBy(letters, keyOf)].map(([key, all]) => [key, all.length]));
    const uses = countBy(({ error }) => error);
    this.index(KEYS.letterErrorUses, this.map(KEYS.letterErrorUses), uses);
    this.index(KEYS.letterErrors, [...errors.keys()], [...uses.keys()]);
    this.index(
      KEYS.letterGroups,
      this.map(KEYS.letterGroups),
      countBy(({ group }) => group),
    );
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
    const real = letters.flatMap(({ serial, group, lostIn }) =>
      [group, ...(lostIn ? [`\n${lostIn}`] : [])].map((name) => `${shortHash(String(name))} ${serial}`),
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
    for (const name of [KEYS.receipt, KEYS.requestStarts, KEYS.batchStarts].flatMap(this.family)) {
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
  audit.ids([...audit.stream(), ...audit.parked(), ...audit.takes()]);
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
