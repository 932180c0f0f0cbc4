-- Counts for charts: a hash for each minute on Redis's clock, with a field for each point and name.
local bulk = require('bulk')
local format = require('format')
local keys = require('keys')
local lanes = require('lanes')
local task = require('task')

local M = {}
local call = redis.call

local MINUTE_MS, KEPT_SECONDS = 60000, '3720'

local counts = {}

local function keyOf(minute)
  return keys.history .. bulk.digits(minute)
end

local function save()
  local key, point = keyOf(task.wall / MINUTE_MS), string.format('%d:', task.wall % MINUTE_MS / format.POINT_MS)
  if call('HSET', key, point .. 'waiting', bulk.digits(lanes.waiting())) == 1 then call('EXPIRE', key, KEPT_SECONDS) end
  for name, count in pairs(counts) do
    call('HINCRBY', key, point .. name, bulk.digits(count))
  end
end

function M.noteBacklog()
  task.onExit(save)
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
