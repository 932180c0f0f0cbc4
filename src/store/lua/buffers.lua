-- A buffer is the lanes whose requests may share a batch. The task has one of its own, whose record is `meta`, and one
-- for each key.
--
-- A batch is filled from the highest priority first. Lanes of one priority take turns: the first fills the batch as far
-- as it can, and goes to the back.
local backlog = require('backlog')
local format = require('format')
local keyed = require('keyed')
local lanes = require('lanes')
local parked = require('parked')
local task = require('task')
local turns = require('turns')

local M = {}
local meta = task.meta

-- A buffer's ready requests that are counted, and their size.
function M.size(buffer)
  return buffer.streamed + buffer.due + buffer.others, buffer.streamedBytes + buffer.dueBytes + buffer.othersBytes
end

local function nameOf(buffer)
  return buffer == meta and format.MAIN_BUFFER or buffer.name
end

-- The lane whose turn it is, and its rank.
local function nextLane(buffer)
  local lane = buffer.others > 0 and turns.first(nameOf(buffer))
  if not lane then
    -- Only an append-only file that was cut short inside a script leaves a count with no lane.
    if buffer.others > 0 then
      buffer.others, buffer.othersBytes = 0, 0
    end
  elseif
    not turns.isReady(buffer)
    or lane.rank < format.NORMAL
    or (lane.rank == format.NORMAL and lane.turn < buffer.turn)
  then
    return lane, lane.rank
  end
  return turns.isReady(buffer) and buffer or nil, format.NORMAL
end

-- The rank of the most urgent request in the task's own buffer.
function M.topRank()
  turns.save()
  local lane, rank = nextLane(meta)
  return lane and rank or format.NEVER
end

-- How many of the next `most` requests of a buffer are of high priority.
function M.countUrgent(buffer, most)
  local count = 0
  for _, lane in ipairs(buffer.others > 0 and turns.urgent(nameOf(buffer), most) or {}) do
    count = count + lane.streamed + lane.due
  end
  return math.min(count, most)
end

-- For each rank, when the first request of that priority or a higher one became ready in the task's own buffer. Then
-- the age of its oldest request, which a retry keeps.
function M.oldest()
  local readyAt, age = lanes.oldest()
  if meta.others == 0 then return { format.NEVER, readyAt, readyAt }, age end
  local high, normal, low = unpack(turns.ages(format.MAIN_BUFFER))
  normal = math.min(high, normal, readyAt)
  return { high, normal, math.min(normal, low) }, math.min(age, normal, low)
end

-- When the oldest request of any buffer became ready, or will. It leaves out the lanes that are set aside.
function M.oldestAnywhere()
  local delayed = backlog.nextDelayed(0)
  local oldest = math.min(M.oldest()[format.LOW], delayed and delayed.readyAt or format.NEVER, meta.lanesDueAt)
  return math.min(oldest, keyed.oldestAge())
end

-- Starts reading about `expected` requests from a buffer. The reading must be closed.
function M.open(buffer, consumer, expected)
  turns.save()
  -- With several lanes, it is not known how much each will give.
  if buffer.others > 0 then expected = 0 end
  return { buffer = buffer, consumer = consumer, expected = expected, oldest = format.NEVER }
end

-- When the request that follows a mark became ready.
local function readyAtOf(mark)
  return tonumber(mark:match('^%d+-(%d+)')) or parked.parse(mark).readyAt
end

local function readLane(reading, lane, out, mostCount, mostBytes, isFirst)
  local cursor, markAt = reading[lane], #out + 1
  if cursor then return lanes.read(cursor, out, mostCount, mostBytes, isFirst) end
  cursor = lanes.open(lane, reading.consumer, reading.expected)
  reading[lane], reading[#reading + 1] = cursor, cursor
  local count, bytes = lanes.read(cursor, out, mostCount, mostBytes, isFirst)
  if count > 0 and reading.buffer == meta then reading.oldest = math.min(reading.oldest, readyAtOf(out[markAt])) end
  return count, bytes
end

-- Adds one batch to a take's text, and gives its count and size. With `mostLanes`, it reads no more lanes than that.
function M.read(reading, out, mostCount, mostBytes, mostLanes)
  local buffer, count, bytes = reading.buffer, 0, 0
  repeat
    local isShared, lane = buffer.others > 0, nextLane(buffer)
    if not lane then break end
    local more, moreBytes = readLane(reading, lane, out, mostCount - count, mostBytes - bytes, count == 0)
    count, bytes = count + more, bytes + moreBytes
    -- A lane whose next request did not fit keeps its turn.
    if isShared and (more > 0 or not turns.isReady(lane)) then turns.pass(lane, lane == buffer) end
  until count == mostCount or turns.isReady(lane) or #reading == mostLanes
  return count, bytes
end

-- The rank of the least urgent lane that was read from the task's own buffer.
function M.lastRank(reading)
  local lane = reading[1] and reading[#reading].lane or meta
  return lane == meta and format.NORMAL or lane.rank
end

-- Gives when the first request that was read from the task's own buffer became ready.
function M.close(reading)
  for _, cursor in ipairs(reading) do
    lanes.close(cursor)
  end
  return reading.oldest
end

-- The lane that has all of a buffer's ready requests, if one has.
function M.onlyLane(buffer)
  if buffer.others == 0 then return buffer end
  turns.save()
  local lane = turns.first(nameOf(buffer))
  return lane and lane.streamed + lane.due == M.size(buffer) and lane
end

-- Adds a key's batch, as `select` gave it, to a take's text. Gives its count and size.
function M.readKey(batch, out, mostCount, mostBytes)
  local buffer, count, bytes = batch.key, batch.count, batch.bytes
  local lane = count <= mostCount and bytes <= mostBytes and meta.retried == 0 and M.onlyLane(buffer)
  if lane then return lanes.takeAll(lane, out) end
  local reading = M.open(buffer, nil, mostCount)
  count, bytes = M.read(reading, out, mostCount, mostBytes)
  M.close(reading)
  return count, bytes
end

return M
