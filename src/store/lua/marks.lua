-- What a flush or a purge of one key leaves for that key's requests which are not partitioned yet, or are delayed. Only
-- a worker can tell which those are, so the mark is applied as they reach the key. A field is a kind and a buffer:
--
--     flush    what was ready by this time is due
--     purge    what has this serial or a lower one is purged
--     purged   how many have been, that the caller has not counted yet
local bulk = require('bulk')
local keys = require('keys')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

-- A purge waits this long at most for the requests that are being partitioned, in order to count them.
M.COUNTED_MS = 15000

function M.get(kind, bufferName)
  return meta.hasMarks == 1 and tonumber(call('HGET', keys.marks, kind .. bufferName)) or 0
end

function M.set(kind, bufferName, value)
  local readyBy = kind == 'purge' and math.max(task.now, meta.latestDueAt) or task.now
  call('HSET', keys.marks, kind .. bufferName, bulk.digits(value))
  call('ZADD', keys.markEnds, 'GT', bulk.digits(readyBy + (kind == 'flush' and 0 or M.COUNTED_MS)), kind .. bufferName)
  meta.hasMarks = 1
end

-- Gives how many requests a key's mark has purged since this was last asked.
function M.takeCount(bufferName)
  local count = M.get('purged', bufferName)
  if count > 0 then M.set('purged', bufferName, 0) end
  return count
end

-- Drops some marks once every request that they could be about has ended, and gives true if there may be more.
function M.sweep(endedBefore, count)
  if meta.hasMarks == 0 then return false end
  local fields = call('ZRANGE', keys.markEnds, '-inf', '(' .. bulk.digits(endedBefore), 'BYSCORE', 'LIMIT', '0', count)
  bulk.write('HDEL', keys.marks, fields)
  bulk.write('ZREM', keys.markEnds, fields)
  meta.hasMarks = call('EXISTS', keys.marks)
  return #fields == count
end

return M
