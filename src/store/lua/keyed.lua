-- The buffers of keys. A hash has the record of each, and sorted sets order them by age, count and size. None of those
-- depends on a flush rule, so workers whose rules differ can share them. Each priority has a band of the scores, and a
-- key is in the band of its most urgent request.
--
-- Most keys of a task with many keys hold one request. Those are left out of the sets of counts and sizes: under
-- `flushEvery: 1` every buffer is full, and a request that fills `flushBytes` by itself can wait for the interval.
local bulk = require('bulk')
local format = require('format')
local keys = require('keys')
local parked = require('parked')
local task = require('task')
local turns = require('turns')

local M = {}
local call, meta = redis.call, task.meta

local loaded, changed = {}, {}

-- A record has the fields that `meta` has for the task's own buffer. Most keys need only a few of them.
local withDefaults = {
  __index = {
    rank = format.NORMAL,
    others = 0,
    othersBytes = 0,
    turn = 0,
    flushedUpTo = 0,
    streamed = 0,
    streamedBytes = 0,
    nextDueAt = format.NEVER,
  },
}

-- The lowest score of a priority.
function M.band(rank)
  return (rank - format.NORMAL) * format.BAND
end

-- The first and the last rank that a key may have.
function M.ranks()
  if meta.laneCount == 0 then return format.NORMAL, format.NORMAL end
  return format.HIGH, format.LOW
end

local function parse(name, record)
  local due, dueBytes, age, rank, others, othersBytes, turn, flushedUpTo = 0, 0, format.NEVER, nil, nil, nil, nil, nil
  if record then
    due, dueBytes, age, rank, others, othersBytes, turn, flushedUpTo = cmsgpack.unpack(record)
  end
  local count = due + (others or 0)
  -- stylua: ignore
  local buffer = { name = name, due = due, dueBytes = dueBytes, age = age, tallied = count, savedCount = count,
    savedAge = rank and age + M.band(rank) or age, isChanged = false }
  if rank then
    buffer.rank, buffer.others, buffer.othersBytes, buffer.turn = rank, others, othersBytes, turn
    buffer.flushedUpTo, buffer.wasFlushed = flushedUpTo, age <= flushedUpTo
  end
  return setmetatable(buffer, withDefaults)
end

local function toRecord(buffer, isFlushed)
  if buffer.others == 0 and not isFlushed then return cmsgpack.pack(buffer.due, buffer.dueBytes, buffer.age) end
  -- stylua: ignore
  return cmsgpack.pack(buffer.due, buffer.dueBytes, buffer.age, buffer.rank, buffer.others, buffer.othersBytes,
    buffer.turn, buffer.flushedUpTo)
end

-- Reads many buffers at once, ahead of `get`.
function M.load(names)
  bulk.load(keys.buffers, names, loaded, parse)
end

function M.get(name)
  if not loaded[name] then M.load({ name }) end
  return loaded[name]
end

local function lookUpAgeAndRank(buffer)
  local age, top = format.NEVER, format.LOW
  if buffer.due > 0 then
    age, top = parked.oldestAge(buffer.name .. format.PLAIN_TAG), format.NORMAL
  end
  for rank, ageAtRank in ipairs(buffer.others > 0 and turns.ages(buffer.name) or {}) do
    if ageAtRank < format.NEVER then
      age, top = math.min(age, ageAtRank), math.min(top, rank)
    end
  end
  buffer.age = age
  if top ~= buffer.rank then buffer.rank = top end
end

-- Writes the buffers that have changed. Call it before asking the sorted sets anything.
function M.save()
  if #changed == 0 then return end
  local records, counts, sizes, ages, flushes, shrunk, unflushed, emptied = {}, {}, {}, {}, {}, {}, {}, {}
  local addPair, digits = bulk.addPair, bulk.digits
  for _, buffer in ipairs(changed) do
    local name, count, isFlushed = buffer.name, buffer.tallied, false
    if count > 0 then
      if not buffer.age then lookUpAgeAndRank(buffer) end
      local band = M.band(buffer.rank)
      isFlushed = buffer.age <= buffer.flushedUpTo
      addPair(records, name, toRecord(buffer, isFlushed))
      if band + buffer.age ~= buffer.savedAge then addPair(ages, digits(band + buffer.age), name) end
      if isFlushed then addPair(flushes, digits(band + buffer.flushedUpTo), name) end
      if count > 1 then
        addPair(counts, digits(band + count), name)
        addPair(sizes, digits(band + buffer.dueBytes + buffer.othersBytes), name)
      end
      buffer.savedAge = band + buffer.age
    else
      emptied[#emptied + 1], buffer.age, buffer.savedAge = name, format.NEVER, format.NEVER
    end
    if count <= 1 and buffer.savedCount > 1 then shrunk[#shrunk + 1] = name end
    if buffer.wasFlushed and not isFlushed then unflushed[#unflushed + 1] = name end
    if isFlushed or buffer.wasFlushed then buffer.wasFlushed = isFlushed end
    buffer.savedCount, buffer.isChanged = count, false
  end
  changed = {}
  bulk.write('HSET', keys.buffers, records)
  bulk.write('ZADD', keys.bufferCounts, counts)
  bulk.write('ZADD', keys.bufferBytes, sizes)
  bulk.write('ZADD', keys.bufferAges, ages)
  bulk.write('ZADD', keys.bufferFlushes, flushes)
  bulk.write('ZREM', keys.bufferCounts, shrunk)
  bulk.write('ZREM', keys.bufferBytes, shrunk)
  bulk.write('ZREM', keys.bufferFlushes, unflushed)
  bulk.write('HDEL', keys.buffers, emptied)
  bulk.write('ZREM', keys.bufferAges, emptied)
  if #flushes + #unflushed > 0 then meta.flushedKeys = call('ZCARD', keys.bufferFlushes) end
  if meta.keyed == 0 then
    call('UNLINK', M.roundKey(format.HIGH), M.roundKey(format.NORMAL), M.roundKey(format.LOW))
    parked.resetIfEmpty()
  end
end

-- The list of the keys of one priority that are still to have their turn.
function M.roundKey(rank)
  return keys.round .. bulk.digits(rank)
end

-- Notes that requests of one rank have joined a buffer, with the age of the oldest; or that some have left it, after
-- which `save` looks its age and its rank up.
function M.change(buffer, age, rank)
  if age and rank ~= buffer.rank and (buffer.tallied == 0 or rank < buffer.rank) then buffer.rank = rank end
  local count = buffer.due + buffer.others
  meta.keyed, buffer.tallied = meta.keyed + count - buffer.tallied, count
  buffer.age = age and buffer.age and math.min(age, buffer.age) or false
  if buffer.isChanged then return end
  buffer.isChanged, changed[#changed + 1] = true, buffer
  if #changed == 1 then task.onExit(M.save) end
end

-- The lowest age of any key that is `from` or more.
function M.oldestAge(from)
  if meta.keyed == 0 then return format.NEVER end
  M.save()
  local oldest, first, last = format.NEVER, M.ranks()
  for rank = first, last do
    local age = bulk.firstFrom(keys.bufferAges, M.band(rank) + math.max(from or 0, 0)) - M.band(rank)
    if age < format.BAND then oldest = math.min(oldest, age) end
  end
  return oldest
end

return M
