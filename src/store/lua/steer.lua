-- What operators do to a task. Each call is one step that leaves every request either as it was or dealt with, so a
-- long job is safe to interrupt.
local admit = require('admit')
local bulk = require('bulk')
local finish = require('finish')
local format = require('format')
local ids = require('ids')
local keys = require('keys')
local lane = require('lane')
local letters = require('letters')
local line = require('line')
local parked = require('parked')
local receipts = require('receipts')
local results = require('results')
local select = require('select')
local stream = require('stream')
local takes = require('takes')
local task = require('task')
local wake = require('wake')

local M = {}
local call, meta = redis.call, task.meta

local PURGE_COUNT, CLEAR_COUNT = 1000, 250
local PURGE_CONSUMER = 'purge'

-- Flushes, pauses or resumes.
function M.set(args)
  if args.action == 'flush' then
    select.flush()
    wake.announce(task.now)
  else
    select.setPaused(args.action == 'pause')
    wake.restart()
  end
end

-- Takes the request at a place away from whatever holds it, unless that is a handler.
local function withdraw(id, place)
  if lane.holds(place) then return lane.remove(place) end
  for _, request in ipairs(takes.beingPartitioned(id)) do
    if request.serial == place.serial then
      takes.withdraw({ request })
      return request
    end
  end
end

function M.revoke(args)
  local place = ids.find(args.id)
  if not place then
    local _, code = results.read(args.id)
    return { isRevoked = code == 'X' }
  end
  local request = withdraw(args.id, place)
  if request then
    finish.request(request, finish.revoked(), args.resultMs)
  else
    -- Too late for this run, but not for a retry.
    call('HSET', keys.noRetry, bulk.digits(place.serial), args.id)
  end
  return { isRevoked = request ~= nil }
end

function M.forget(args)
  results.delete(args.id)
end

local function takeFromStream(beganAt, lastSerial)
  local out, cursor = {}, stream.open(PURGE_CONSUMER, PURGE_COUNT)
  stream.take(cursor, out, PURGE_COUNT, bulk.MOST_BYTES, true, beganAt, lastSerial + 1)
  stream.close(cursor)
  stream.forgetConsumer(PURGE_CONSUMER)
  return takes.requestsIn(out)
end

local function takeFromPartition(lastSerial)
  local requests = {}
  for _, request in ipairs(takes.beingPartitioned()) do
    requests[#requests + 1] = request.serial <= lastSerial and #requests < PURGE_COUNT and request or nil
  end
  takes.withdraw(requests)
  return requests
end

-- Also gives the position to go on from, unless it has reached the end.
local function takeFromParked(position, lastSerial)
  local requests, count, room = {}, PURGE_COUNT, bulk.MOST_BYTES
  while count > 0 and room > 0 do
    local page = parked.page(position, nil, count, room)
    if #page == 0 then return requests, nil end
    for _, member in ipairs(page) do
      local request = parked.parseWhole(member)
      position, count, room =
        parked.position(request.lane, request.readyAt, request.serial + 1), count - 1, room - #member
      if request.serial <= lastSerial then
        lane.removeParked(request)
        requests[#requests + 1] = request
      end
    end
  end
  return requests, position
end

-- The cursor has the time and the last serial when the purge began, which keep later requests out of it, and a
-- position. The purge follows the way that requests flow, so none slips past it: the stream, the main lane, and then
-- the keys.
local function purgeStep(args)
  local beganAt, lastSerial, position = task.now, meta.lastSerial, format.MAIN_LANE
  if args.cursor then
    beganAt, lastSerial, position = args.cursor:match('^(%d+) (%d+) (.*)')
    beganAt, lastSerial = tonumber(beganAt), tonumber(lastSerial)
  end
  local requests = takeFromStream(beganAt, lastSerial)
  if #requests == 0 then requests = takeFromPartition(lastSerial) end
  if #requests == 0 then
    requests, position = takeFromParked(position, lastSerial)
  end

  local ignoreResult = (args.rule or task.rule() or {}).ignoreResult
  for _, request in ipairs(requests) do
    finish.purge(request, ignoreResult, args.resultMs)
  end
  return { count = #requests, cursor = position and string.format('%d %d ', beganAt, lastSerial) .. position }
end

-- Ends some of the requests that were waiting or delayed when the purge began.
function M.purge(args)
  if meta.era == 0 then return { count = 0 } end
  return receipts.once(args, purgeStep)
end

local function clear(letter, args, reply)
  if not args.replays then
    letters.remove(letter)
  elseif letter.isSuperseded or (letter.mayHaveRun and not args.includeMayHaveRun) or ids.find(letter.id) then
    reply.skipped = reply.skipped + 1
    return
  else
    finish.undo(letter)
    admit.run({ count = 1, lines = line.replayed(letter.line), isKnown = true }, format.NEVER)
  end
  reply.cleared = reply.cleared + 1
end

-- The cursor has the last letter that was looked at, and the last serial when the job began, so that a request which
-- fails again is not replayed again.
local function clearStep(args)
  local reply, bytes = { cleared = 0, skipped = 0, seen = 0 }, 0
  local after, lastSerial = (args.cursor or string.format('0 %d', meta.lastSerial)):match('(%d+) (%d+)')
  after, lastSerial = tonumber(after), tonumber(lastSerial)
  while reply.seen < CLEAR_COUNT and bytes < bulk.MOST_BYTES do
    local letter
    if #args.ids > 0 then
      if reply.seen == #args.ids then break end
      letter = letters.named(args.ids[reply.seen + 1])
    else
      letter = letters.after(after, args.group)
      if not letter or letter.serial > lastSerial then return reply end
    end
    if letter and letter.serial <= lastSerial then
      clear(letter, args, reply)
      after, bytes = letter.serial, bytes + #letter.line
    end
    reply.seen = reply.seen + 1
  end
  reply.cursor = string.format('%d %d', after, lastSerial)
  return reply
end

-- Replays or removes some dead letters, oldest first.
function M.clearDead(args)
  if meta.era == 0 then return { cleared = 0, skipped = 0, seen = 0 } end
  return receipts.once(args, clearStep)
end

return M
