-- Rate limits over a sliding window. A log holds the time of each start, scored by the running total, so the rule is
-- one look-up: a request may start once the one that is `count` places before it started a whole window ago.
local format = require('format')
local keys = require('keys')
local receipts = require('receipts')
local task = require('task')
local wake = require('wake')

local M = {}
local call, meta = redis.call, task.meta

local function total(log)
  return tonumber(call('ZRANGE', log, '-1', '-1', 'WITHSCORES')[2]) or 0
end

local function fitsAt(log, limit, count)
  local place = limit and total(log) + count - limit.count or 0
  local start = place > 0 and call('ZRANGE', log, place, '+inf', 'BYSCORE', 'LIMIT', '0', '1')[1]
  return start and tonumber(start:match('^%d+')) + limit.windowMs + format.RATE_MARGIN_MS or 0
end

local function startsAt(rule, count)
  return math.max(fitsAt(keys.requestStarts, rule.requestLimit, count), fitsAt(keys.batchStarts, rule.batchLimit, 1))
end

-- When the next batch may start, and with how many requests. Where whole batches leave part of the window unused
-- (60 at a time under 100 a second), one short batch takes exactly that part. Any other is full.
function M.allowance(rule, wanted)
  local startAt, count = startsAt(rule, wanted), wanted
  local rest = rule.requestLimit and rule.requestLimit.count % wanted or 0
  if startAt > task.now and rest > 0 then
    local restAt = startsAt(rule, rest)
    if restAt > task.now or fitsAt(keys.requestStarts, rule.requestLimit, rest + 1) > task.now then
      startAt, count = restAt, rest
    end
  end
  return math.max(startAt, meta.reservedUntil), count
end

local function logStart(log, limit, count, name)
  if not limit then return end
  local newTotal = total(log) + count
  call('ZADD', log, newTotal, string.format('%d:%s', task.now, name))
  -- A worker with a lower limit must not trim what one with a higher limit counts on.
  meta.startsKept = math.max(meta.startsKept, limit.count)
  call('ZREMRANGEBYSCORE', log, '-inf', newTotal - meta.startsKept)
  receipts.keepUntil(log, task.now + limit.windowMs + format.RATE_MARGIN_MS)
end

function M.spend(rule, count, name)
  logStart(keys.requestStarts, rule.requestLimit, count, name)
  logStart(keys.batchStarts, rule.batchLimit, 1, name)
end

local function unlogStart(log, start, count, isWhole)
  local score = call('ZSCORE', log, start)
  if not score then return end
  for _, later in ipairs(call('ZRANGE', log, score, '+inf', 'BYSCORE')) do
    call('ZINCRBY', log, -count, later)
  end
  if isWhole then call('ZREM', log, start) end
end

-- Takes back some or all of a start, which is named by its time and its name.
local function unspend(start, count, isWhole)
  unlogStart(keys.requestStarts, start, count, isWhole)
  if isWhole then unlogStart(keys.batchStarts, start, 1, true) end
end

-- Counts one more call of a handler, or one that starts too long after its take, which it then `replaces`. If the call
-- does not fit yet, it gives the wait instead.
function M.pace(args)
  local rule = cjson.decode(args.rule)
  if args.replaces then unspend(args.replaces, args.count, true) end
  local startAt = startsAt(rule, args.count)
  if startAt <= task.now then
    M.spend(rule, args.count, string.format('%d', task.serials(1)))
    return { waitMs = 0 }
  end
  -- Takes keep out of the way, or a backlog would always get there first.
  meta.reservedUntil = math.max(meta.reservedUntil, startAt + format.RATE_MARGIN_MS)
  return { waitMs = startAt - task.now }
end

-- Gives back what a take spent on requests that did not run.
function M.refund(args)
  unspend(args.start, args.count, args.isWhole)
  wake.unblock(true)
end

return M
