-- Counts the requests that are yet to run, and tells those that are ready from those that are delayed.
--
-- A lane's counts include its parked requests up to `nextDueAt` and `nextDueSerial`. As time passes, scripts move that
-- point on, each by a bounded number of requests.
local bulk = require('bulk')
local format = require('format')
local ids = require('ids')
local lanes = require('lanes')
local line = require('line')
local parked = require('parked')
local stream = require('stream')
local task = require('task')
local turns = require('turns')

local M = {}
local meta = task.meta

-- The most delayed requests that one script counts as ready, and the most lanes that share that number.
local CATCH_UP_COUNT, CATCH_UP_LANES = 5000, 200

local function firstUncounted(lane)
  return parked.position(lanes.nameOf(lane), lane.nextDueAt, lane.nextDueSerial)
end

-- Takes out a member that only looks due, since Redis's clock has stepped back. Adds its requests to `early`.
local function postpone(parsed, early)
  local dueAt = parked.dueAt(parsed)
  parked.remove(parsed)
  for _, request in ipairs(parked.requestsOf(parsed)) do
    ids.drop((line.header(request.line)))
    request.age = request.age < request.readyAt and request.age or nil
    request.readyAt, request.offset, early[#early + 1] = dueAt, meta.clockOffset, request
  end
end

local function catchUpLane(lane, count, room)
  local name, age = lanes.nameOf(lane), format.NEVER
  local future = parked.position(name, task.now + 1, 0)
  while lane.nextDueAt <= task.now and count > 0 and room > 0 do
    local page, early, at = parked.page(firstUncounted(lane), future, count, room), {}, 1
    while page[at] do
      local first = parked.parse(page[at])
      local isDue, alike, bytes = parked.dueAt(first) <= task.now, 0, 0
      if isDue then
        age, alike, bytes = math.min(age, lanes.countAsReady(lane, first)), parked.countAlike(first, page, at + 1)
        lane.due, lane.dueBytes = lane.due + alike * first.count, lane.dueBytes + bytes
      end
      local last = alike > 0 and parked.parse(page[at + alike]) or first
      lane.nextDueAt, lane.nextDueSerial = last.readyAt, last.serial + last.count
      at, count = at + 1 + alike, count - (1 + alike) * first.count
      room = room - (1 + alike) * first.markLength - first.size - bytes
      if not isDue then postpone(first, early) end
    end
    lanes.park(name, early)
    if #page == 0 then
      local member = parked.first(name, future)
      lane.nextDueAt, lane.nextDueSerial = member and parked.parse(member).readyAt or format.NEVER, 0
    end
  end
  lanes.noteChange(lane, age)
  return room
end

local function catchUpOthers(isAside)
  local behind, room = turns.behind(isAside, CATCH_UP_LANES), bulk.MOST_BYTES
  for _, lane in ipairs(behind) do
    room = catchUpLane(lane, math.floor(CATCH_UP_COUNT / #behind), room)
  end
  turns.save()
end

-- Counts the delayed requests that have fallen due, as far as one script may.
function M.catchUp()
  if meta.nextDueAt <= task.now then catchUpLane(meta, CATCH_UP_COUNT, bulk.MOST_BYTES) end
  if meta.lanesDueAt <= task.now then catchUpOthers(false) end
end

-- When the first delayed request that is not counted falls due, in any lane that is not set aside.
function M.nextDueAt()
  return math.min(meta.nextDueAt, meta.lanesDueAt)
end

local function uncounted(lane)
  if lane.nextDueAt > task.now then return 0 end
  local name = lanes.nameOf(lane)
  return (parked.count(name, firstUncounted(lane), parked.position(name, task.now + 1, 0)))
end

-- All ready requests, in every lane. It leaves out those of lanes with a tag that fell due since a worker last looked.
function M.waiting()
  return meta.streamed + meta.due + meta.others + meta.keyed + meta.aside + uncounted(meta)
end

-- The same with those too, and then their count at each rank. Last it gives true if more lanes are behind than one
-- script may look at. The counts are then too low, and the next script gets further.
function M.allWaiting()
  local late, isBehind = { 0, 0, 0 }, false
  for _, isAside in ipairs(meta.laneCount > 0 and { false, true } or {}) do
    catchUpOthers(isAside)
    local behind = turns.behind(isAside, CATCH_UP_LANES)
    for _, lane in ipairs(behind) do
      late[lane.rank] = late[lane.rank] + uncounted(lane)
    end
    isBehind = isBehind or #behind == CATCH_UP_LANES
  end
  local high, low = meta.high + late[format.HIGH], meta.low + late[format.LOW]
  local count = M.waiting() + late[format.HIGH] + late[format.NORMAL] + late[format.LOW]
  return count, { high, count - high - low, low }, isBehind
end

-- Every request that is yet to run, ready or not.
function M.size()
  return meta.streamed + meta.othersStreamed + parked.countAll()
end

-- The first request of the main lane that is not counted as ready, or the one that is `later` places after it.
function M.nextDelayed(later)
  return meta.nextDueAt < format.NEVER and parked.later(format.MAIN_LANE, firstUncounted(meta), later) or nil
end

-- Makes the counts of the plain lanes agree with the keys again, after a restart of Redis. See `stream.recount`.
function M.recount()
  stream.recount(meta)
  parked.recount()
  local counted = parked.count(format.MAIN_LANE, nil, meta.nextDueAt < format.NEVER and firstUncounted(meta) or nil)
  if counted ~= meta.due then
    meta.due, meta.dueBytes, meta.nextDueAt, meta.nextDueSerial = 0, 0, 0, 0
  end
  if meta.laneCount == 0 then meta.keyed = parked.countAll() - parked.count(format.MAIN_LANE) end
end

return M
