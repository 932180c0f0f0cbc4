-- The outbox carries what must leave a task's keys: the results for Celery's callers, and the callbacks of campaigns.
-- Each has a list, since not every worker can reach Celery. A message is added by the script that causes it, and stays
-- until someone says that it was delivered. So it is delivered at least once, and the other end must make a repeat
-- harmless.
local bulk = require('bulk')
local format = require('format')
local keys = require('keys')
local line = require('line')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

local PAGE_COUNT, PAGE_BYTES = 500, 1000000
-- A message's size is known only once it is read, so few are read at a time.
local READ_COUNT = 10
-- Delivering a page twice does no harm, so another worker need not wait long before it takes over.
local TURN_MS = 2000

-- A message is the id that the caller knows, a tab and a result record. If the request is relayed whole, a newline and
-- its line follow.
local function toMessage(text, record)
  local id, flags = line.header(text)
  local message = (line.has(flags, format.RENAMED) and id:match('^(.*)#') or id) .. '\t' .. record
  return line.has(flags, format.RELAYED_WHOLE) and message .. '\n' .. text or message
end

function M.add(text, record)
  if call('RPUSH', keys.outbox, toMessage(text, record)) == 1 then redis.pcall('PUBLISH', keys.outboxChannel, '') end
end

-- Takes a line and a value for each success, and the start of their records.
function M.addAll(successes, head)
  local messages = {}
  for i, success in ipairs(successes) do
    messages[i] = toMessage(success[1], head .. success[2])
  end
  if call('EXISTS', keys.outbox) == 0 then redis.pcall('PUBLISH', keys.outboxChannel, '') end
  bulk.write('RPUSH', keys.outbox, messages)
end

-- A message is a serial, the campaign as it ended, and its `onEnd`, separated by tabs.
function M.addCallback(message)
  call('RPUSH', keys.callbacks, message)
  meta.hasCallbacks = 1
end

local function firstMessages(list)
  local messages, bytes = {}, 0
  repeat
    local step = call('LRANGE', list, #messages, #messages + READ_COUNT - 1)
    for _, message in ipairs(step) do
      messages[#messages + 1], bytes = message, bytes + #message
      if bytes >= PAGE_BYTES then return messages end
    end
  until #step < READ_COUNT or #messages >= PAGE_COUNT
  return messages
end

-- Drops the page that was `delivered`, and gives the next. A page's stamp is when it was first read, in microseconds,
-- so a later page has a later stamp.
function M.nextPage(args)
  local list, page = keys.outbox, keys.outboxPage
  if args.ofCallbacks then
    list, page = keys.callbacks, keys.callbacksPage
  end
  local stamp, count, holder, turnEnd = unpack(call('HMGET', page, 'stamp', 'count', 'worker', 'turnEnd'))
  if stamp and stamp == args.delivered then
    call('LTRIM', list, count, '-1')
    call('DEL', page)
    stamp = nil
  end
  if stamp and holder ~= args.worker and tonumber(turnEnd) > task.now then return { waitMs = turnEnd - task.now } end

  local messages = stamp and call('LRANGE', list, '0', count - 1) or firstMessages(list)
  if args.ofCallbacks then meta.hasCallbacks = math.min(#messages, 1) end
  if #messages == 0 then return {} end
  -- Reading a page again does not lengthen the turn, or a worker that cannot deliver it would keep it for ever.
  if stamp and holder == args.worker then return { stamp = stamp, messages = messages } end
  stamp = stamp or string.format('%d', task.micros)
  local turn = { 'stamp', stamp, 'count', #messages, 'worker', args.worker, 'turnEnd', task.now + TURN_MS }
  call('HSET', page, unpack(turn))
  return { stamp = stamp, messages = messages }
end

return M
