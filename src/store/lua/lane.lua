-- Lanes are where requests wait, each in order of readiness: by the time that they became ready, then by serial.
--
-- The main lane is the stream, merged with its parked requests. The delayed ones among those are simply its future:
-- they never move, and are counted as ready once they are due. The lane of a key has only parked requests.
local bulk = require('bulk')
local format = require('format')
local ids = require('ids')
local keyed = require('keyed')
local keys = require('keys')
local line = require('line')
local parked = require('parked')
local stream = require('stream')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

local MAIN = format.MAIN_LANE
-- The most delayed requests that one script counts as ready.
local CATCH_UP_COUNT = 5000

local function isCounted(request)
  return request.readyAt < meta.nextDueAt or (request.readyAt == meta.nextDueAt and request.serial < meta.nextDueSerial)
end

local function firstUncounted()
  return parked.position(MAIN, meta.nextDueAt, meta.nextDueSerial)
end

local function countAsReady(request)
  meta.due, meta.dueBytes = meta.due + 1, meta.dueBytes + request.size
  parked.noteAge(request)
end

local function addToMain(request)
  if not isCounted(request) then return end
  if request.readyAt <= task.now then return countAsReady(request) end
  meta.nextDueAt, meta.nextDueSerial = request.readyAt, request.serial
end

-- Parks members in their lanes. Each of `runs` is the name of a lane, how many of the members are for it, and the age
-- of the oldest of those.
function M.push(runs, members)
  local names, places, at, match, sub = {}, {}, 0, string.match, string.sub
  for _, run in ipairs(runs) do
    names[#names + 1] = run[1] ~= MAIN and run[1] or nil
  end
  keyed.load(names)
  for _, run in ipairs(runs) do
    local name, bytes = run[1], 0
    local length = parked.positionLength(name)
    for i = at + 1, at + run[2] do
      local member = members[i]
      local id, idAt = match(member, '\n([^\t]*)()', length + 1)
      idAt = idAt - #id
      places[2 * i - 1], places[2 * i], bytes = id, sub(member, 1, length), bytes + #member - idAt + 2
      if name == MAIN then
        addToMain(parked.parse(member))
      elseif idAt > length + 2 then
        parked.noteAge(parked.parse(member))
      end
    end
    if name ~= MAIN then keyed.change(keyed.get(name), run[2], bytes, run[3]) end
    at = at + run[2]
  end
  parked.add(members)
  ids.place(places)
end

-- The same for requests that are tables, as `parked.member` takes them, and all for one lane.
function M.park(name, requests)
  local members, age = {}, format.NEVER
  for i, request in ipairs(requests) do
    request.lane = name
    members[i], age = parked.member(request), math.min(age, request.age or request.readyAt)
  end
  if #members > 0 then M.push({ { name, #members, age } }, members) end
end

function M.removeParked(request)
  parked.remove(request)
  if request.lane ~= MAIN then
    parked.forgetAge(request)
    keyed.change(keyed.get(request.lane), -1, -request.size)
  elseif isCounted(request) then
    parked.forgetAge(request)
    meta.due, meta.dueBytes = meta.due - 1, meta.dueBytes - request.size
  end
  task.onExit(parked.resetIfEmpty)
end

-- Whether a request, at a place that `ids.find` gave, is still in its lane. If not, it is in a take.
function M.holds(place)
  if place.position then return parked.has(place.position) end
  return place.serial >= meta.head
end

-- Takes one request out of its lane, and gives it. A stream entry cannot change, so its other requests are parked,
-- where their times and serials keep them in order.
function M.remove(place)
  if place.position then
    local request = parked.parseWhole(parked.at(place.position))
    M.removeParked(request)
    return request
  end
  local removed, others = nil, {}
  for _, request in ipairs(stream.removeEntry(place.serial)) do
    if request.serial == place.serial then
      removed = request
    else
      others[#others + 1] = request
      ids.drop((line.header(request.line)))
    end
  end
  M.park(MAIN, others)
  return removed
end

-- Counts the delayed requests that have fallen due. Gives false if there are more than one script may count.
function M.catchUp()
  local count, room = CATCH_UP_COUNT, bulk.MOST_BYTES
  local future = parked.position(MAIN, task.now + 1, 0)
  while meta.nextDueAt <= task.now do
    if count <= 0 or room <= 0 then return false end
    local page, early = parked.page(firstUncounted(), future, count, room), {}
    for _, member in ipairs(page) do
      local request = parked.parse(member)
      local dueAt = parked.dueAt(request)
      count, room = count - 1, room - #member
      meta.nextDueAt, meta.nextDueSerial = request.readyAt, request.serial + 1
      if dueAt <= task.now then
        countAsReady(request)
      else
        parked.remove(request)
        request.age = request.age < request.readyAt and request.age or nil
        request.line, request.readyAt, request.offset = member:sub(request.markLength + 1), dueAt, meta.clockOffset
        early[#early + 1] = request
      end
    end
    M.park(MAIN, early)
    if #page == 0 then
      local member = parked.first(MAIN, future)
      meta.nextDueAt, meta.nextDueSerial = member and parked.parse(member).readyAt or format.NEVER, 0
    end
  end
  return true
end

-- The ready requests of the main lane that are counted, and their size.
function M.size()
  return meta.streamed + meta.due, meta.streamedBytes + meta.dueBytes
end

-- All ready requests, in every lane.
function M.waiting()
  local count = meta.streamed + meta.due + meta.keyed
  if meta.nextDueAt > task.now then return count end
  return count + parked.count(MAIN, firstUncounted(), parked.position(MAIN, task.now + 1, 0))
end

-- Every request that is yet to run, ready or not.
function M.backlog()
  return meta.streamed + call('ZCARD', keys.parked)
end

-- The first request of the main lane that is not counted as ready, or the one that is `later` places after it.
function M.nextDelayed(later)
  if meta.nextDueAt == format.NEVER then return nil end
  -- The main lane sorts first.
  local rank = bulk.digits(meta.due + later)
  local member = call('ZRANGE', keys.parked, rank, rank)[1]
  return member and member:sub(1, 1) == MAIN and parked.parse(member) or nil
end

-- When the main lane's first counted request became ready; and the same, with retries at the age that they keep.
function M.oldest()
  local member = meta.due > 0 and parked.first(MAIN)
  local readyAt = math.min(stream.oldestAt(), member and parked.parse(member).readyAt or format.NEVER)
  return readyAt, math.min(readyAt, parked.oldestRetryAge(MAIN))
end

-- Starts reading about `expected` requests from the main lane. The cursor must be closed.
function M.open(consumer, expected)
  return {
    stream = stream.open(consumer, expected),
    parked = meta.due > 0 and parked.open(MAIN, meta.due, meta.dueBytes, expected),
  }
end

-- Adds one batch to a take's text, and gives its count and size.
function M.read(cursor, out, mostCount, mostBytes)
  if not cursor.parked then return stream.take(cursor.stream, out, mostCount, mostBytes, true) end
  local count, bytes = 0, 0
  repeat
    local room = mostBytes - bytes
    local streamAt, streamSerial = stream.next(cursor.stream, room)
    local parkedAt, parkedSerial = parked.next(cursor.parked, room)
    local more, moreBytes
    if parkedAt < streamAt or (parkedAt == streamAt and parkedSerial < streamSerial) then
      local beforeAt = streamAt < format.NEVER and streamAt or nil
      more, moreBytes = parked.take(cursor.parked, out, mostCount - count, room, count == 0, beforeAt, streamSerial)
    else
      local beforeAt = parkedAt < format.NEVER and parkedAt or nil
      more, moreBytes = stream.take(cursor.stream, out, mostCount - count, room, count == 0, beforeAt, parkedSerial)
    end
    count, bytes = count + more, bytes + moreBytes
  until more == 0 or count == mostCount
  return count, bytes
end

function M.close(cursor)
  stream.close(cursor.stream)
  if not cursor.parked then return end
  parked.close(cursor.parked)
  meta.due, meta.dueBytes = cursor.parked.left, cursor.parked.bytes
  if meta.due == 0 then parked.resetIfEmpty() end
end

-- Adds one batch from the lane of a key to a take's text, and gives its count and size.
function M.readKey(lane, out, mostCount, mostBytes)
  if lane.count <= mostCount and lane.bytes <= mostBytes and meta.retried == 0 then
    local count, bytes = parked.takeAll(lane.name, out), lane.bytes
    keyed.change(lane, -lane.count, -bytes)
    return count, bytes
  end
  local cursor = parked.open(lane.name, lane.count, lane.bytes, mostCount)
  local count, bytes = parked.take(cursor, out, mostCount, mostBytes, true)
  parked.close(cursor)
  keyed.change(lane, cursor.left - lane.count, cursor.bytes - lane.bytes)
  return count, bytes
end

-- Makes the counts agree with the keys again, after a restart of Redis. See `stream.recount`.
function M.recount()
  stream.recount()
  local counted = parked.count(MAIN, nil, meta.nextDueAt < format.NEVER and firstUncounted() or nil)
  if counted ~= meta.due then
    meta.due, meta.dueBytes, meta.nextDueAt, meta.nextDueSerial = 0, 0, 0, 0
  end
  meta.keyed = call('ZCARD', keys.parked) - parked.count(MAIN)
end

return M
