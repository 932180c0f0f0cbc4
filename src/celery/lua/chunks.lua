-- These run on Celery's broker, and move its messages aside a chunk at a time. celery/hand-over.ts has the steps.
local M = {}
local call = redis.call

local CHUNK_COUNT, CHUNK_BYTES = 1000, 1000000
-- A message past this would stall the link, and could not be stored as a dead letter either.
local MOST_MESSAGE_BYTES = 32 * 1024 * 1024
-- Two workers may safely deliver one chunk, so the turn only saves work, and can be short.
local TURN_MS = 1000

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function readState(args)
  local id, stagedId, holder, turnEnd, lastPermit =
    unpack(call('HMGET', args.state, 'chunk', 'staged', 'worker', 'turnEnd', 'lastPermit'))
  return { id = id, stagedId = stagedId, holder = holder, turnEnd = tonumber(turnEnd), lastPermit = lastPermit }
end

local function holdTurn(args, state)
  local permit = math.max(args.permitMs, tonumber(state.lastPermit) or 0)
  call('HSET', args.state, 'chunk', state.id, 'worker', args.worker, 'turnEnd', now + TURN_MS, 'lastPermit', permit)
end

-- Leaves a note in the place of the message. Celery writes the task and the id after the body.
local function setAside(args, message, chunk)
  local tail = message:sub(-50000)
  local headers = { task = tail:match('"task": ?"([^"]*)"'), id = tail:match('"correlation_id": ?"([^"]*)"') }
  local note = cjson.encode({ headers = headers, keptIn = args.oversized })
  call('LMOVE', chunk, args.oversized, 'RIGHT', 'LEFT')
  call('RPUSH', chunk, note)
  return note
end

-- Gives an id, the messages, and whether more may be waiting; or nothing, for an empty queue.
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
  -- With the time in the id, a late copy of this call cannot give a new chunk the marks of an old one.
  if #messages > 0 then return args.random .. '-' .. clock[1] .. clock[2], messages, args.lists[at] ~= nil end
end

-- Acts on a worker's report, and gives it the chunk that is under way, or else the next.
function M.nextTurn(args)
  local state = readState(args)
  if call('HGET', args.state, 'spent') == args.retired then
    call('HDEL', args.state, 'spent', 'spentTasks', 'spentPermit')
  end
  if state.id == args.finished then
    call('DEL', args.current)
    call('HDEL', args.state, 'chunk', 'worker', 'turnEnd', 'lastPermit')
    call('HSET', args.state, 'spent', state.id, 'spentTasks', args.finishedTasks, 'spentPermit', state.lastPermit)
    state.id, state.lastPermit = nil, nil
  end
  -- A turn that ends further off than its length was given before the clock stepped back.
  local waitMs = state.id and state.holder ~= args.worker and state.turnEnd - now or 0
  if waitMs > 0 and waitMs <= TURN_MS then return { waitMs = waitMs } end

  local spentId, tasks, lastPermit = unpack(call('HMGET', args.state, 'spent', 'spentTasks', 'spentPermit'))
  local reply = { waitMs = 0, spent = spentId and { id = spentId, tasks = tasks, lastPermitMs = tonumber(lastPermit) } }
  if not args.permitMs then return reply end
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

-- Takes the chunk that is to follow the one under way.
function M.stage(args)
  local state = readState(args)
  if state.id ~= args.after or state.stagedId then return {} end
  local id, messages = takeInto(args, args.staged)
  if id then call('HSET', args.state, 'staged', id) end
  return { chunk = id and { id = id, messages = messages } }
end

-- Extends a worker's turn and its permit.
function M.renew(args)
  local state = readState(args)
  if state.id == args.chunk then holdTurn(args, state) end
  return { isUnderWay = state.id == args.chunk }
end

-- Gives the first of some keys that is a list.
function M.findList(args)
  if call('EXISTS', unpack(args.lists)) == 0 then return {} end
  for _, key in ipairs(args.lists) do
    local length = redis.pcall('LLEN', key)
    if type(length) == 'number' and length > 0 then return { name = key } end
  end
  return {}
end

return M
