-- The schedules that are saved in Redis, apart from those in code. Each has an entry, which is JSON with `spec`,
-- `firedUpTo` and what `schedule.fire` notes; and apart from that its call, which may be large.
--
-- Only a worker can read a timetable. So a sorted set has the time at which a worker must next look at each schedule,
-- and those that are not due cost nothing.
local bulk = require('bulk')
local format = require('format')
local keys = require('keys')
local rollback = require('rollback')
local schedule = require('schedule')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

local PAGE_COUNT = 200

local function read(name)
  local text = call('HGET', keys.savedSchedules, name)
  return text and cjson.decode(text)
end

local function write(name, entry, looksAt)
  call('HSET', keys.savedSchedules, name, cjson.encode(entry))
  call('ZADD', keys.savedLooks, bulk.digits(looksAt), name)
  -- This is what has the clock's state saved too.
  task.serials(1)
end

-- Saves a schedule, unless it is saved just so already. One whose timetable is the same loses no tick.
function M.save(args)
  local entry, version = read(args.name) or {}, redis.sha1hex(args.spec .. args.call)
  if entry.version == version then return end
  if entry.timetable ~= args.timetable then entry.firedUpTo = task.wall end
  entry.name, entry.version, entry.spec, entry.timetable = args.name, version, args.spec, args.timetable
  call('HSET', keys.savedCalls, args.name, args.call)
  write(args.name, entry, task.now)
  redis.pcall('PUBLISH', args.channel, args.task)
end

function M.has(args)
  return { isSaved = call('HEXISTS', keys.savedSchedules, args.name) == 1 }
end

function M.remove(args)
  call('HDEL', keys.savedCalls, args.name)
  call('ZREM', keys.savedLooks, args.name)
  return { wasSaved = call('HDEL', keys.savedSchedules, args.name) == 1 }
end

-- Gives some of the schedules that a worker must look at now, or else the wait until the first.
function M.due()
  local reply, bytes = { nowMs = task.wall, schedules = {} }, 0
  for _, name in ipairs(call('ZRANGE', keys.savedLooks, '-inf', task.now, 'BYSCORE', 'LIMIT', '0', PAGE_COUNT)) do
    local text = call('HGET', keys.savedCalls, name)
    bulk.addPair(reply.schedules, call('HGET', keys.savedSchedules, name), text)
    bytes = bytes + #text
    if bytes > bulk.MOST_BYTES then break end
  end
  local _, looksAt = bulk.first(keys.savedLooks)
  reply.waitMs = looksAt < format.NEVER and math.max(looksAt - task.now, 0) or nil
  return reply
end

-- Fires schedules, or only moves them on. Of all the workers that saw the same state, only the first acts.
function M.advance(args)
  for _, tick in ipairs(args.ticks) do
    local entry = read(tick.name)
    -- A Redis that has gone back in time has forgotten ticks that workers remember, so none fires until all are heard.
    if entry and entry.version == tick.version and entry.firedUpTo == tick.ifUpToMs then
      if tick.fires and rollback.isRecent() then
        entry.firedUpTo = tick.seenUpToMs
        write(tick.name, entry, task.now)
      else
        if tick.fires then schedule.fire(entry, tick) end
        entry.firedUpTo = tick.firedUpToMs
        write(tick.name, entry, tick.nextAtMs + meta.clockOffset)
      end
    end
  end
  return { isHeld = rollback.isRecent() }
end

-- Reads a page of entries, or the `first` few that are due.
function M.list(args)
  if args.first then
    local names, found = call('ZRANGE', keys.savedLooks, '0', args.first - 1), {}
    for i, entry in ipairs(bulk.read('HMGET', keys.savedSchedules, names)) do
      bulk.addPair(found, names[i], entry)
    end
    return { cursor = '0', schedules = found }
  end
  local cursor, found = unpack(call('HSCAN', keys.savedSchedules, args.cursor, 'COUNT', '500'))
  return { cursor = cursor, schedules = found }
end

return M
