-- The index of the lanes of keys. A hash has the count, the size and the age of each, and three sorted sets order the
-- lanes by those. None of them depends on a flush rule, so workers whose rules differ can share them.
--
-- Most lanes of a task with many keys hold one request. Those are left out of the sets of counts and sizes: under
-- `flushEvery: 1` every lane is full, and a request that fills `flushBytes` by itself can wait for the interval.
local bulk = require('bulk')
local format = require('format')
local keys = require('keys')
local parked = require('parked')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

local loaded, changed = {}, {}

-- Reads many lanes at once, ahead of `get`.
function M.load(names)
  local missing = {}
  for _, name in ipairs(names) do
    missing[#missing + 1] = not loaded[name] and name or nil
  end
  for i, text in ipairs(bulk.read('HMGET', keys.lanes, missing)) do
    local count, bytes, age = 0, 0, format.NEVER
    if text then
      count, bytes, age = cmsgpack.unpack(text)
    end
    local name = missing[i]
    loaded[name] =
      { name = name, count = count, bytes = bytes, age = age, savedCount = count, savedAge = age, isChanged = false }
  end
end

function M.get(name)
  if not loaded[name] then M.load({ name }) end
  return loaded[name]
end

local function addPair(list, first, second)
  local length = #list
  list[length + 1], list[length + 2] = first, second
end

-- Writes the lanes that have changed. Call it before asking the sorted sets anything.
function M.save()
  if #changed == 0 then return end
  local records, counts, sizes, ages, shrunk, emptied = {}, {}, {}, {}, {}, {}
  for _, lane in ipairs(changed) do
    local name = lane.name
    if lane.count > 0 then
      lane.age = lane.age or math.min(parked.parse(parked.first(name)).readyAt, parked.oldestRetryAge(name))
      addPair(records, name, cmsgpack.pack(lane.count, lane.bytes, lane.age))
      if lane.age ~= lane.savedAge then addPair(ages, bulk.digits(lane.age), name) end
    else
      emptied[#emptied + 1], lane.age = name, format.NEVER
    end
    if lane.count > 1 then
      addPair(counts, bulk.digits(lane.count), name)
      addPair(sizes, bulk.digits(lane.bytes), name)
    elseif lane.savedCount > 1 then
      shrunk[#shrunk + 1] = name
    end
    lane.savedCount, lane.savedAge, lane.isChanged = lane.count, lane.age, false
  end
  changed = {}
  bulk.write('HSET', keys.lanes, records)
  bulk.write('ZADD', keys.laneCounts, counts)
  bulk.write('ZADD', keys.laneBytes, sizes)
  bulk.write('ZADD', keys.laneAges, ages)
  bulk.write('ZREM', keys.laneCounts, shrunk)
  bulk.write('ZREM', keys.laneBytes, shrunk)
  bulk.write('HDEL', keys.lanes, emptied)
  bulk.write('ZREM', keys.laneAges, emptied)
  if meta.keyed == 0 then
    call('UNLINK', keys.round)
    parked.resetIfEmpty()
  end
end

-- Counts requests into a lane, with the age of the oldest; or out of it, after which `save` looks its age up.
function M.change(lane, count, bytes, age)
  lane.count, lane.bytes, meta.keyed = lane.count + count, lane.bytes + bytes, meta.keyed + count
  lane.age = age and lane.age and math.min(age, lane.age) or false
  if lane.isChanged then return end
  lane.isChanged, changed[#changed + 1] = true, lane
  if #changed == 1 then task.onExit(M.save) end
end

function M.oldestAge()
  if meta.keyed == 0 then return format.NEVER end
  M.save()
  local _, age = bulk.first(keys.laneAges)
  return age
end

return M
