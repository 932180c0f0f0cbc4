-- The schedules that are in workers' code, on Redis's clock. Each is JSON in a hash:
--
--     firedUpTo, firedAt     every tick up to this time has fired; when the last did
--     lastId                 the request of that tick
--     skipped, skippedAt     how many ticks were dropped because that request had not ended; when the last was
--     spec, seenAt           the timetable and action of the worker that looked last, which are only compared; and when
--     specs                  for each spec that workers follow now: `from` when its ticks count, and `until` when it is
--                            followed
--     watchedUntil           the latest of those
--     retiredAt              when it was found that no worker has it
local admit = require('admit')
local format = require('format')
local ids = require('ids')
local keys = require('keys')
local line = require('line')
local rollback = require('rollback')
local select = require('select')
local task = require('task')
local wake = require('wake')

local M = {}
local call, meta = redis.call, task.meta

-- A retired schedule is kept this long, in case it belongs to other workers that are only slow to come back.
local RETIRED_MS = 86400000

-- Notes that a worker follows a spec, and gives the time up to which it owes no tick. A new timetable owes none for the
-- time in which only others were followed. Two that are followed together, as in a deploy, both have all their ticks.
local function follow(entry, spec, leaseMs)
  local specs = { [spec] = { from = entry.spec == spec and 0 or entry.seenAt } }
  for other, followed in pairs(entry.specs or {}) do
    if followed['until'] >= task.wall or (other == spec and entry.spec == spec) then specs[other] = followed end
  end
  specs[spec].from, specs[spec]['until'] = math.min(specs[spec].from, task.wall), task.wall + leaseMs
  entry.specs, entry.spec, entry.seenAt = specs, spec, task.wall
  entry.watchedUntil, entry.retiredAt = task.wall + leaseMs, nil
  return specs[spec].from
end

-- Does what one tick does: it adds its `line`, or with none, flushes. One that `skips` does nothing while the request
-- of the last has not ended.
function M.fire(entry, tick)
  if tick.skips and entry.lastId and ids.find(entry.lastId) then
    entry.skipped, entry.skippedAt = (entry.skipped or 0) + 1, task.wall
    meta.skippedTicks = meta.skippedTicks + 1
    return
  end
  entry.firedAt = task.wall
  if tick.line then
    entry.lastId = line.header(tick.line)
    admit.run({ count = 1, lines = tick.line, rank = tick.rank }, format.NEVER)
  else
    select.flush()
    wake.announce(task.now)
  end
end

-- Shows that a worker follows a schedule, fires it if asked to, and says where it stands.
function M.tick(args)
  local text = call('HGET', keys.schedules, args.name)
  local entry = text and cjson.decode(text) or { spec = args.spec, firedUpTo = task.wall }
  -- A Redis that has gone back in time has forgotten ticks that workers remember, so none fires until all are heard.
  if args.seenUpToMs <= task.wall then entry.firedUpTo = math.max(entry.firedUpTo, args.seenUpToMs) end
  local firedUpTo = math.max(entry.firedUpTo, follow(entry, args.spec, args.leaseMs))

  -- Of all the workers that saw the same state, only the first acts. So does only the first copy of its call.
  local acts = args.ifUpToMs == firedUpTo and not rollback.isRecent()
  local fires = acts and not args.rewinds and task.wall > firedUpTo
  if fires or (acts and args.rewinds) then
    firedUpTo, entry.firedUpTo = task.wall, task.wall
  end
  if fires then M.fire(entry, args) end
  call('HSET', keys.schedules, args.name, cjson.encode(entry))
  return { nowMs = task.wall, firedUpToMs = firedUpTo, isNew = not text }
end

-- Gives the schedules that are not retired.
function M.list(args)
  local isInCode, listed = {}, {}
  for _, name in ipairs(args.inCode) do
    isInCode[name] = true
  end
  local fields = call('HGETALL', keys.schedules)
  for i = 1, #fields, 2 do
    local name, entry = fields[i], cjson.decode(fields[i + 1])
    if args.sweeps and not isInCode[name] and entry.watchedUntil < task.wall then
      entry.retiredAt = entry.retiredAt or task.wall
      if task.wall - entry.retiredAt > RETIRED_MS then
        call('HDEL', keys.schedules, name)
      else
        call('HSET', keys.schedules, name, cjson.encode(entry))
      end
    end
    local followed = entry.specs and entry.specs[entry.spec]
    entry.name, entry.firedUpTo = name, math.max(entry.firedUpTo, followed and followed.from or 0)
    listed[#listed + 1] = not entry.retiredAt and cjson.encode(entry) or nil
  end
  return { schedules = listed }
end

return M
