-- Ends waiting requests in bulk, for a purge or for a campaign that is cancelled. Each step is bounded, and leaves
-- every request either waiting or ended.
local bulk = require('bulk')
local finish = require('finish')
local format = require('format')
local lanes = require('lanes')
local parked = require('parked')
local receipts = require('receipts')
local takes = require('takes')
local task = require('task')
local turns = require('turns')

local M = {}
local meta = task.meta

-- What one step may do, counted in small requests.
M.STEP_COST = 800
M.LANE_COST = 4

local function takeFromStream(lane, count, beganAt, lastSerial)
  local out = {}
  lanes.drainStream(lane, out, count, beganAt, lastSerial + 1)
  return takes.requestsIn(out)
end

local function takeFromPartition(lastSerial)
  local requests = {}
  for _, request in ipairs(takes.beingPartitioned()) do
    requests[#requests + 1] = request.serial <= lastSerial and #requests < M.STEP_COST and request or nil
  end
  takes.withdraw(requests)
  return requests
end

-- Also gives the position to go on from, unless it has reached the end.
local function takeFromParked(position, before, count, lastSerial)
  local requests, room = {}, bulk.MOST_BYTES
  while count > 0 and room > 0 do
    local page = parked.page(position, before, count, room)
    if #page == 0 then return requests, nil end
    for _, member in ipairs(page) do
      local request = parked.parseWhole(member)
      position, count, room =
        parked.position(request.lane, request.readyAt, request.serial + 1), count - 1, room - #member
      if request.serial <= lastSerial then
        lanes.removeParked(request)
        requests[#requests + 1] = request
      end
    end
  end
  return requests, position
end

-- Ends requests, and gives what that cost.
local function finishAll(requests, ending, resultMs)
  local bytes = 0
  for _, request in ipairs(requests) do
    finish.request(request, ending(request), resultMs)
    bytes = bytes + #request.line
  end
  return #requests + math.floor(M.STEP_COST * bytes / bulk.MOST_BYTES)
end

-- Ends the requests of a lane whose campaign is cancelled, until `budget` is spent. Gives what is left of it, which is
-- above 0 only if the lane is empty.
function M.cancelLane(lane, budget)
  local ending = finish.cancelled()
  local function always()
    return ending
  end
  while budget > 0 and (lane.streamed + lane.due > 0 or lane.nextDueAt < format.NEVER) do
    local requests = lane.streamed > 0 and takeFromStream(lane, budget, format.NEVER, meta.lastSerial) or {}
    if #requests == 0 then requests = takeFromParked(lane.name, parked.endOf(lane.name), budget, meta.lastSerial) end
    if #requests == 0 then break end
    budget = budget - finishAll(requests, always)
  end
  return budget
end

-- Empties the streams of the lanes that have a tag, from a place in the list of those. Gives how many requests it
-- ended, and the place to go on from unless it has reached the end.
local function purgeOtherStreams(listed, purgeStream)
  local count, budget = 0, M.STEP_COST
  while budget > 0 do
    local lane = turns.listedAfter(listed)
    if not lane then return count, nil end
    local more, cost = 0, 0
    if lane.streamed > 0 then
      more, cost = purgeStream(lane, budget)
    end
    count, budget = count + more, budget - cost - M.LANE_COST
    if more == 0 then listed = lane.buffer == format.MAIN_BUFFER and turns.listing(lane) or turns.listingEnd(lane) end
  end
  return count, listed
end

-- The cursor has the time and the last serial when the purge began, which keep later requests out of it, and how far it
-- has got: in the list of lanes, whose members start with a digit, and then among the parked requests. The purge
-- follows the way that requests flow, so none slips past it: the streams, the task's own buffer, and then the keys.
local function step(args)
  local beganAt, lastSerial, place = task.now, meta.lastSerial, meta.othersStreamed > 0 and '0' or format.MAIN_BUFFER
  if args.cursor then
    beganAt, lastSerial, place = args.cursor:match('^(%d+) (%d+) (.*)')
    beganAt, lastSerial = tonumber(beganAt), tonumber(lastSerial)
  end
  local ending = finish.purged((args.rule or task.rule() or {}).ignoreResult)
  local function purge(requests)
    return #requests, finishAll(requests, ending, args.resultMs)
  end
  local function purgeStream(lane, count)
    return purge(takeFromStream(lane, count, beganAt, lastSerial))
  end

  local count = purgeStream(meta, M.STEP_COST)
  if count == 0 and place:find('^%d') then
    count, place = purgeOtherStreams(place, purgeStream)
    place = place or format.MAIN_BUFFER
  elseif count == 0 then
    local requests = takeFromPartition(lastSerial)
    if #requests == 0 then
      requests, place = takeFromParked(place, nil, M.STEP_COST, lastSerial)
    end
    count = purge(requests)
  end
  local cursor = place and string.format('%d %d ', beganAt, lastSerial) .. place
  return { count = count, cursor = cursor, hasCallback = finish.endCampaigns() }
end

-- Ends some of the requests that were waiting or delayed when the purge began.
function M.task(args)
  if meta.era == 0 then return { count = 0 } end
  return receipts.once(args, step)
end

return M
