-- Sliding windows, for every kind of limit. A meter records what has started:
--
--     requests, batches   two logs, each a time and then a count for each start, oldest first
--     windows             for each length of window that is in use, when it was last used
--
-- Starts that are close together are merged under the later time. So a log has about `CELLS` entries for each window,
-- whatever its count, and allowance comes back up to a hundredth of a window late, but never early.
--
-- `rates` has a list for `requests` and one for `batches`, of a `count` for a `windowMs`. A check is a meter and rates.
local format = require('format')
local task = require('task')

local M = {}

local CELLS = 100
-- The share of a window's allowance that may go unused while a whole batch is waited for.
local MOST_WASTE = 0.05
local LONG_WAIT_MS = 3700000

function M.newMeter()
  return { requests = {}, batches = {}, windows = {} }
end

local function leavesAt(startAt, windowMs)
  return startAt + windowMs + format.RATE_MARGIN_MS
end

-- When `count` more fit in one window.
local function whenFits(log, rate, count)
  local room = rate.count - count
  if room < 0 then return format.NEVER end
  for i = #log - 1, 1, -2 do
    local at = leavesAt(log[i], rate.windowMs)
    room = room - log[i + 1]
    if room < 0 or at <= task.now then return at end
  end
  return 0
end

-- How much of one window is used at a time that is not in the past.
local function countUsed(log, rate, at)
  local used = 0
  for i = #log - 1, 1, -2 do
    if leavesAt(log[i], rate.windowMs) <= at then break end
    used = used + log[i + 1]
  end
  return used
end

-- How each window stands, as JSON. store/limits.ts reads it.
function M.describe(meter, rates)
  local described = {}
  for _, measure in ipairs({ 'requests', 'batches' }) do
    local log = meter[measure]
    for _, rate in ipairs(rates[measure] or {}) do
      local used = countUsed(log, rate, task.now)
      local freeAt = used > 0 and whenFits(log, rate, math.max(rate.count - used, 0) + 1) or nil
      local window = { of = measure, rate = rate, used = used, freeInMs = freeAt and freeAt - task.now }
      described[#described + 1] = cjson.encode(window)
    end
  end
  return described
end

-- When so many requests, in so many batches, pass every check. Given `aboveMs`, only longer windows count.
function M.startsAt(checks, requests, batches, aboveMs)
  local at = 0
  for _, check in ipairs(checks) do
    for measure, list in pairs(check.rates) do
      for _, rate in ipairs(list) do
        local count = measure == 'requests' and requests or batches
        if not aboveMs or rate.windowMs > aboveMs then
          at = math.max(at, whenFits(check.meter[measure], rate, count))
        end
      end
    end
  end
  return at
end

-- How many requests pass every check at a time that is not in the past.
function M.freeAt(checks, at)
  local free = format.NEVER
  for _, check in ipairs(checks) do
    for _, rate in ipairs(check.rates.requests or {}) do
      free = math.min(free, rate.count - countUsed(check.meter.requests, rate, at))
    end
  end
  return free
end

-- How many requests one batch may have now.
function M.freeNow(checks)
  return M.startsAt(checks, 1, 1) <= task.now and M.freeAt(checks, task.now) or 0
end

local function dividesEveryWindow(checks, count)
  for _, check in ipairs(checks) do
    for _, rate in ipairs(check.rates.requests or {}) do
      if rate.count % count ~= 0 then return false end
    end
  end
  return true
end

-- Whether leaving `free` requests unused from now until `wholeAt` would waste much of a window that holds a batch up.
local function isWasteful(checks, wanted, free, wholeAt)
  for _, check in ipairs(checks) do
    for _, rate in ipairs(check.rates.requests or {}) do
      local isHolding = whenFits(check.meter.requests, rate, wanted) > task.now
      if isHolding and free * (wholeAt - task.now) > MOST_WASTE * rate.count * rate.windowMs then return true end
    end
  end
  return false
end

-- When the next batch may start, with how many of the `wanted` requests, and whether it is short.
--
-- Whole batches may leave part of a window unused, as 60 at a time do under 100 a second. One short batch then takes
-- that part, provided that it delays no whole one. Where all batches have one size, anything else sorts itself out
-- within a window. If `sizesDiffer`, or that is very long, a short batch also takes what would otherwise be wasted.
function M.allowance(checks, wanted, sizesDiffer)
  wanted = math.min(wanted, M.freeAt(checks, format.NEVER))
  local wholeAt = M.startsAt(checks, wanted, 1)
  if wholeAt <= task.now then return wholeAt, wanted end
  local free = (sizesDiffer or wholeAt - task.now > LONG_WAIT_MS) and M.freeNow(checks) or 0
  if free > 0 and isWasteful(checks, wanted, free, wholeAt) then return task.now, free, true end
  if not sizesDiffer and dividesEveryWindow(checks, wanted) then return wholeAt, wanted end

  local gap = M.freeAt(checks, wholeAt - 1)
  if gap <= 0 or gap >= wanted then return wholeAt, wanted end
  local gapAt = M.startsAt(checks, gap, 1)
  -- Only a window that has both batches in it must have room for both.
  local bothAt = M.startsAt(checks, gap + wanted, 2, wholeAt - math.max(gapAt, task.now) - format.RATE_MARGIN_MS)
  if gapAt >= wholeAt or bothAt > wholeAt then return wholeAt, wanted end
  return gapAt, gap, true
end

-- Has a meter remember enough for these rates, from now until each of their windows has passed.
function M.serve(meter, rates)
  for _, list in pairs(rates or {}) do
    for _, rate in ipairs(list) do
      meter.windows[rate.windowMs] = task.now
    end
  end
end

-- The lengths of a meter's windows, longest first.
local function lengthsOf(meter)
  local lengths = {}
  for windowMs, usedAt in pairs(meter.windows) do
    if leavesAt(usedAt, windowMs) > task.now then
      lengths[#lengths + 1] = windowMs
    else
      meter.windows[windowMs] = nil
    end
  end
  table.sort(lengths, function(one, other)
    return one > other
  end)
  return lengths
end

-- Drops the starts that are in no window. It merges each of the others with the one before, if both are in one cell of
-- the shortest window that it is in.
local function compact(log, lengths)
  local kept, length, level = {}, 0, 0
  for i = 1, #log, 2 do
    local at, count = log[i], log[i + 1]
    while lengths[level + 1] and leavesAt(at, lengths[level + 1]) > task.now do
      level = level + 1
    end
    local cellMs = level > 0 and lengths[level] / CELLS
    if cellMs and length > 0 and at - at % cellMs <= kept[length - 1] then
      kept[length - 1], kept[length] = at, kept[length] + count
    elseif cellMs then
      kept[length + 1], kept[length + 2], length = at, count, length + 2
    end
  end
  return kept
end

-- Records a batch, and gives the time until which the meter is needed.
function M.spend(meter, rates, count)
  M.serve(meter, rates)
  local lengths = lengthsOf(meter)
  for measure, amount in pairs({ requests = count, batches = 1 }) do
    local log = meter[measure]
    if rates[measure] or #log > 0 then
      log[#log + 1], log[#log + 2] = task.now, amount
      meter[measure] = compact(log, lengths)
    end
  end
  return leavesAt(task.now, lengths[1] or 0)
end

local function takeBack(log, startAt, count)
  for i = 1, #log, 2 do
    -- Its entry is the first that is not older.
    if log[i] >= startAt then
      log[i + 1] = math.max(log[i + 1] - count, 0)
      return
    end
  end
end

-- Takes back what was spent at one time on `spent` requests, of which only `kept` ran.
function M.refund(meter, startAt, spent, kept)
  if spent <= kept or leavesAt(startAt, lengthsOf(meter)[1] or 0) <= task.now then return end
  takeBack(meter.requests, startAt, spent - kept)
  if kept == 0 then takeBack(meter.batches, startAt, 1) end
end

-- Rates with those that were set at run time in their place, for requests and for batches apart.
function M.overridden(rates, override)
  if not override then return rates end
  return { requests = override.requests or (rates or {}).requests, batches = override.batches or (rates or {}).batches }
end

return M
