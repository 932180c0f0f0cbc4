-- The limits that live in a task's own keys: its rates, the rates of each key, and the rests that `throttle()` asks
-- for. The task and each key that has run lately have a meter (windows.lua), which may also have:
--
--     reservedUntil   the next start is kept for a batch that is already taken
--     restUntil       of a key: it was throttled
local format = require('format')
local keyed = require('keyed')
local keys = require('keys')
local receipts = require('receipts')
local task = require('task')
local wake = require('wake')
local windows = require('windows')

local M = {}
local call, meta = redis.call, task.meta

-- A call that waits for its turn asks again every few seconds, so one that has not for this long has given up.
local MOST_RESERVED_MS = 15000

local meters = {}

-- `name` is that of a key's buffer, or nothing for the whole task.
local function keyOf(name)
  return name and keys.keyMeter .. name or keys.meter
end

local function meterOf(name)
  local key = keyOf(name)
  if not meters[key] then
    local stored = call('GET', key)
    meters[key] = stored and cmsgpack.unpack(stored) or windows.newMeter()
  end
  return meters[key]
end

local function save(name, keptUntil)
  call('SET', keyOf(name), cmsgpack.pack(meterOf(name)))
  receipts.keepUntil(keyOf(name), keptUntil or task.now)
end

local function ratesOf(rule, name)
  if not name then return rule.rates end
  local override = meta.keyLimitCount > 0 and call('HGET', keys.keyLimits, name)
  return windows.overridden(rule.keyRates, override and cjson.decode(override))
end

-- Whether any key can have to rest.
function M.mayHoldKeys(rule)
  return rule.keyRates or meta.keyLimitCount > 0 or meta.keysRestUntil > task.now
end

-- When the next batch of the task, or of one key, may start; and with how many of the `wanted` requests.
function M.allowance(rule, name, wanted)
  local meter, rates, startAt = meterOf(name), ratesOf(rule, name), 0
  if rates then
    startAt, wanted = windows.allowance({ { meter = meter, rates = rates } }, wanted)
  end
  return math.max(startAt, meter.reservedUntil or 0, meter.restUntil or 0), wanted
end

-- How the windows of the task's own rates stand.
function M.describe(rule)
  return rule and rule.rates and windows.describe(meterOf(), rule.rates) or {}
end

function M.throttledUntil(name)
  return meterOf(name).restUntil or 0
end

-- The checks on a batch: that of the task, and that of its key, where they have rates.
local function checksOf(rule, name)
  local checks, keyRates = {}, name and (rule.keyRates or meta.keyLimitCount > 0) and ratesOf(rule, name)
  if rule.rates then checks[1] = { meter = meterOf(), rates = rule.rates } end
  if keyRates then checks[#checks + 1] = { meter = meterOf(name), rates = keyRates, name = name } end
  return checks
end

-- Counts a batch. Gives true if any rate applied to it.
function M.spend(rule, name, count)
  local checks = checksOf(rule, name)
  for _, check in ipairs(checks) do
    -- The rates in the code apply again when an override ends.
    if check.name then windows.serve(check.meter, rule.keyRates) end
    save(check.name, windows.spend(check.meter, check.rates, count))
  end
  return #checks > 0
end

local function refund(checks, startAt, spent, kept)
  for _, check in ipairs(checks) do
    windows.refund(check.meter, startAt, spent, kept)
    save(check.name)
  end
end

local function reconsider(name)
  if name then keyed.rest(keyed.get(name), 0) end
  wake.unblock(true)
end

-- Counts one more call of a handler, or one that starts too long after its take, which it then `replaces`. If the call
-- does not fit yet, it gives the wait instead.
function M.pace(args)
  local rule = cjson.decode(args.rule)
  local checks = checksOf(rule, args.buffer)
  if args.replacesAtMs then refund(checks, args.replacesAtMs, args.count, 0) end
  local startAt = windows.startsAt(checks, args.count, 1)
  if args.replacesAtMs and startAt > task.now then reconsider(args.buffer) end
  if startAt == format.NEVER then return {} end
  if startAt <= task.now then
    M.spend(rule, args.buffer, args.count)
    return { waitMs = 0, spentAtMs = task.now }
  end
  -- Takes keep out of the way, or a backlog would always get there first. A key holds up no other.
  for _, check in ipairs(checks) do
    local fitsAt = windows.startsAt({ check }, args.count, 1)
    if fitsAt > task.now then
      local reservedUntil = math.min(fitsAt + format.RATE_MARGIN_MS, task.now + MOST_RESERVED_MS)
      check.meter.reservedUntil = math.max(check.meter.reservedUntil or 0, reservedUntil)
      save(check.name, check.meter.reservedUntil)
    end
  end
  return { waitMs = startAt - task.now }
end

-- Gives back what a take spent on requests that did not run.
function M.refund(args)
  refund(checksOf(cjson.decode(args.rule), args.buffer), args.startAtMs, args.spent, args.kept)
  reconsider(args.buffer)
end

-- Counts a call that has started as of now, in place of when it was allowed.
function M.recount(args)
  local rule = cjson.decode(args.rule)
  refund(checksOf(rule, args.buffer), args.spentAtMs, args.count, 0)
  M.spend(rule, args.buffer, args.count)
end

-- Rests the task, or one key. A longer rest that is under way stands.
function M.throttle(args)
  local restUntil = task.now + args.restMs
  if not args.buffer then
    meta.restUntil = math.max(meta.restUntil, restUntil)
    return
  end
  local meter = meterOf(args.buffer)
  meter.restUntil, meta.keysRestUntil =
    math.max(meter.restUntil or 0, restUntil), math.max(meta.keysRestUntil, restUntil)
  save(args.buffer, restUntil)
  local buffer = keyed.get(args.buffer)
  keyed.restUnder(buffer, math.max(buffer.restsUntil, restUntil), task.rule() or {})
end

-- For when a shared limit that refused the task may have room sooner than it said.
function M.forgetRefusal()
  meta.sharedUntil, meta.sharedChangedAt = 0, task.now
end

-- Call it when waiting requests have left. The batch that waits for a limit may now be short enough to fit.
function M.noteShrink()
  if meta.sharedUntil > task.now or wake.limitedUntil() then wake.unblock(true) end
  M.forgetRefusal()
end

-- Ends the rest of the task, or of one key. Gives the names of the limits that the task shares.
function M.endThrottle(args)
  if not args.buffer then
    meta.restUntil = 0
    M.forgetRefusal()
  elseif M.throttledUntil(args.buffer) > task.now then
    meterOf(args.buffer).restUntil = nil
    save(args.buffer)
  end
  reconsider(args.buffer)
  return { sharedLimits = not args.buffer and (task.rule() or {}).sharedLimits or {} }
end

-- Overrides the rates of one key, or with none, goes back to those in the code.
function M.setForKey(args)
  if args.rates then
    meta.keyLimitCount = meta.keyLimitCount + call('HSET', keys.keyLimits, args.buffer, args.rates)
  else
    meta.keyLimitCount = meta.keyLimitCount - call('HDEL', keys.keyLimits, args.buffer)
  end
  if meterOf(args.buffer).reservedUntil then
    meterOf(args.buffer).reservedUntil = nil
    save(args.buffer)
  end
  reconsider(args.buffer)
end

return M
