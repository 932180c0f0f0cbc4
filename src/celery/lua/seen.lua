-- Recognises the messages that RabbitMQ delivers a second time, by their fingerprints. A worker sends each fingerprint
-- with a letter in front: `r` if RabbitMQ flagged the message as redelivered, and `n` if not.
--
--   celerySeen      for each fingerprint, the letter with which it first came, and the chunk in which it last came
--   celerySeenIn    the fingerprints of one chunk
--   celerySeenEnds  when each chunk's fingerprints may be deleted
local bulk = require('bulk')
local keys = require('keys')
local task = require('task')

local M = {}
local call = redis.call

-- How long the fingerprints of a chunk stay if nobody retires it, because its worker or its connection was lost.
local KEPT_MS = 7 * 86400000

local function sweep(count)
  local chunks = call('ZRANGE', keys.celerySeenEnds, '-inf', task.now, 'BYSCORE', 'LIMIT', '0', count)
  for _, chunk in ipairs(chunks) do
    local list, own = {}, {}
    for fingerprint in table.concat(call('LRANGE', keys.celerySeenIn .. chunk, '0', '-1'), ' '):gmatch('[nr](%S+)') do
      list[#list + 1] = fingerprint
    end
    -- A fingerprint that came again belongs to the later chunk.
    for i, entry in ipairs(bulk.read('HMGET', keys.celerySeen, list)) do
      if entry and entry:sub(2) == chunk then own[#own + 1] = list[i] end
    end
    bulk.write('HDEL', keys.celerySeen, own)
    call('UNLINK', keys.celerySeenIn .. chunk, keys.celeryChunk .. chunk)
  end
  bulk.write('ZREM', keys.celerySeenEnds, chunks)
end

-- Looks up the fingerprints of a run. Gives the set of positions whose messages the task has already, how many
-- messages it could decide on and has recorded, and the fingerprint at which it stopped, if any.
--
-- Where a fingerprint is known, the letters decide:
--
--   first   now
--   any     r    a repeat
--   n       n    a second call, since each message is delivered only once without the flag
--   r       n    a second call, or else the first delivery, from a worker that froze and has lost its channel
--
-- The run stops before a message of the last kind. Its worker then checks that its channel is still open, which proves
-- that RabbitMQ has not redelivered this message, and sends it again with its fingerprint in `checked`.
function M.note(chunk, fingerprints, checked)
  local letters, list, values, isRepeat = {}, {}, {}, {}
  for letter, fingerprint in fingerprints:gmatch('([nr])(%S+)') do
    letters[#list + 1], list[#list + 1] = letter, fingerprint
  end
  local entryFor = { n = 'n' .. chunk, r = 'r' .. chunk }
  for i, entry in ipairs(bulk.read('HMGET', keys.celerySeen, list)) do
    local first, now = entry and entry:sub(1, 1), letters[i]
    if first == 'r' and now == 'n' and not checked:find(list[i], 1, true) then break end
    if first and now == 'r' then isRepeat[i] = true end
    values[2 * i - 1], values[2 * i] = list[i], entryFor[first or now]
  end
  bulk.write('HSET', keys.celerySeen, values)
  call('RPUSH', keys.celerySeenIn .. chunk, fingerprints)
  call('ZADD', keys.celerySeenEnds, 'NX', bulk.digits(task.now + KEPT_MS), chunk)
  return isRepeat, #values / 2, list[#values / 2 + 1]
end

-- Sets when the fingerprints of these chunks may be deleted, and deletes some older ones. Nothing else deletes them, so
-- none is lost while RabbitMQ or all workers are down.
function M.retire(args)
  for _, chunk in ipairs(args.chunks) do
    call('ZADD', keys.celerySeenEnds, bulk.digits(task.now + args.inMs), chunk)
  end
  sweep(2 * #args.chunks)
end

return M
