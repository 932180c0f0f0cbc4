-- The flush rule: which lane gives the next batch, when, and why. Each worker asks with its own rule, and nothing that
-- is stored depends on one.
local bulk = require('bulk')
local format = require('format')
local keyed = require('keyed')
local keys = require('keys')
local lane = require('lane')
local takes = require('takes')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

-- The most keys that join a round for their age, for their count, and for their size.
local ROUND_COUNT = 500
-- How many turns are read at a time: one for each of a worker's usual 8 slots, and one to see what is due next.
local ROUND_PAGE = 9

local turns, turnAt, keysDueAge = {}, 1, nil

-- What a lane of this size is flushed for, if it is full.
local function fullness(rule, count, bytes)
  if count >= rule.flushEvery then return 'count' end
  return (bytes >= rule.flushBytes or count >= rule.mostCount) and 'bytes' or nil
end

-- When a lane is due if it does not fill first. Its first request became ready at `readyAt`, and its oldest at `age`.
local function agedAt(rule, readyAt, age)
  if readyAt <= meta.flushedAt then return meta.flushedAt, 'manual' end
  return age == format.NEVER and age or age + rule.flushIntervalMs, 'interval'
end

-- When a worker must look, now that requests have arrived of which the first is ready at `readyAt`.
function M.dueAfterArrival(readyAt)
  local rule = task.rule()
  if readyAt > task.now or not rule then return readyAt end
  -- Whoever is partitioning looks again when done.
  if rule.keyed then return meta.partition == '' and readyAt or format.NEVER end
  if fullness(rule, lane.size()) then return readyAt end
  return math.min(readyAt + rule.flushIntervalMs, meta.nextDueAt)
end

local function mainLaneDue(rule)
  local count, bytes = lane.size()
  -- While delayed requests are due and not yet counted, only those that are counted are sure to be the oldest.
  local isBehind = meta.nextDueAt <= task.now
  if isBehind then
    count, bytes = meta.due, meta.dueBytes
  end
  local trigger = fullness(rule, count, bytes)
  if trigger then return task.now, trigger, count, bytes end
  if isBehind or count == 0 then return meta.nextDueAt end
  local dueAt, why = agedAt(rule, lane.oldest())
  return math.min(dueAt, meta.nextDueAt), why, count, bytes
end

-- Keys of this age or older are due. A key waits for the requests that were ready in time for its batch and are not
-- partitioned yet; otherwise an old backlog would give many short batches for each key.
local function dueAge(rule)
  local isPartitioning = rule.keyed and (meta.partition ~= '' or lane.size() > 0 or meta.nextDueAt <= task.now)
  local horizon = isPartitioning and meta.partitionedUpTo or task.now
  return math.max(horizon - rule.flushIntervalMs, meta.flushedAt <= horizon and meta.flushedAt or 0)
end

-- Keys take turns in rounds. A round is the keys that are due when it starts, and gives each one batch, so a hot key
-- starves no other.
local function startRound(rule)
  keyed.save()
  local round, isListed, limit = {}, {}, bulk.digits(ROUND_COUNT + meta.lockCount)
  local ranges = {
    { keys.laneAges, '-inf', rule.mostCount == 1 and '+inf' or bulk.digits(keysDueAge) },
    { keys.laneCounts, bulk.digits(rule.mostCount), '+inf' },
    { keys.laneBytes, bulk.digits(rule.flushBytes), '+inf' },
  }
  for _, range in ipairs(ranges) do
    for _, name in ipairs(call('ZRANGE', range[1], range[2], range[3], 'BYSCORE', 'LIMIT', '0', limit)) do
      if not isListed[name] and not takes.isLocked(name) then
        round[#round + 1], isListed[name] = name, true
      end
    end
  end
  if #round <= ROUND_PAGE then return round end
  bulk.write('RPUSH', keys.round, { unpack(round, ROUND_PAGE + 1) })
  return { unpack(round, 1, ROUND_PAGE) }
end

local function putTurnsBack()
  local rest = {}
  for i = #turns, turnAt, -1 do
    rest[#rest + 1] = turns[i]
  end
  if meta.keyed > 0 then bulk.write('LPUSH', keys.round, rest) end
end

-- Gives the lane of the key whose turn it is, and its trigger. A key that is no longer due by this rule loses its turn.
local function keyDue(rule)
  if not keysDueAge then
    keysDueAge = dueAge(rule)
    task.onExit(putTurnsBack)
  end
  while true do
    if not turns[turnAt] then
      turns, turnAt = call('LPOP', keys.round, ROUND_PAGE) or startRound(rule), 1
      if #turns == 0 then return nil end
      keyed.load(turns)
    end
    local key = keyed.get(turns[turnAt])
    if not key.age then keyed.save() end
    local trigger = fullness(rule, key.count, key.bytes)
    if not trigger and key.age <= keysDueAge then trigger = key.age <= meta.flushedAt and 'manual' or 'interval' end
    if trigger and not takes.isLocked(key.name) then return key, trigger end
    turnAt = turnAt + 1
  end
end

-- When the first key that is not due yet will be. One that is only waiting for a lock or for partitioning needs no
-- timer, since the end of either wakes a worker.
local function nextKeyAt(rule)
  local from = '(' .. bulk.digits(task.now - rule.flushIntervalMs)
  local age = call('ZRANGE', keys.laneAges, from, '+inf', 'BYSCORE', 'LIMIT', '0', '1', 'WITHSCORES')[2]
  return age and tonumber(age) + rule.flushIntervalMs or format.NEVER
end

-- Gives the next batch if one is due: its `trigger`, its greatest `size`, the `count` and `bytes` of its lane, and the
-- lane as `key` if it is a key's. Otherwise it gives nothing, and when to look again. Keys are served even by a worker
-- with no `groupBy`, so that a deploy which removes it strands nothing.
function M.next(rule)
  if meta.isPaused == 1 then return nil, format.NEVER end
  local keyAt = format.NEVER
  if meta.keyed > 0 then
    local key, trigger = keyDue(rule)
    if key then return { trigger = trigger, count = key.count, bytes = key.bytes, size = rule.mostCount, key = key } end
    keyAt = nextKeyAt(rule)
  end
  if rule.keyed then return nil, meta.partition == '' and math.min(keyAt, meta.nextDueAt) or keyAt end
  local dueAt, trigger, count, bytes = mainLaneDue(rule)
  if dueAt <= task.now and trigger then
    return { trigger = trigger, count = count, bytes = bytes, size = rule.mostCount }
  end
  return nil, math.min(dueAt, keyAt)
end

-- Call it once the batch of a key that `next` gave is taken.
function M.endTurn()
  turnAt = turnAt + 1
end

-- Whether to take requests from the main lane and partition them by key. One take is partitioned at a time, which keeps
-- each key's requests in order.
function M.startsPartition(rule)
  if not rule.keyed or meta.isPaused == 1 or meta.partition ~= '' or lane.size() == 0 then return false end
  local readyAt = lane.oldest()
  if readyAt > meta.partitionGoal then
    meta.partitionedUpTo, meta.partitionGoal = readyAt - 1, task.now
  end
  return true
end

-- Makes all that is ready now due. The clock moves on, so that the next request is not due with it.
function M.flush()
  meta.flushedAt = task.now
  task.tick()
end

function M.setPaused(isPaused)
  meta.isPaused = isPaused and 1 or 0
end

-- When the next batch is due if nothing more arrives, for display.
function M.forecast(rule)
  local readyAt, age = lane.oldest()
  local delayed = lane.nextDelayed(0)
  if delayed then
    readyAt, age = math.min(readyAt, delayed.readyAt), math.min(age, delayed.age)
  end
  local keyAge = keyed.oldestAge()
  local dueAt = math.max(agedAt(rule, math.min(readyAt, keyAge), math.min(age, keyAge)), math.min(readyAt, keyAge))
  if keyAge < format.NEVER then
    local full = call('ZCOUNT', keys.laneCounts, rule.mostCount, '+inf')
    if rule.mostCount == 1 or full + call('ZCOUNT', keys.laneBytes, rule.flushBytes, '+inf') > 0 then
      return task.now
    end
  end
  if rule.keyed then return dueAt end
  local count, bytes = lane.size()
  if fullness(rule, count, bytes) then return task.now end
  local filling = lane.nextDelayed(rule.mostCount - count - 1)
  return math.min(dueAt, filling and filling.readyAt or format.NEVER)
end

return M
