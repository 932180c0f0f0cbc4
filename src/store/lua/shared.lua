-- A limit that tasks share. It has keys of its own, laid out like a task's, so it may be in any slot of a Cluster. A
-- worker reserves from it, then takes, and gives back what it did not use (worker/limits.ts). A crash between
-- those steps wastes allowance, and cannot exceed it.
--
-- Its one record has the `definition` of the last to use it, an `override`, `restUntil`, a meter for `all` starts and
-- one for the `ordinary` ones, which are not of high priority, and the `queue`. That has for each task:
--
--     rank, servedAs   its place: by the priority of its next batch, and then the least recently served first
--     fitsAt, comesAt  when there was to be room for its batch; when it was told to ask again
--     holdsUntil       until when those behind it must wait for it
--     earmark          requests that it had to give back for another limit, and that the others leave for it
--     askedAt
local format = require('format')
local keys = require('keys')
local task = require('task')
local windows = require('windows')

local M = {}
local call = redis.call

-- How long a worker that has waited for the limit may be late.
local LATENESS_MS = 250
local MOST_PATIENCE_MS, MOST_POLL_MS = 100, 5
-- A task that is waiting asks again every few seconds, so one that has not for this long has stopped.
local FORGOTTEN_MS = 15000

local function load(definition)
  local stored = call('GET', keys.limit)
  local limit = stored and cmsgpack.unpack(stored)
    or { all = windows.newMeter(), ordinary = windows.newMeter(), queue = {}, restUntil = 0, lastServed = 0 }
  limit.definition = definition or limit.definition or { rates = {}, reserve = 0 }
  for name, place in pairs(limit.queue) do
    if place.askedAt < task.now - FORGOTTEN_MS then limit.queue[name] = nil end
  end
  return limit
end

local function save(limit)
  call('SET', keys.limit, cmsgpack.pack(limit))
  -- This is what has the clock's state saved too.
  task.serials(1)
end

local function ratesOf(limit)
  return windows.overridden(limit.definition.rates, limit.override)
end

-- The same windows, each less a share of its count and then less some requests and a batch, but with room for one.
local function reduced(rates, share, requests)
  local less = {}
  for measure, list in pairs(rates) do
    less[measure] = {}
    for i, rate in ipairs(list) do
      local kept = math.ceil(rate.count * share - 1e-9) + (measure == 'requests' and requests or math.min(requests, 1))
      less[measure][i] = { count = math.max(rate.count - kept, 1), windowMs = rate.windowMs }
    end
  end
  return less
end

local function isAhead(name, place, otherName, other)
  if place.rank ~= other.rank then return place.rank < other.rank end
  if (place.earmark > 0) ~= (other.earmark > 0) then return place.earmark > 0 end
  if place.servedAs ~= other.servedAs then return place.servedAs < other.servedAs end
  return name < otherName
end

-- Gives when the last of the tasks that are ahead of one will come, if any is; and what is earmarked for such tasks.
local function lookAhead(queue, name)
  local comesAt, earmarked = nil, 0
  for otherName, other in pairs(queue) do
    if other.holdsUntil > task.now and otherName ~= name and isAhead(otherName, other, name, queue[name]) then
      earmarked = earmarked + other.earmark
      if other.earmark == 0 then comesAt = math.max(comesAt or task.now, other.comesAt) end
    end
  end
  return comesAt, earmarked
end

-- How long others wait for a task that is about to ask for so many requests. It is at most half of the time that those
-- are worth, so a task that is slow to come cannot keep the others from using the limit.
local function patienceFor(rates, count)
  local patienceMs = MOST_PATIENCE_MS
  for measure, list in pairs(rates) do
    for _, rate in ipairs(list) do
      patienceMs = math.min(patienceMs, (measure == 'requests' and count or 1) / rate.count * rate.windowMs / 2)
    end
  end
  return math.floor(patienceMs)
end

-- When a batch may start, with how many requests, how many of those are urgent, and whether it only fills a gap.
local function allowance(all, ordinary, args, hasWaited)
  if args.isExact then
    local ordinaryAt = args.count > args.urgent and windows.startsAt({ ordinary }, args.count - args.urgent, 1) or 0
    return math.max(windows.startsAt({ all }, args.count, 1), ordinaryAt), args.count, args.urgent
  end
  if args.urgent == 0 then
    local startAt, count, isGap = windows.allowance({ all, ordinary }, args.count, true)
    -- More urgent requests have used some of what it waited for, and may do so each time.
    local free = hasWaited and startAt > task.now and windows.freeNow({ all, ordinary }) or 0
    if free > 0 then return task.now, free, 0 end
    return startAt, count, 0, isGap
  end
  -- Urgent requests wait for no others, but take along as many as fit.
  local startAt, urgent, isGap = windows.allowance({ all }, args.urgent, true)
  local along = windows.freeNow({ ordinary })
  return startAt,
    math.min(args.count, urgent + along, math.max(windows.freeAt({ all }, task.now), urgent)),
    urgent,
    isGap
end

local function spend(limit, count, urgent)
  local rates = ratesOf(limit)
  -- The rates in the code apply again when an override ends.
  windows.serve(limit.all, limit.definition.rates)
  windows.serve(limit.ordinary, limit.definition.rates)
  windows.spend(limit.all, rates, count)
  if limit.definition.reserve > 0 and count > urgent then windows.spend(limit.ordinary, rates, count - urgent) end
end

local function refund(limit, spent, kept)
  windows.refund(limit.all, spent.atMs, spent.count, kept.count)
  windows.refund(limit.ordinary, spent.atMs, spent.count - spent.urgent, kept.count - kept.urgent)
end

-- Gives a task's next batch as much as it may have now, and counts that as started; or gives the wait.
function M.reserve(args)
  local limit = load(args.definition)
  if args.replaces then refund(limit, args.replaces, { count = 0, urgent = 0 }) end
  local place = limit.queue[args.task] or { servedAs = 0, earmark = 0, holdsUntil = 0 }
  if place.holdsUntil <= task.now then place.earmark = 0 end
  limit.queue[args.task], place.rank, place.askedAt = place, args.rank, task.now

  local rates, reserve = ratesOf(limit), limit.definition.reserve
  local aheadAt, earmarked = lookAhead(limit.queue, args.task)
  local all = { meter = limit.all, rates = reduced(rates, 0, earmarked) }
  local ordinary = { meter = limit.ordinary, rates = reserve > 0 and reduced(rates, reserve, 0) or {} }
  local startAt, count, urgent, isGap = allowance(all, ordinary, args, place.fitsAt and place.fitsAt <= task.now)
  -- Waiting for its turn does not make it forget that it has waited for room.
  place.fitsAt = startAt > task.now and startAt or place.fitsAt
  local patienceMs = patienceFor(rates, count)
  local pollMs = math.max(1, math.min(math.floor(patienceMs / 4), MOST_POLL_MS))
  startAt = math.max(startAt, limit.restUntil, aheadAt and aheadAt + pollMs or 0)

  local reply = { count = 0, urgent = 0, atMs = task.now, isThrottled = limit.restUntil > task.now }
  place.comesAt, place.earmark = math.max(startAt, task.now), 0
  if startAt == format.NEVER then
    limit.queue[args.task] = nil
  elseif startAt > task.now then
    reply.waitMs = startAt - task.now
    place.holdsUntil = reply.waitMs > pollMs and startAt + LATENESS_MS or task.now + patienceMs
  else
    reply.count, reply.urgent, place.fitsAt = count, urgent, nil
    spend(limit, count, urgent)
    -- A short batch that fills a gap is not a turn.
    if not isGap then limit.lastServed = limit.lastServed + 1 end
    place.servedAs = isGap and place.servedAs or limit.lastServed
    place.holdsUntil = (args.hasMore or count < args.count) and task.now + patienceMs or 0
  end
  save(limit)
  return reply
end

-- Counts a call that has started as of now, in place of when it was allowed.
function M.recount(args)
  local limit = load()
  refund(limit, args.spent, { count = 0, urgent = 0 })
  spend(limit, args.spent.count, args.spent.urgent)
  save(limit)
end

local function shortestWindowMs(rates)
  local shortest = format.NEVER
  for _, list in pairs(rates) do
    for _, rate in ipairs(list) do
      shortest = math.min(shortest, rate.windowMs)
    end
  end
  return shortest
end

local function waitingIn(limit)
  local waiting = {}
  for name, place in pairs(limit.queue) do
    waiting[#waiting + 1] = place.comesAt > task.now and name or nil
  end
  return waiting
end

-- For tasks that are about to be woken.
local function expectNow(limit, names)
  for _, name in ipairs(names) do
    limit.queue[name].comesAt, limit.queue[name].holdsUntil = task.now, task.now + LATENESS_MS
  end
end

-- Gives back the part of a reservation that did not run. If that is because the task waits a short while for another
-- limit, as much is left for it here; otherwise two busy limits might never have room for it at the same moment.
-- An asker that has spent nothing gives back its place in the queue.
function M.giveBack(args)
  local limit = load()
  if args.spent.count == 0 then limit.queue[args.task] = nil end
  refund(limit, args.spent, args.kept)
  local place = limit.queue[args.task]
  if place and args.kept.count == 0 then
    local isSoonBack = args.backInMs and args.backInMs <= 2 * shortestWindowMs(ratesOf(limit))
    place.earmark = isSoonBack and args.spent.count or 0
    place.holdsUntil = isSoonBack and task.now + args.backInMs + LATENESS_MS or 0
  end
  local waiting = args.backInMs and {} or waitingIn(limit)
  expectNow(limit, waiting)
  save(limit)
  return { waiting = waiting }
end

-- Stores a limit's definition, overrides its rates, or begins or ends a rest; and says where it stands.
function M.steer(args)
  local limit = load(args.definition)
  if args.action == 'override' then limit.override = args.rates end
  if args.action == 'throttle' then limit.restUntil = math.max(limit.restUntil, task.now + args.restMs) end
  if args.action == 'endThrottle' then limit.restUntil = 0 end
  local waiting = waitingIn(limit)
  if args.action == 'override' or args.action == 'endThrottle' then expectNow(limit, waiting) end
  if args.action ~= 'read' then save(limit) end
  return {
    nowMs = task.wall,
    windows = windows.describe(limit.all, ratesOf(limit)),
    reserve = cjson.encode(limit.definition.reserve),
    isOverridden = limit.override ~= nil,
    restMs = limit.restUntil > task.now and limit.restUntil - task.now or nil,
    waiting = waiting,
  }
end

return M
