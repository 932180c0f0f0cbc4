-- The records and indexes of every lane that has a priority or a campaign. A buffer's plain lane, which has neither,
-- is kept in the buffer's own record, so a task that uses no other pays nothing for this.
--
-- A lane with ready requests is in two sorted sets, which order the lanes of each buffer by their text:
--
--     laneTurns   <buffer><rank><turn><tag>
--     laneAges    <buffer><rank><age><tag>
--
-- The lane of a paused or cancelled campaign is set aside. It has no turn, and its age is listed under `ASIDE`.
local aging = require('aging')
local bulk = require('bulk')
local campaigns = require('campaigns')
local format = require('format')
local keys = require('keys')
local parked = require('parked')
local stream = require('stream')
local tags = require('tags')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

local ASIDE = '~'
local NO_CAMPAIGN = '0000000000000000'

local loaded, changed = {}, {}

-- The lane of a key has no stream and no delayed requests, so it keeps these.
local withDefaults = {
  __index = {
    nextDueAt = format.NEVER,
    nextDueSerial = 0,
    streamed = 0,
    streamedBytes = 0,
    largestEntry = 0,
    head = format.NEVER,
    headBytes = 0,
    savedDue = false,
  },
}

-- Whether any lane, also a plain one, has requests that are counted as ready.
function M.isReady(lane)
  return lane.streamed + lane.due > 0
end

-- What places a lane in each index, or false if it is not there. `laneDues` has the lanes with delayed requests.
local function turnOf(lane)
  return M.isReady(lane) and not lane.isAside and lane.turn
end

local function ageOf(lane)
  return M.isReady(lane) and lane.age + (lane.isAside and format.BAND or 0)
end

local function dueOf(lane)
  return lane.nextDueAt < format.NEVER and lane.nextDueAt + (lane.isAside and format.BAND or 0)
end

local function turnMember(lane, turn)
  return lane.buffer .. string.format('%d%016d%s', lane.rank, turn, lane.tag)
end

local function ageMember(lane, age)
  if age >= format.BAND then return ASIDE .. string.format('%013d', age - format.BAND) .. lane.name end
  return lane.buffer .. string.format('%d%013d%s', lane.rank, age, lane.tag)
end

local function parse(name, record)
  local buffer, tag = tags.split(name)
  -- `tallied` and the like are what the totals of its buffer and its task include of it.
  -- stylua: ignore
  local lane = setmetatable({ name = name, buffer = buffer, tag = tag, rank = tags.rank(tag),
    isStored = record and true, isChanged = false, isAside = false, turn = 0, age = format.NEVER, due = 0, dueBytes = 0,
    savedTurn = false, savedAge = false, tallied = 0, talliedBytes = 0, talliedStream = 0 }, withDefaults)
  if not record then
    lane.isAside = campaigns.isStopped(campaigns.ofLane(tag))
    return lane
  end
  local aside, after
  aside, lane.turn, lane.age, lane.due, lane.dueBytes, after = struct.unpack(format.SHORT_LANE_RECORD, record)
  lane.isAside = aside == 1
  if after <= #record then
    -- stylua: ignore
    lane.nextDueAt, lane.nextDueSerial, lane.streamed, lane.streamedBytes, lane.largestEntry, lane.head,
      lane.headBytes = select(6, struct.unpack(format.LANE_RECORD, record))
    lane.savedDue, lane.talliedStream = dueOf(lane), lane.streamed
  end
  lane.savedTurn, lane.savedAge = turnOf(lane), ageOf(lane)
  lane.tallied, lane.talliedBytes = lane.streamed + lane.due, lane.streamedBytes + lane.dueBytes
  return lane
end

local function toRecord(lane)
  local layout = lane.buffer == format.MAIN_BUFFER and format.LANE_RECORD or format.SHORT_LANE_RECORD
  -- stylua: ignore
  return struct.pack(layout, lane.isAside and 1 or 0, lane.turn, lane.age, lane.due, lane.dueBytes, lane.nextDueAt,
    lane.nextDueSerial, lane.streamed, lane.streamedBytes, lane.largestEntry, lane.head, lane.headBytes)
end

-- Reads many lanes at once, ahead of `get`.
function M.load(names)
  bulk.load(keys.lanes, names, loaded, parse)
end

-- A lane that does not exist is empty, and is stored only once it is changed.
function M.get(name)
  if not loaded[name] then M.load({ name }) end
  return loaded[name]
end

-- Notes the members to remove from an index and to add to it, where a lane's place in it is no longer the `saved` one.
local function relist(removed, added, lane, member, saved, place)
  if saved and place ~= saved then removed[#removed + 1] = member(lane, saved) end
  if place and place ~= saved then bulk.addPair(added, '0', member(lane, place)) end
  return place
end

local function saveDue(lane)
  local score = dueOf(lane)
  if score == lane.savedDue then return end
  if score then
    call('ZADD', keys.laneDues, bulk.digits(score), lane.name)
  else
    call('ZREM', keys.laneDues, lane.name)
  end
  lane.savedDue = score
end

-- The age of a lane's oldest request that is ready.
function M.age(lane)
  lane.age = lane.age or math.min(stream.oldestAt(lane), lane.due > 0 and aging.oldestIn(lane.name) or format.NEVER)
  return lane.age
end

-- Writes the lanes that have changed, and deletes those that are empty. Call it before asking the indexes anything.
function M.save()
  if #changed == 0 then return end
  local records, emptied, born, gone = {}, {}, {}, {}
  local oldTurns, newTurns, oldAges, newAges = {}, {}, {}, {}
  for _, lane in ipairs(changed) do
    if not M.isReady(lane) and lane.nextDueAt < format.NEVER and not parked.first(lane.name) then
      lane.nextDueAt = format.NEVER
    end
    lane.age, lane.isChanged = M.age(lane), false
    lane.savedTurn = relist(oldTurns, newTurns, lane, turnMember, lane.savedTurn, turnOf(lane))
    lane.savedAge = relist(oldAges, newAges, lane, ageMember, lane.savedAge, ageOf(lane))
    saveDue(lane)

    local isStored = M.isReady(lane) or lane.nextDueAt < format.NEVER
    if isStored then bulk.addPair(records, lane.name, toRecord(lane)) end
    if isStored and not lane.isStored then
      bulk.addPair(born, '0', M.listing(lane))
    elseif lane.isStored and not isStored then
      emptied[#emptied + 1], gone[#gone + 1] = lane.name, M.listing(lane)
    end
    lane.isStored = isStored
  end
  changed, meta.laneCount = {}, meta.laneCount + #born / 2 - #gone
  if meta.lanesDueAt < format.NEVER then
    local _, first = bulk.first(keys.laneDues)
    meta.lanesDueAt = first < format.BAND and first or format.NEVER
  end
  bulk.write('HSET', keys.lanes, records)
  bulk.write('HDEL', keys.lanes, emptied)
  bulk.write('ZADD', keys.laneList, born)
  bulk.write('ZREM', keys.laneList, gone)
  bulk.write('ZREM', keys.laneTurns, oldTurns)
  bulk.write('ZADD', keys.laneTurns, newTurns)
  bulk.write('ZREM', keys.laneAges, oldAges)
  bulk.write('ZADD', keys.laneAges, newAges)
end

local function nextTurn()
  meta.lastTurn = meta.lastTurn + 1
  return meta.lastTurn
end

-- Notes that requests have joined a lane, with the age of the oldest; or left it, after which `save` looks its age up.
function M.change(lane, age)
  if lane.tallied == 0 then lane.turn = nextTurn() end
  lane.age = age and lane.age and math.min(age, lane.age) or false
  if not lane.isAside then meta.lanesDueAt = math.min(meta.lanesDueAt, lane.nextDueAt) end
  if lane.isChanged then return end
  lane.isChanged, changed[#changed + 1] = true, lane
  if #changed == 1 then task.onExit(M.save) end
end

-- Sends a lane to the back of its priority. It may be a plain one.
function M.pass(lane, isPlain)
  lane.turn = nextTurn()
  if isPlain then return end
  call('ZREM', keys.laneTurns, turnMember(lane, lane.savedTurn))
  lane.savedTurn = turnOf(lane)
  if lane.savedTurn then call('ZADD', keys.laneTurns, '0', turnMember(lane, lane.savedTurn)) end
end

local function firstBetween(key, from, before)
  return call('ZRANGEBYLEX', key, '[' .. from, '(' .. before, 'LIMIT', '0', '1')[1]
end

local function nameInTurn(bufferName, member)
  return bufferName .. member:sub(#bufferName + format.SERIAL_DIGITS + 2)
end

local function getAll(names)
  M.load(names)
  for i, name in ipairs(names) do
    names[i] = loaded[name]
  end
  return names
end

-- Up to `count` of a buffer's lanes of high priority.
function M.urgent(bufferName, count)
  M.save()
  local before = '(' .. bufferName .. bulk.digits(format.NORMAL)
  local found = call('ZRANGEBYLEX', keys.laneTurns, '[' .. bufferName, before, 'LIMIT', '0', bulk.digits(count))
  for i, member in ipairs(found) do
    found[i] = nameInTurn(bufferName, member)
  end
  return getAll(found)
end

-- The lane of a buffer whose turn it is, leaving out the plain one.
function M.first(bufferName)
  local member = firstBetween(keys.laneTurns, bufferName, bufferName .. ':')
  return member and M.get(nameInTurn(bufferName, member))
end

-- The age of a buffer's oldest request at each rank, leaving out the plain lane.
function M.ages(bufferName)
  M.save()
  local ages, rank = { format.NEVER, format.NEVER, format.NEVER }, format.HIGH
  while rank <= format.LOW do
    local member = firstBetween(keys.laneAges, bufferName .. bulk.digits(rank), bufferName .. ':')
    if not member then break end
    rank = tags.rank(member:sub(#bufferName + 1))
    ages[rank], rank = tonumber(member:sub(#bufferName + 2, #bufferName + 1 + format.TIME_DIGITS)), rank + 1
  end
  return ages
end

-- When the oldest request that is set aside became ready, or will.
function M.oldestAside()
  if meta.laneCount == 0 then return format.NEVER end
  M.save()
  local member = firstBetween(keys.laneAges, ASIDE, ASIDE .. ':')
  local dueAt = bulk.firstFrom(keys.laneDues, format.BAND)
  return math.min(member and tonumber(member:sub(2, 1 + format.TIME_DIGITS)) or format.NEVER, dueAt - format.BAND)
end

-- Up to `count` lanes whose delayed requests have fallen due and are not counted yet.
function M.behind(isAside, count)
  M.save()
  local from = isAside and format.BAND or 0
  local to = bulk.digits(from + task.now)
  return getAll(call('ZRANGE', keys.laneDues, bulk.digits(from), to, 'BYSCORE', 'LIMIT', '0', count))
end

-- A lane's member of `laneList`, which orders all lanes by campaign. Those of the task's own buffer are first in each.
function M.listing(lane)
  return (tags.campaign(lane.tag) or NO_CAMPAIGN) .. lane.name
end

-- Sorts after the listing of every lane of the same campaign.
function M.listingEnd(lane)
  return (tags.campaign(lane.tag) or NO_CAMPAIGN) .. ':'
end

-- The first lane that is listed after some text, and before another if that is given.
function M.listedAfter(from, before)
  local member = call('ZRANGEBYLEX', keys.laneList, '(' .. from, before and '(' .. before or '+', 'LIMIT', '0', '1')[1]
  return member and M.get(member:sub(format.SERIAL_DIGITS + 1))
end

return M
