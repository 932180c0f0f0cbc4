-- The outbox carries what must leave a task's keys, such as a result for a Celery caller. A message is added by the
-- script that causes it, and stays until a worker says that it was delivered. So it is delivered at least once, and
-- the other end must make a repeat harmless.
local keys = require('keys')
local task = require('task')

local M = {}
local call = redis.call

local PAGE_COUNT, PAGE_BYTES = 500, 1000000
-- Delivering a page twice does no harm, so another worker need not wait long before it takes over.
local TURN_MS = 2000

-- A message is an id, a tab and a result record.
function M.add(id, record)
  if call('RPUSH', keys.outbox, id .. '\t' .. record) == 1 then redis.pcall('PUBLISH', keys.outboxChannel, '') end
end

local function firstMessages()
  local messages, bytes = {}, 0
  while #messages < PAGE_COUNT and bytes < PAGE_BYTES do
    local message = call('LINDEX', keys.outbox, #messages)
    if not message then break end
    messages[#messages + 1], bytes = message, bytes + #message
  end
  return messages
end

-- Drops the page that was `delivered`, and gives the next. A page's stamp is when it was first read, in microseconds,
-- so a later page has a later stamp.
function M.nextPage(args)
  local stamp, count, holder, turnEnd = unpack(call('HMGET', keys.outboxPage, 'stamp', 'count', 'worker', 'turnEnd'))
  if stamp and stamp == args.delivered then
    call('LTRIM', keys.outbox, count, '-1')
    call('DEL', keys.outboxPage)
    stamp = nil
  end
  if stamp and holder ~= args.worker and tonumber(turnEnd) > task.now then return { waitMs = turnEnd - task.now } end

  local messages = stamp and call('LRANGE', keys.outbox, '0', count - 1) or firstMessages()
  if #messages == 0 then return {} end
  stamp = stamp or string.format('%d', task.micros)
  local turn = { 'stamp', stamp, 'count', #messages, 'worker', args.worker, 'turnEnd', task.now + TURN_MS }
  call('HSET', keys.outboxPage, unpack(turn))
  return { stamp = stamp, messages = messages }
end

return M
