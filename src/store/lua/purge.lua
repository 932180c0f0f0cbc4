-- Ends waiting requests, one at a time or in bulk, for a purge or for a campaign that is cancelled. Each step is
-- bounded, and leaves every request either waiting or ended.
local bulk = require('bulk')
local finish = require('finish')
local format = require('format')
local history = require('history')
local keys = require('keys')
local lanes = require('lanes')
local limit = require('limit')
local marks = require('marks')
local parked = require('parked')
local receipts = require('receipts')
local rollback = require('rollback')
local select = require('select')
local tags = require('tags')
local takes = require('takes')
local task = require('task')
local turns = require('turns')
local wake = require('wake')

local M = {}
local call, meta = redis.call, task.meta

-- What one step may do, counted in small requests.
M.STEP_COST = 800
M.LANE_COST = 4

-- How long a purge of one key waits before it asks again whether that key's requests are all partitioned.
local PARTITION_WAIT_MS = 20

-- Whether a request, at a place that `ids.find` gave, is yet to be given to a handler.
function M.isWaiting(id, place)
  return lanes.holds(place) or takes.findPartitioned(id, place.serial) ~= nil
end

-- Takes the request at a place away from whatever holds it, unless that is a handler.
function M.withdraw(id, place)
  if lanes.holds(place) then return lanes.remove(place) end
  local request = takes.findPartitioned(id, place.serial)
  takes.withdraw(meta.partition, { request })
  return request
end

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
  takes.withdraw(meta.partition, requests)
  return requests
end

-- Also gives the position to go on from, unless it has reached the end.
local function takeFromParked(position, before, count, lastSerial)
  local requests, room = {}, bulk.MOST_BYTES
  while count > 0 and room > 0 do
    local page = parked.page(position, before, count, room)
    if #page == 0 then return requests, nil end
    for _, member in ipairs(page) do
      local parsed = parked.parse(member)
      position, count, room =
        parked.position(parsed.lane, parsed.readyAt, parsed.serial + 1), count - parsed.count, room - #member
      if parsed.serial <= lastSerial then
        lanes.removeParked(parsed)
        for _, request in ipairs(parked.requestsOf(parsed)) do
          requests[#requests + 1] = request
        end
      end
    end
  end
  return requests, position
end

-- Ends requests, and gives how many it revoked and what that cost. One that has run already becomes a dead letter.
local function finishAll(requests, ending, resultMs)
  local revoked, bytes, ranBefore = 0, 0, meta.reportsVersion > 0 and finish.ranBefore((task.rule() or {}).ignoreResult)
  for _, request in ipairs(requests) do
    local mayHaveRun = ranBefore and rollback.mayHaveRun(request.serial, request.readyAt)
    finish.request(request, (mayHaveRun and ranBefore or ending)(request), resultMs)
    revoked, bytes = revoked + (mayHaveRun and 0 or 1), bytes + #request.line
  end
  return revoked, #requests + math.floor(M.STEP_COST * bytes / bulk.MOST_BYTES)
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
    local _, cost = finishAll(requests, always)
    budget = budget - cost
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
    if cost == 0 then listed = lane.buffer == format.MAIN_BUFFER and turns.listing(lane) or turns.listingEnd(lane) end
  end
  return count, listed
end

-- A purge follows the way that requests flow, so none slips past it: the streams, the task's own buffer, and then the
-- keys. Its `place` is in the list of lanes, whose members start with a digit, and then among the parked requests.
local function stepInTask(job, place)
  local function purgeStream(lane, count)
    return job.purge(takeFromStream(lane, count, job.beganAt, job.lastSerial))
  end
  place = place or meta.othersStreamed > 0 and '0' or format.MAIN_BUFFER
  local count, cost = purgeStream(meta, M.STEP_COST)
  if cost > 0 then return count, place end
  if place:find('^%d') then
    count, place = purgeOtherStreams(place, purgeStream)
    return count, place or format.MAIN_BUFFER
  end
  local requests = takeFromPartition(job.lastSerial)
  if #requests == 0 then
    requests, place = takeFromParked(place, nil, M.STEP_COST, job.lastSerial)
  end
  return job.purge(requests), place
end

local function isBeingPartitioned(job)
  local rule = task.rule()
  if not rule or meta.isPaused == 1 or task.now > job.beganAt + marks.COUNTED_MS then return false end
  return call('ZCOUNT', keys.leases, task.now, '+inf') > 0 and select.horizon(rule, format.LOW) < job.beganAt
end

-- A purge of one key empties its buffer, and leaves a mark for its requests that have not reached it yet. It then waits
-- for those that are on their way, so as to count them, and gives that wait.
local function stepInKey(job, place, bufferName)
  if not place then
    marks.set('purge', bufferName, job.lastSerial)
    -- What an earlier purge has ended since it returned is not this one's to count.
    marks.set('purged', bufferName, 0)
  end
  local requests, nextPlace = takeFromParked(place or bufferName, parked.endOf(bufferName), M.STEP_COST, job.lastSerial)
  local sure = {}
  for _, request in ipairs(requests) do
    if request.wait == parked.UNSURE then
      request.wait = 0
      lanes.park(format.MAIN_BUFFER .. tags.tagOf(request.lane), { request })
      wake.announce(task.now)
    else
      sure[#sure + 1] = request
    end
  end
  local count = job.purge(sure) + marks.takeCount(bufferName)
  if nextPlace or not isBeingPartitioned(job) then return count, nextPlace end
  return count, parked.endOf(bufferName), PARTITION_WAIT_MS
end

-- The cursor has the time and the last serial when the purge began, which keep later requests out of it, and how far it
-- has got.
local function step(args)
  local beganAt, lastSerial, place = (args.cursor or ''):match('^(%d+) (%d+) (.*)')
  local job = { beganAt = tonumber(beganAt) or task.now, lastSerial = tonumber(lastSerial) or meta.lastSerial }
  local ending = finish.purged((args.rule or task.rule() or {}).ignoreResult)
  function job.purge(requests)
    return finishAll(requests, ending, args.resultMs)
  end
  meta.purgedUpTo = math.max(meta.purgedUpTo, job.lastSerial)
  local count, nextPlace, waitMs = 0, place or '', format.REPORTS_POLL_MS
  if not rollback.awaitsReports() then
    count, nextPlace, waitMs = (args.buffer and stepInKey or stepInTask)(job, place ~= '' and place or nil, args.buffer)
  end
  if count > 0 then limit.noteShrink() end
  local cursor = nextPlace and string.format('%d %d ', job.beganAt, job.lastSerial) .. nextPlace
  return { count = count, cursor = cursor, waitMs = waitMs, hasCallback = finish.endCampaigns() }
end

-- Ends some of the requests that were waiting or delayed when the purge began.
function M.task(args)
  history.noteBacklog()
  if meta.era == 0 then return { count = 0 } end
  return receipts.once(args, step)
end

return M
