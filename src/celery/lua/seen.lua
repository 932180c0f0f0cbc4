-- The fingerprints of messages that RabbitMQ may deliver again. Each starts with `r` if RabbitMQ marked the message as
-- redelivered, and with `n` if not.
--
-- `celerySeen` gives a letter and the last chunk for each fingerprint. The letter is `r` until its unmarked copy has
-- come, which a frozen worker may still hold. `celerySeenIn` lists the fingerprints of one chunk, and `celerySeenEnds`
-- says when each chunk's may go.
local bulk = require('bulk')
local keys = require('keys')
local task = require('task')

local M = {}
local call = redis.call

-- For a chunk that nobody retires, since its worker or its connection was lost.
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

-- Notes the fingerprints of a run, and gives the set of positions at which the task has the message already. A message
-- is unmarked only once, so two unmarked ones that look alike are two calls.
function M.note(chunk, fingerprints)
  local letters, list, values, isRepeat = {}, {}, {}, {}
  for letter, fingerprint in fingerprints:gmatch('([nr])(%S+)') do
    letters[#list + 1], list[#list + 1] = letter, fingerprint
  end
  local entryFor = { n = 'n' .. chunk, r = 'r' .. chunk }
  for i, entry in ipairs(bulk.read('HMGET', keys.celerySeen, list)) do
    local known = entry and entry:sub(1, 1)
    if known and (letters[i] == 'r' or known == 'r') then isRepeat[i] = true end
    values[2 * i - 1], values[2 * i] = list[i], entryFor[known == 'n' and 'n' or letters[i]]
  end
  bulk.write('HSET', keys.celerySeen, values)
  call('RPUSH', keys.celerySeenIn .. chunk, fingerprints)
  call('ZADD', keys.celerySeenEnds, 'NX', bulk.digits(task.now + KEPT_MS), chunk)
  return isRepeat
end

-- Nothing else sweeps, so no fingerprint goes while RabbitMQ or all workers are down.
function M.retire(args)
  for _, chunk in ipairs(args.chunks) do
    call('ZADD', keys.celerySeenEnds, bulk.digits(task.now + args.inMs), chunk)
  end
  sweep(2 * #args.chunks)
end

return M
