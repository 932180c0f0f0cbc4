-- The flush rule: which buffer gives the next batch, when, and why. Each worker asks with its own rule, so workers
-- whose rules differ can share a task.
local backlog = require('backlog')
local buffers = require('buffers')
local bulk = require('bulk')
local campaigns = require('campaigns')
local format = require('format')
local keyed = require('keyed')
local keys = require('keys')
local lanes = require('lanes')
local limit = require('limit')
local marks = require('marks')
local tags = require('tags')
local takes = require('takes')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

-- The most keys that join a round for their age, for their count, and for their size.
local ROUND_COUNT = 500
-- How many turns are read at a time: one for each of a worker's usual slots.
local ROUND_PAGE = 8

-- The longest that less urgent keys wait for one take to be partitioned.
local URGENT_WAIT_MS = 1000
-- The most keys that one script finds to be at their limit, or to hold a campaign that has just been stopped.
local MOST_PASSED = 200

-- This script's part of the round of each rank.
local rounds, passedCount, hasWaited = {}, 0, false

-- What a buffer of this size is flushed for, if it is full.
local function fullness(rule, count, bytes)
  if count >= rule.flushEvery then return 'count' end
  return (bytes >= rule.flushBytes or count >= rule.mostCount) and 'bytes' or nil
end

-- When the task's own buffer is due if it does not fill first. Its first request became ready at `readyAt`, and its
-- oldest at `age`.
local function agedAt(rule, readyAt, age)
  if readyAt <= math.max(meta.flushedAt, meta.flushedUpTo) then return task.now, 'manual' end
  if age == format.NEVER then return age end
  local quietAt = rule.flushQuietMs and math.max(meta.arrivedAt, readyAt) + rule.flushQuietMs or format.NEVER
  if quietAt < age + rule.flushIntervalMs then return quietAt, 'quiet' end
  return age + rule.flushIntervalMs, 'interval'
end

-- When a worker must look, now that requests have arrived of which the first is ready at `readyAt`.
function M.dueAfterArrival(readyAt)
  local rule = task.rule()
  if readyAt > task.now or not rule then return readyAt end
  -- Whoever is partitioning looks again when done.
  if rule.keyed then return meta.partition == '' and readyAt or format.NEVER end
  if fullness(rule, buffers.size(meta)) then return readyAt end
  return math.min(readyAt + math.min(rule.flushIntervalMs, rule.flushQuietMs or format.NEVER), backlog.nextDueAt())
end

local function mainBufferDue(rule)
  local count, bytes = buffers.size(meta)
  -- While delayed requests are due and not yet counted, only those that are counted are sure to be the oldest.
  if meta.nextDueAt <= task.now then
    count, bytes = count - meta.streamed, bytes - meta.streamedBytes
  end
  local trigger = fullness(rule, count, bytes)
  if trigger then return task.now, trigger, count, bytes end
  local nextDueAt = backlog.nextDueAt()
  if nextDueAt <= task.now or count == 0 then return nextDueAt end
  local readyAts, age = buffers.oldest()
  local dueAt, why = agedAt(rule, readyAts[format.LOW], age)
  return math.min(dueAt, nextDueAt), why, count, bytes
end

-- The rank of the most urgent request that is ready and not yet in the buffer of its key.
local function unpartitionedRank(rule)
  if not rule.keyed then return format.NEVER end
  return math.min(buffers.topRank(), meta.partition ~= '' and meta.partitionRank or format.NEVER)
end

-- The names of the two fields of `meta` that say how far the requests of a rank have been partitioned.
local function passOf(rank)
  return 'partitionGoal' .. bulk.digits(rank), 'partitionedUpTo' .. bulk.digits(rank)
end

-- A key waits for the requests that were ready in time for its batch and are not partitioned yet; otherwise an old
-- backlog would give many short batches for each key. It does not wait for less urgent ones.
function M.horizon(rule, rank)
  local isPartitioning = unpartitionedRank(rule) <= rank or (rule.keyed and backlog.nextDueAt() <= task.now)
  if not isPartitioning then return task.now end
  local _, upTo = passOf(rank)
  return meta[upTo] or 0
end

-- Keys take turns in rounds, one for each priority. A round is the keys that are due when it starts, and gives each one
-- batch, so a hot key starves no other.
local function startRound(rule, round)
  keyed.save()
  local names, isListed, most = {}, {}, bulk.digits(ROUND_COUNT + meta.lockCount)
  local band, top = keyed.band(round.rank), format.BAND - 1
  local ranges = {
    { keys.bufferAges, 0, rule.mostCount == 1 and top or round.dueAge },
    { keys.bufferCounts, rule.mostCount, top },
    { keys.bufferBytes, rule.flushBytes, top },
  }
  if meta.flushedKeys > 0 then ranges[#ranges + 1] = { keys.bufferFlushes, 0, round.horizon } end
  if rule.flushQuietMs then ranges[#ranges + 1] = { keys.bufferArrivals, 0, round.horizon - rule.flushQuietMs } end
  for _, range in ipairs(ranges) do
    local from, to = bulk.digits(band + range[2]), bulk.digits(band + range[3])
    local found = call('ZRANGE', range[1], from, to, 'BYSCORE', 'LIMIT', '0', most)
    for i = 1, #found do
      local name = found[i]
      if not isListed[name] and not takes.isLocked(name) then
        names[#names + 1], isListed[name] = name, true
      end
    end
  end
  if #names <= ROUND_PAGE then return names end
  bulk.write('RPUSH', round.key, { unpack(names, ROUND_PAGE + 1) })
  return { unpack(names, 1, ROUND_PAGE) }
end

local function putTurnsBack()
  for _, round in pairs(meta.keyed > 0 and rounds or {}) do
    local rest = {}
    for i = #round.names, round.at, -1 do
      rest[#rest + 1] = round.names[i]
    end
    bulk.write('LPUSH', round.key, rest)
  end
end

local function roundOf(rule, rank)
  if rounds[rank] then return rounds[rank] end
  local horizon = M.horizon(rule, rank)
  -- Keys of this age or older are due.
  local dueAge = math.max(horizon - rule.flushIntervalMs, meta.flushedAt <= horizon and meta.flushedAt or 0)
  local key, isLimited = keyed.roundKey(rank), limit.mayHoldKeys(rule)
  rounds[rank] =
    { rank = rank, key = key, names = {}, at = 1, horizon = horizon, dueAge = dueAge, isLimited = isLimited }
  task.onExit(putTurnsBack)
  return rounds[rank]
end

local function setStoppedLanesAside(key)
  for _, campaign in ipairs(campaigns.beingStopped()) do
    for rank = format.HIGH, format.LOW do
      if lanes.align(lanes.get(key.name, tags.of(rank, campaign)), campaign) then passedCount = passedCount + 1 end
    end
  end
end

-- What a key that is not full is flushed for, if it is due.
local function dueByTime(rule, round, key)
  if key.age <= key.flushedUpTo and key.flushedUpTo <= round.horizon then return 'manual' end
  if key.age <= round.dueAge then return key.age <= meta.flushedAt and 'manual' or 'interval' end
  return rule.flushQuietMs and key.arrivedAt > 0 and key.arrivedAt + rule.flushQuietMs <= round.horizon and 'quiet'
end

-- How many requests a batch of at most `size` is likely to have, from a buffer of this count and these bytes.
function M.likelyCount(rule, size, count, bytes)
  if bytes > rule.flushBytes then count = math.ceil(rule.flushBytes / bytes * count) end
  return math.min(size, count)
end

-- How many requests a key's batch may have now. A key that must wait is left out of the rounds until then.
local function allowedSize(rule, key, count, bytes)
  local startAt, size = limit.allowance(rule, key.name, M.likelyCount(rule, rule.mostCount, count, bytes))
  if startAt <= task.now then return size end
  keyed.restUnder(key, startAt, rule)
  passedCount = passedCount + 1
end

-- Gives the batch of the key whose turn it is in a round. One that is no longer due by this rule loses its turn.
function M.nextInRound(rule, round)
  while not round.isOver and passedCount < MOST_PASSED do
    if not round.names[round.at] then
      round.names, round.at = call('LPOP', round.key, ROUND_PAGE) or startRound(rule, round), 1
      round.isOver = #round.names == 0
      if round.isOver then return nil end
      keyed.load(round.names)
    end
    local key = keyed.get(round.names[round.at])
    if key.others > 0 and meta.stopping > 0 then setStoppedLanesAside(key) end
    if not key.age then keyed.save() end
    local count, bytes = key.tallied, key.dueBytes + key.othersBytes
    local trigger = fullness(rule, count, bytes) or dueByTime(rule, round, key)
    if trigger and key.rank == round.rank and key.restsUntil == 0 and not takes.isLocked(key.name) then
      local size = not round.isLimited and rule.mostCount or allowedSize(rule, key, count, bytes)
      if size then return { trigger = trigger, count = count, bytes = bytes, size = size, key = key, round = round } end
    end
    round.at = round.at + 1
  end
end

-- Whether a key must wait, because a more urgent request is on the way to its own key. That is in the take which is
-- being partitioned or in the next, so the wait ends with those two, however many more such requests arrive.
local function waitsForUrgent(rule, rank)
  if hasWaited or meta.laneCount == 0 and meta.partitionRank >= rank then return false end
  local isBehindUrgent = unpartitionedRank(rule) < rank and task.now < meta.partitionAt + URGENT_WAIT_MS
  if isBehindUrgent and meta.awaitedPartition == 0 then meta.awaitedPartition = meta.partitionCount + 1 end
  if isBehindUrgent and meta.partitionCount <= meta.awaitedPartition then return true end
  meta.awaitedPartition, hasWaited = nil, isBehindUrgent
  return false
end

-- When time next makes a key of this rank or a more urgent one due. A key that is only waiting for a lock or for
-- partitioning needs no timer, since the end of either wakes a worker.
local function nextKeyAt(rule, lastRank)
  local function after(index, waitMs)
    local at = waitMs and keyed.earliest(index, task.now - waitMs + 1, lastRank) or format.NEVER
    return at < format.NEVER and at + waitMs or at
  end
  return math.min(after(keys.bufferAges, rule.flushIntervalMs), after(keys.bufferArrivals, rule.flushQuietMs))
end

-- When a batch that is more urgent than this rank may next fall due by itself.
function M.nextUrgentAt(rule, rank)
  if rank == format.HIGH or meta.laneCount == 0 then return format.NEVER end
  return math.min(backlog.nextDueAt(), meta.keyed > 0 and nextKeyAt(rule, rank - 1) or format.NEVER)
end

-- Gives the batch of the most urgent key that is due; or nothing, and when to look again.
local function nextOfKeys(rule)
  local first, last = keyed.ranks()
  for rank = first, last do
    local batch = M.nextInRound(rule, roundOf(rule, rank))
    if batch then
      if meta.partition == '' then meta.awaitedPartition = nil end
      if meta.partition ~= '' and waitsForUrgent(rule, rank) then return nil, meta.partitionAt + URGENT_WAIT_MS end
      return batch
    end
  end
  if passedCount >= MOST_PASSED then return nil, task.now end
  return nil, math.min(nextKeyAt(rule, format.LOW), keyed.nextStepAt())
end

-- Brings what time has changed up to date. Call it once, before `next`.
function M.catchUp(rule)
  if meta.isPaused == 1 then return end
  backlog.catchUp()
  if rule.keyed or meta.keyed > 0 then keyed.listFrom(rule.flushBytes) end
  if meta.firstRestEnd + meta.isReviewing > 0 then keyed.endRests(rule) end
end

-- Gives the next batch if one is due: its `trigger`, its greatest `size`, the `count` and `bytes` of its buffer, and
-- the buffer as `key` if it is a key's. Otherwise it gives nothing, and when to look again. Keys are served even by a
-- worker with no `groupBy`, so that a deploy which removes it strands nothing.
function M.next(rule)
  if meta.isPaused == 1 then return nil, format.NEVER end
  local ofKey, keyAt = nil, format.NEVER
  if meta.keyed > 0 then
    ofKey, keyAt = nextOfKeys(rule)
  end
  if rule.keyed then
    return ofKey, not ofKey and (meta.partition == '' and math.min(keyAt, backlog.nextDueAt()) or keyAt)
  end
  if ofKey and ofKey.round.rank <= buffers.topRank() then return ofKey end
  local dueAt, trigger, count, bytes = mainBufferDue(rule)
  if dueAt <= task.now and trigger then
    return { trigger = trigger, count = count, bytes = bytes, size = rule.mostCount }
  end
  return ofKey, not ofKey and math.min(dueAt, keyAt)
end

-- The rank of the most urgent request in a batch that `next` gave.
function M.rankOf(batch)
  return batch.key and batch.round.rank or buffers.topRank()
end

-- Call it once the batch of a key is taken.
function M.endTurn(batch)
  batch.round.at = batch.round.at + 1
end

function M.hasTurnsLeft(round)
  return round.at <= #round.names or call('EXISTS', round.key) == 1
end

-- Whether requests wait in the task's own buffer that can be partitioned by key now. One take is partitioned at a time,
-- which keeps each key's requests in order.
function M.mayPartition(rule)
  return rule.keyed and meta.isPaused == 0 and meta.partition == '' and buffers.size(meta) > 0
end

-- Whether to take those requests. If so, it notes how far partitioning has got.
function M.startsPartition(rule)
  if not M.mayPartition(rule) then return false end
  for rank, readyAt in ipairs((buffers.oldest())) do
    local goal, upTo = passOf(rank)
    if readyAt > (meta[goal] or 0) then
      meta[upTo], meta[goal] = math.min(readyAt, task.now) - 1, task.now
    end
  end
  meta.partitionCount, meta.partitionRank = meta.partitionCount + 1, buffers.topRank()
  return true
end

-- For requests of this rank and age that come back into the task's own buffer: keys wait until those are partitioned.
function M.awaitPartition(rank, age)
  for slower = rank, format.LOW do
    local goal, upTo = passOf(slower)
    meta[upTo], meta[goal] = math.min(meta[upTo] or 0, age - 1), task.now
  end
end

-- Makes all that is ready now due, in one key's buffer or in all. The clock moves on, so that the next request is not
-- due with it.
function M.flush(bufferName)
  if bufferName then
    marks.set('flush', bufferName, task.now)
    keyed.flush(keyed.get(bufferName), task.now)
  else
    meta.flushedAt = task.now
  end
  task.tick()
end

function M.setPaused(isPaused)
  meta.isPaused = isPaused and 1 or 0
end

-- When the first key is due, or its rest is over.
local function forecastKeys(rule)
  local first, last = keyed.ranks()
  for rank = first, last do
    local band, top = keyed.band(rank), bulk.digits(keyed.band(rank) + format.BAND - 1)
    local leasts =
      { [keys.bufferCounts] = rule.mostCount, [keys.bufferBytes] = rule.flushBytes, [keys.bufferFlushes] = 0 }
    for index, least in pairs(leasts) do
      if call('ZCOUNT', index, bulk.digits(band + least), top) > 0 then return task.now end
    end
  end
  local age = keyed.earliest(keys.bufferAges, 0, format.LOW)
  if age <= meta.flushedAt or (age < format.NEVER and rule.mostCount == 1) then return task.now end
  local quietAt = rule.flushQuietMs and keyed.earliest(keys.bufferArrivals, 0, format.LOW) + rule.flushQuietMs
  return math.min(age + rule.flushIntervalMs, quietAt or format.NEVER, keyed.nextStepAt())
end

-- When the next batch is due if nothing more arrives, for display.
function M.forecast(rule)
  local readyAts, age = buffers.oldest()
  local delayed = backlog.nextDelayed(0) or { readyAt = format.NEVER, age = format.NEVER }
  local readyAt = math.min(readyAts[format.LOW], delayed.readyAt, meta.lanesDueAt)
  local dueAt = math.max(agedAt(rule, readyAt, math.min(age, delayed.age, meta.lanesDueAt)), readyAt)
  if meta.keyed > 0 then dueAt = math.min(dueAt, forecastKeys(rule)) end
  if rule.keyed then return dueAt end
  local count, bytes = buffers.size(meta)
  if fullness(rule, count, bytes) then return task.now end
  local filling = backlog.nextDelayed(rule.mostCount - count - 1)
  return math.min(dueAt, filling and filling.readyAt or format.NEVER)
end

return M
