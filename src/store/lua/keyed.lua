-- The buffers of keys. A hash has the record of each, and sorted sets order them by age, count and size. Any flush rule
-- can be answered from those, so workers whose rules differ can share them. Each priority has a band of the scores, and
-- a key is in the band of its most urgent request. One that must rest is in a band of its own, where no round looks.
--
-- Most keys of a task with many keys hold one request. Those are left out of the sets of counts and sizes: under
-- `flushEvery: 1` every buffer is full, and a request that fills `flushBytes` by itself can wait for the interval. The
-- set of sizes also leaves out the keys below the lowest `flushBytes` that a worker has had since all were empty.
local aging = require('aging')
local bulk = require('bulk')
local format = require('format')
local keys = require('keys')
local parked = require('parked')
local task = require('task')
local turns = require('turns')

local M = {}
local call, meta = redis.call, task.meta

-- The most keys whose rest one script ends, or whose size it lists.
local STEP_COUNT = 500
-- Workers whose key limits differ have all resting keys looked at again, but not more often than this.
local REVIEW_MS = 30000

local loaded, changed = {}, {}

-- A record has the fields that `meta` has for the task's own buffer. Most keys need none of these, and have a short
-- record. `save` looks at them only for a key that `mayBeLong`: one with a flush, an arrival, a rest or another lane.
local withDefaults = {
  __index = {
    rank = format.NORMAL,
    others = 0,
    othersBytes = 0,
    turn = 0,
    flushedUpTo = 0,
    arrivedAt = 0,
    restsUntil = 0,
    savedRest = 0,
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

local function bandOf(buffer)
  return M.band(buffer.restsUntil > 0 and format.RESTING or buffer.rank)
end

-- `savedAge` is the key's score in the set of ages. `savedBytes` is its saved size, or 0 if it had at most one request.
local function parse(name, record)
  local due, dueBytes, age, after = 0, 0, format.NEVER, nil
  if record then
    due, dueBytes, age, after = struct.unpack(format.SHORT_KEY_RECORD, record)
  end
  if not record or after > #record then
    -- stylua: ignore
    return setmetatable({ name = name, due = due, dueBytes = dueBytes, age = age, tallied = due, savedAge = age,
      savedBytes = due > 1 and dueBytes or 0, isChanged = false }, withDefaults)
  end
  local _, _, _, rank, others, othersBytes, turn, flushedUpTo, arrivedAt, restsUntil =
    struct.unpack(format.KEY_RECORD, record)
  -- Every field is named here, since a table that grows is made anew each time.
  -- stylua: ignore
  local buffer = setmetatable({ name = name, due = due, dueBytes = dueBytes, age = age, tallied = due + others,
    savedAge = age, savedBytes = due + others > 1 and dueBytes + othersBytes or 0, isChanged = false, rank = rank,
    others = others, othersBytes = othersBytes, turn = turn, flushedUpTo = flushedUpTo, arrivedAt = arrivedAt,
    restsUntil = restsUntil, savedRest = restsUntil, mayBeLong = true }, withDefaults)
  buffer.savedAge = age + bandOf(buffer)
  if age <= flushedUpTo then buffer.wasFlushed = true end
  return buffer
end

local function isLong(buffer)
  return buffer.others + buffer.arrivedAt + buffer.restsUntil > 0 or buffer.age <= buffer.flushedUpTo
end

local function toRecord(buffer)
  if not (buffer.mayBeLong and isLong(buffer)) then
    return struct.pack(format.SHORT_KEY_RECORD, buffer.due, buffer.dueBytes, buffer.age)
  end
  -- stylua: ignore
  return struct.pack(format.KEY_RECORD, buffer.due, buffer.dueBytes, buffer.age, buffer.rank, buffer.others,
    buffer.othersBytes, buffer.turn, buffer.flushedUpTo, buffer.arrivedAt, buffer.restsUntil)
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
    age, top = aging.oldestIn(buffer.name .. format.PLAIN_TAG), format.NORMAL
  end
  for rank, ageAtRank in ipairs(buffer.others > 0 and turns.ages(buffer.name) or {}) do
    if ageAtRank < format.NEVER then
      age, top = math.min(age, ageAtRank), math.min(top, rank)
    end
  end
  buffer.age = age
  if top ~= buffer.rank then buffer.rank = top end
end

-- Whether a key has or had what only some have: a flush, a time of the last arrival, or a rest.
local function isRare(buffer)
  local isFlushed = buffer.age <= buffer.flushedUpTo
  return isFlushed or buffer.wasFlushed or buffer.arrivedAt + buffer.restsUntil + buffer.savedRest > 0
end

local function saveRare(rare)
  local flushes, unflushed, arrivals, emptied, rests, rested = {}, {}, {}, {}, {}, {}
  for _, buffer in ipairs(rare) do
    local name, band, isEmpty = buffer.name, bandOf(buffer), buffer.tallied == 0
    local isFlushed = buffer.age <= buffer.flushedUpTo
    if isFlushed then bulk.addScore(flushes, band + buffer.flushedUpTo, name) end
    if buffer.wasFlushed and not isFlushed then unflushed[#unflushed + 1] = name end
    if isEmpty then
      emptied[#emptied + 1], buffer.arrivedAt, buffer.restsUntil = buffer.arrivedAt > 0 and name or nil, 0, 0
    elseif buffer.arrivedAt > 0 then
      bulk.addScore(arrivals, band + buffer.arrivedAt, name)
    end
    if buffer.restsUntil == 0 and buffer.savedRest > 0 then
      rested[#rested + 1] = name
    elseif buffer.restsUntil ~= buffer.savedRest then
      bulk.addScore(rests, buffer.restsUntil, name)
    end
    buffer.wasFlushed, buffer.savedRest = isFlushed, buffer.restsUntil
  end
  bulk.write('ZADD', keys.bufferFlushes, flushes)
  bulk.write('ZREM', keys.bufferFlushes, unflushed)
  bulk.write('ZADD', keys.bufferArrivals, arrivals)
  bulk.write('ZREM', keys.bufferArrivals, emptied)
  bulk.write('ZADD', keys.bufferRests, rests)
  bulk.write('ZREM', keys.bufferRests, rested)
  if #flushes + #unflushed > 0 then meta.flushedKeys = call('ZCARD', keys.bufferFlushes) end
  if #rests + #rested > 0 then
    local first, restEnd = bulk.first(keys.bufferRests)
    meta.firstRestEnd = first and restEnd or 0
  end
end

-- Writes the buffers that have changed. Call it before asking the sorted sets anything.
function M.save()
  if #changed == 0 then return end
  local records, counts, sizes, ages, single, small, emptied, rare = {}, {}, {}, {}, {}, {}, {}, {}
  local leastBytes = math.max(meta.leastListedBytes, 1)
  for i = 1, #changed do
    local buffer = changed[i]
    local name, count, mayBeLong, bytes = buffer.name, buffer.tallied, buffer.mayBeLong, 0
    if count > 0 then
      if not buffer.age then lookUpAgeAndRank(buffer) end
      local band = mayBeLong and bandOf(buffer) or 0
      bulk.addPair(records, name, toRecord(buffer))
      if band + buffer.age ~= buffer.savedAge then bulk.addScore(ages, band + buffer.age, name) end
      if count > 1 then
        bytes = buffer.dueBytes + buffer.othersBytes
        bulk.addScore(counts, band + count, name)
        if bytes >= leastBytes then bulk.addScore(sizes, band + bytes, name) end
      end
      buffer.savedAge = band + buffer.age
    else
      emptied[#emptied + 1], buffer.age, buffer.savedAge = name, format.NEVER, format.NEVER
    end
    if count <= 1 and buffer.savedBytes > 0 then single[#single + 1] = name end
    if bytes < leastBytes and buffer.savedBytes >= leastBytes then small[#small + 1] = name end
    if mayBeLong and isRare(buffer) then rare[#rare + 1] = buffer end
    buffer.savedBytes, buffer.isChanged = bytes, false
  end
  changed = {}
  bulk.write('HSET', keys.buffers, records)
  bulk.write('ZADD', keys.bufferCounts, counts)
  bulk.write('ZADD', keys.bufferBytes, sizes)
  bulk.write('ZADD', keys.bufferAges, ages)
  bulk.write('ZREM', keys.bufferCounts, single)
  bulk.write('ZREM', keys.bufferBytes, small)
  bulk.write('HDEL', keys.buffers, emptied)
  bulk.write('ZREM', keys.bufferAges, emptied)
  if #rare > 0 then saveRare(rare) end
  if meta.keyed == 0 then
    call('UNLINK', M.roundKey(format.HIGH), M.roundKey(format.NORMAL), M.roundKey(format.LOW), keys.restsToReview)
    parked.resetIfEmpty()
  end
end

-- The list of the keys of one priority that are still to have their turn.
function M.roundKey(rank)
  return keys.round .. bulk.digits(rank)
end

local function touch(buffer)
  if buffer.isChanged then return end
  local position = #changed + 1
  buffer.isChanged, changed[position] = true, buffer
  if position == 1 then task.onExit(M.save) end
end

-- Notes that requests of one rank have joined a buffer, with the age of the oldest; or that some have left it, after
-- which `save` looks its age and its rank up.
function M.change(buffer, age, rank)
  if age and rank ~= buffer.rank and (buffer.tallied == 0 or rank < buffer.rank) then buffer.rank = rank end
  local others, oldest = buffer.others, age and buffer.age
  local count = buffer.due + others
  if others > 0 then buffer.mayBeLong = true end
  meta.keyed, buffer.tallied = meta.keyed + count - buffer.tallied, count
  buffer.age = oldest and (age < oldest and age or oldest) or false
  touch(buffer)
end

-- Makes what was ready in a buffer by this time due.
function M.flush(buffer, upTo)
  buffer.flushedUpTo, buffer.mayBeLong = math.max(buffer.flushedUpTo, upTo), true
  touch(buffer)
end

-- Notes when a request arrived. Only a task with `flushQuiet` pays for that.
function M.noteArrival(buffer, at)
  buffer.arrivedAt, buffer.mayBeLong = math.max(buffer.arrivedAt, at), true
  touch(buffer)
end

-- Keeps a key out of the rounds until this time, or with 0, lets it back in.
function M.rest(buffer, restsUntil)
  if buffer.tallied == 0 or buffer.restsUntil == restsUntil then return end
  buffer.restsUntil, buffer.mayBeLong = restsUntil, true
  touch(buffer)
end

-- The same for a key that a worker with this rule found at its limit, or that was throttled.
function M.restUnder(buffer, restsUntil, rule)
  local keyLimit = rule.keyLimit or ''
  meta.restedUnder = (meta.firstRestEnd == 0 or meta.restedUnder == keyLimit) and keyLimit or 'several'
  M.rest(buffer, restsUntil)
end

-- Lets some of the keys whose rest is over back into the rounds. After a deploy that changes `keyLimit`, all come back,
-- and those that are still at their limit rest again.
function M.endRests(rule)
  local keyLimit = rule.keyLimit or ''
  local isReviewDue = meta.firstRestEnd > 0 and meta.restedUnder ~= keyLimit and task.now >= meta.reviewedAt + REVIEW_MS
  if isReviewDue and meta.isReviewing == 0 then
    call('RENAME', keys.bufferRests, keys.restsToReview)
    meta.firstRestEnd, meta.reviewedAt, meta.isReviewing = 0, task.now, 1
  end
  local names = {}
  if meta.firstRestEnd > 0 and meta.firstRestEnd <= task.now then
    names = call('ZRANGE', keys.bufferRests, '-inf', task.now, 'BYSCORE', 'LIMIT', '0', STEP_COUNT)
  elseif meta.isReviewing == 1 then
    names = call('ZRANGE', keys.restsToReview, '0', STEP_COUNT - 1)
    bulk.write('ZREM', keys.restsToReview, names)
    meta.isReviewing = #names == STEP_COUNT and 1 or 0
  end
  M.load(names)
  for _, name in ipairs(names) do
    M.rest(loaded[name], 0)
  end
  -- A reviewed key may rest again until the same time, and would then seem to be listed already.
  if #names > 0 then M.save() end
end

-- Sees that the set of sizes has every key of this size or more. After a deploy that lowers `flushBytes`, it takes a
-- step through the keys with each call. The scan's cursor is text, and Redis starts and ends a scan with '0'.
function M.listFrom(bytes)
  if meta.keyed == 0 then
    meta.leastListedBytes, meta.listingAt = bytes, nil
  elseif bytes < meta.leastListedBytes then
    meta.leastListedBytes, meta.listingAt = bytes, '0'
  end
  if meta.listingAt == 0 then return end
  local cursor, found = unpack(call('ZSCAN', keys.bufferCounts, meta.listingAt, 'COUNT', STEP_COUNT))
  for i = 1, #found, 2 do
    touch(M.get(found[i]))
  end
  meta.listingAt = cursor ~= '0' and cursor or nil
end

-- When `endRests` or `listFrom` next has something to do.
function M.nextStepAt()
  M.save()
  if meta.isReviewing == 1 or meta.listingAt ~= 0 then return task.now end
  return meta.firstRestEnd > 0 and meta.firstRestEnd or format.NEVER
end

-- The lowest time from `from` on in an index of ages or arrivals, among the keys of this rank or a more urgent one.
function M.earliest(index, from, lastRank)
  M.save()
  local earliest, first, last = format.NEVER, M.ranks()
  for rank = first, math.min(last, lastRank) do
    local at = bulk.firstFrom(index, M.band(rank) + math.max(from, 0)) - M.band(rank)
    if at < format.BAND then earliest = math.min(earliest, at) end
  end
  return earliest
end

-- The age of the oldest request under any key, resting or not.
function M.oldestAge()
  if meta.keyed == 0 then return format.NEVER end
  local restingBand = M.band(format.RESTING)
  local oldest = M.earliest(keys.bufferAges, 0, format.LOW)
  local resting = bulk.firstFrom(keys.bufferAges, restingBand) - restingBand
  return resting < format.BAND and math.min(oldest, resting) or oldest
end

return M
