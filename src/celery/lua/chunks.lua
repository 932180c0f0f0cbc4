-- These run on Celery's broker, and move its messages aside a chunk at a time. celery/hand-over.ts has the steps.
--
-- Each queue has a hash, `state`, about three chunks:
--
--   the current one  `chunk` is its id. `worker` delivers it until `turnEnd`, and then any worker may take over.
--                    `lastPermit` is the latest deadline that any worker was given for it.
--   the next one     `staged` is its id, if it has been moved aside already.
--   the last one     `spent`, `spentTasks` and `spentPermit` describe it until its marks have been retired.
local M = {}
local call = redis.call

local CHUNK_COUNT, CHUNK_BYTES = 1000, 1000000
-- A larger message would stall the connection, and could not be stored as a dead letter either.
local MOST_MESSAGE_BYTES = 32 * 1024 * 1024
-- Two workers may safely deliver one chunk, so a turn only avoids wasted work, and can be short.
local TURN_MS = 1000

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function readState(args)
  local id, stagedId, holder, turnEnd, lastDeadline =
    unpack(call('HMGET', args.state, 'chunk', 'staged', 'worker', 'turnEnd', 'lastPermit'))
  return { id = id, stagedId = stagedId, holder = holder, turnEnd = tonumber(turnEnd), lastDeadline = lastDeadline }
end

local function holdTurn(args, state)
  local deadline = math.max(args.deadlineMs, tonumber(state.lastDeadline) or 0)
  call('HSET', args.state, 'chunk', state.id, 'worker', args.worker, 'turnEnd', now + TURN_MS, 'lastPermit', deadline)
end

-- Moves an oversized message to a list of its own, and puts a small note in its place in the chunk. Only the end of the
-- message is searched, since Celery writes the task and the id after the body.
local function setAside(args, message, chunk)
  local tail = message:sub(-50000)
  local headers = { task = tail:match('"task": ?"([^"]*)"'), id = tail:match('"correlation_id": ?"([^"]*)"') }
  local note = cjson.encode({ headers = headers, keptIn = args.oversized })
  call('LMOVE', chunk, args.oversized, 'RIGHT', 'LEFT')
  call('RPUSH', chunk, note)
  return note
end

-- Moves messages from the queue into the list `chunk`. Gives a new id, the messages, and whether more may be waiting.
-- Gives nothing if the queue is empty.
local function takeInto(args, chunk)
  local messages, bytes, at = {}, 0, 1
  while args.lists[at] and #messages < CHUNK_COUNT and bytes < CHUNK_BYTES do
    local message = call('LMOVE', args.lists[at], chunk, 'RIGHT', 'RIGHT')
    if message then
      bytes = bytes + #message
      messages[#messages + 1] = #message > MOST_MESSAGE_BYTES and setAside(args, message, chunk) or message
    else
      at = at + 1
    end
  end
  -- The id includes the time. Otherwise a late copy of this call would reuse an old chunk's id, and the new chunk
  -- would look as if it had been delivered.
  if #messages > 0 then return args.random .. '-' .. clock[1] .. clock[2], messages, args.lists[at] ~= nil end
end

-- Records what a worker has finished and retired. Then gives it the current chunk, or a new one if there is none.
function M.nextTurn(args)
  local state = readState(args)
  if call('HGET', args.state, 'spent') == args.retired then
    call('HDEL', args.state, 'spent', 'spentTasks', 'spentPermit')
  end
  if state.id == args.finished then
    call('DEL', args.current)
    call('HDEL', args.state, 'chunk', 'worker', 'turnEnd', 'lastPermit')
    call('HSET', args.state, 'spent', state.id, 'spentTasks', args.finishedTasks, 'spentPermit', state.lastDeadline)
    state.id, state.lastDeadline = nil, nil
  end
  -- If the turn ends more than TURN_MS from now, the clock has stepped back, and the turn is not waited for.
  local waitMs = state.id and state.holder ~= args.worker and state.turnEnd - now or 0
  if waitMs > 0 and waitMs <= TURN_MS then return { waitMs = waitMs } end

  local spentId, tasks, lastDeadline = unpack(call('HMGET', args.state, 'spent', 'spentTasks', 'spentPermit'))
  local reply =
    { waitMs = 0, spent = spentId and { id = spentId, tasks = tasks, lastDeadlineMs = tonumber(lastDeadline) } }
  if not args.deadlineMs then return reply end
  if not state.id and state.stagedId then
    state.id = state.stagedId
    call('RENAME', args.staged, args.current)
    call('HDEL', args.state, 'staged')
  end
  local messages, hasMore = {}, true
  if not state.id then
    state.id, messages, hasMore = takeInto(args, args.current)
    if not state.id then return reply end
  elseif state.id ~= args.inHand then
    messages = call('LRANGE', args.current, '0', '-1')
  end
  holdTurn(args, state)
  reply.chunk, reply.hasMore = { id = state.id, messages = messages }, hasMore
  return reply
end

-- Moves the next chunk aside while the current one is being delivered.
function M.stage(args)
  local state = readState(args)
  if state.id ~= args.after or state.stagedId then return {} end
  local id, messages = takeInto(args, args.staged)
  if id then call('HSET', args.state, 'staged', id) end
  return { chunk = id and { id = id, messages = messages } }
end

-- Extends a worker's turn and its deadline.
function M.renew(args)
  local state = readState(args)
  if state.id == args.chunk then holdTurn(args, state) end
  return { isUnderWay = state.id == args.chunk }
end

-- Gives the first of these keys that holds a list.
function M.findList(args)
  if call('EXISTS', unpack(args.lists)) == 0 then return {} end
  for _, key in ipairs(args.lists) do
    local length = redis.pcall('LLEN', key)
    if type(length) == 'number' and length > 0 then return { name = key } end
  end
  return {}
end

return M
