-- Counts for charts: a hash for each minute on Redis's clock, with a field for each point and name.
local backlog = require('backlog')
local bulk = require('bulk')
local format = require('format')
local keys = require('keys')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

local MINUTE_MS, KEPT_SECONDS = 60000, '3720'

local counts = {}

local function keyOf(minute)
  return keys.history .. bulk.digits(minute)
end

-- The key of the current point, and the start of its fields.
local function place()
  return keyOf(task.wall / MINUTE_MS), string.format('%d:', task.wall % MINUTE_MS / format.POINT_MS)
end

-- A point keeps the largest backlog that it was told of. `meta` has a copy, so most calls need no command.
local function raisePeak(waiting)
  local number = math.floor(task.wall / format.POINT_MS)
  if number == meta.peakPoint and waiting <= meta.peak then return end
  meta.peakPoint, meta.peak = number, waiting
  local key, point = place()
  if call('HSET', key, point .. 'waiting', bulk.digits(waiting)) == 1 then call('EXPIRE', key, KEPT_SECONDS) end
end

local function save()
  raisePeak(backlog.waiting())
  local key, point = place()
  for name, count in pairs(counts) do
    if call('HINCRBY', key, point .. name, bulk.digits(count)) == count then call('EXPIRE', key, KEPT_SECONDS) end
  end
end

-- A backlog is at its peak just before it falls. So call this before requests leave it in bulk.
function M.noteBacklog()
  local waiting = backlog.waiting()
  if waiting > 0 then raisePeak(waiting) end
end

function M.add(name, count)
  if count == 0 then return end
  counts[name] = (counts[name] or 0) + count
  task.onExit(save)
end

function M.read(args)
  local minutes, current = {}, math.floor(task.wall / MINUTE_MS)
  for minute = current - args.minutes, current do
    minutes[#minutes + 1] = call('HGETALL', keyOf(minute))
  end
  return { nowMs = task.wall, minutes = minutes }
end

return M
