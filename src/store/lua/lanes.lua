-- Lanes are where requests wait, each in order of readiness: by the time that they became ready, then by serial.
--
-- A lane of the task's own buffer is a stream, merged with its parked requests. The delayed ones among those are simply
-- its future: they never move, and `backlog` counts them as ready once they are due. A key's lane has no stream.
--
-- A buffer's record is also its plain lane: `meta` for the task's own buffer, and one from `keyed` for a key. Any other
-- lane has a `tag` and a record from `turns`, and counts in the `others` of its buffer unless it is set aside.
local aging = require('aging')
local bulk = require('bulk')
local campaigns = require('campaigns')
local format = require('format')
local ids = require('ids')
local keyed = require('keyed')
local line = require('line')
local marks = require('marks')
local parked = require('parked')
local stream = require('stream')
local tags = require('tags')
local task = require('task')
local turns = require('turns')
local unpark = require('unpark')

local M = {}
local meta = task.meta

function M.get(bufferName, tag)
  if tag ~= format.PLAIN_TAG then return turns.get(bufferName .. tag) end
  return bufferName == format.MAIN_BUFFER and meta or keyed.get(bufferName)
end

function M.nameOf(lane)
  if lane == meta then return format.MAIN_LANE end
  return lane.tag and lane.name or lane.name .. format.PLAIN_TAG
end

-- Brings the totals that include a lane with a tag up to this count and size.
local function tally(lane, count, bytes, age)
  local more, moreBytes = count - lane.tallied, bytes - lane.talliedBytes
  lane.tallied, lane.talliedBytes = count, bytes
  if lane.rank == format.HIGH then meta.high = meta.high + more end
  if lane.rank == format.LOW then meta.low = meta.low + more end
  if lane.isAside then
    meta.aside = meta.aside + more
    return
  end
  local buffer = M.get(lane.buffer, format.PLAIN_TAG)
  buffer.others, buffer.othersBytes = buffer.others + more, buffer.othersBytes + moreBytes
  -- A campaign that was sealed flushes each buffer that its requests are in, or come to.
  local campaign = age and campaigns.ofLane(lane.tag)
  if campaign and age <= campaign.flushedAt then
    buffer.flushedUpTo = math.max(buffer.flushedUpTo, campaign.flushedAt)
  end
  if buffer ~= meta then keyed.change(buffer, age, lane.rank) end
end

-- Call it after any change to a lane. If requests have only joined it, `age` is that of the oldest of them.
function M.noteChange(lane, age)
  if lane == meta then return end
  if not lane.tag then return keyed.change(lane, age, format.NORMAL) end
  turns.change(lane, age)
  meta.othersStreamed, lane.talliedStream = meta.othersStreamed + lane.streamed - lane.talliedStream, lane.streamed
  tally(lane, lane.streamed + lane.due, lane.streamedBytes + lane.dueBytes, age)
end

-- Makes a lane follow its campaign, which may have been paused, resumed, sealed or cancelled. Gives true if the lane
-- has only now been set aside.
function M.align(lane, campaign)
  if not lane.isStored then return false end
  local wasAside, isAside = lane.isAside, campaigns.isStopped(campaign)
  if wasAside and isAside then return false end
  if isAside or wasAside then tally(lane, 0, 0) end
  lane.isAside = isAside
  M.noteChange(lane, turns.age(lane))
  return isAside
end

-- Adds a run of requests at the end of a lane's stream, and gives its first serial.
function M.append(lane, count, lines, readyAt)
  local serial = stream.append(lane, count, lines, readyAt)
  meta.arrivedAt = readyAt
  if lane ~= meta then M.noteChange(lane, readyAt) end
  return serial
end

local function isCounted(lane, request)
  return request.readyAt < lane.nextDueAt or (request.readyAt == lane.nextDueAt and request.serial < lane.nextDueSerial)
end

-- Gives the request's age.
function M.countAsReady(lane, request)
  lane.due, lane.dueBytes = lane.due + request.count, lane.dueBytes + request.size
  meta.arrivedAt = math.max(meta.arrivedAt, request.readyAt)
  aging.note(request)
  return request.age
end

-- Counts a request into a lane of the task's own buffer, where it may be delayed. Gives its age if it is ready.
local function countIn(lane, request)
  meta.latestDueAt = math.max(meta.latestDueAt, request.readyAt)
  if not isCounted(lane, request) then return format.NEVER end
  if request.readyAt <= task.now then return M.countAsReady(lane, request) end
  lane.nextDueAt, lane.nextDueSerial = request.readyAt, request.serial
  return format.NEVER
end

-- Notes that a request has arrived in a buffer now, though it keeps the time of one that it replaces.
function M.noteArrival(bufferName)
  if bufferName == format.MAIN_BUFFER then
    meta.arrivedAt = task.now
  elseif meta.quietMs > 0 then
    keyed.noteArrival(keyed.get(bufferName), task.now)
  end
end

-- For requests that have reached their key: applies a flush that was asked for earlier, and restarts the quiet period.
local function welcome(bufferName, lastMember)
  local buffer, flushedAt = keyed.get(bufferName), marks.get('flush', bufferName)
  if flushedAt > 0 then keyed.flush(buffer, flushedAt) end
  if meta.quietMs > 0 then keyed.noteArrival(buffer, parked.parse(lastMember).readyAt) end
end

local function loadAll(runs)
  local bufferNames, laneNames = {}, {}
  for run = 1, #runs.buffers do
    local bufferName, tag = runs.buffers[run], runs.tags[run]
    if bufferName ~= format.MAIN_BUFFER then bufferNames[#bufferNames + 1] = bufferName end
    if tag ~= format.PLAIN_TAG then laneNames[#laneNames + 1] = bufferName .. tag end
  end
  keyed.load(bufferNames)
  if #laneNames > 0 then turns.load(laneNames) end
end

-- Parks members in their lanes, a run for each lane. `runs` has four lists: the lanes' `buffers` and `tags`, the
-- `counts` of their members, and the `ages` of the oldest.
function M.push(runs, members)
  local places, at, find, sub = {}, 0, string.find, string.sub
  local needsWelcome = meta.hasMarks + meta.quietMs > 0
  loadAll(runs)
  for run = 1, #runs.buffers do
    local bufferName, tag, count, age = runs.buffers[run], runs.tags[run], runs.counts[run], runs.ages[run]
    local lane, isKeyed, bytes = M.get(bufferName, tag), bufferName ~= format.MAIN_BUFFER, 0
    local length, readyAge = #bufferName + #tag + parked.STAMP_LENGTH, format.NEVER
    for i = at + 1, at + count do
      local member = members[i]
      local idAt = find(member, '\n', length, true) + 1
      local id = sub(member, idAt, find(member, '\t', idAt, true) - 1)
      places[2 * i - 1], places[2 * i], bytes = id, sub(member, 1, length), bytes + #member - idAt + 2
      if not isKeyed then
        readyAge = math.min(readyAge, countIn(lane, parked.parse(member)))
      elseif idAt > length + 2 then
        aging.note(parked.parse(member))
      end
    end
    if isKeyed then
      lane.due, lane.dueBytes, readyAge = lane.due + count, lane.dueBytes + bytes, age
    end
    M.noteChange(lane, readyAge)
    if isKeyed and needsWelcome then welcome(bufferName, members[at + count]) end
    at = at + count
  end
  parked.add(members)
  ids.place(places)
end

-- The same for requests that are tables, as `parked.member` takes them, and all for one lane.
function M.park(name, requests)
  if #requests == 0 then return end
  local members, age = {}, format.NEVER
  for i, request in ipairs(requests) do
    request.lane = name
    members[i], age = parked.member(request), math.min(age, request.age or request.readyAt)
  end
  local bufferName, tag = tags.split(name)
  M.push({ buffers = { bufferName }, tags = { tag }, counts = { #members }, ages = { age } }, members)
end

-- Parks a run of new requests that become ready together, after now, in a lane of the task's own buffer. `list` has
-- their ids, unless Sheaf made them.
function M.delay(tag, count, text, list, readyAt, wait)
  local lane, serial, members, restIds = M.get(format.MAIN_BUFFER, tag), task.serials(count), {}, {}
  local first = { lane = M.nameOf(lane), readyAt = readyAt, serial = serial, offset = meta.clockOffset, wait = wait }
  local packed, offset = parked.addPacks(first, text, count)
  local rest, markEnd = packed < count and line.split(text:sub(offset + 1)) or {}, parked.markEnd(first)
  for i, own in ipairs(rest) do
    members[i] = parked.position(first.lane, readyAt, serial + packed + i - 1) .. markEnd .. own
    restIds[i] = line.header(own)
  end
  local time = bulk.digits(readyAt)
  if packed > 0 and not list then ids.addRun((line.header(text)), packed, serial, tag .. time) end
  ids.placeRun(list or restIds, first.lane .. time, list and serial or serial + packed)
  M.noteChange(lane, countIn(lane, first))
  parked.add(members)
end

-- Removes a member that `parked.parse` has read.
function M.removeParked(request)
  local lane = M.get(tags.split(request.lane))
  parked.remove(request)
  if isCounted(lane, request) then
    aging.forget(request)
    lane.due, lane.dueBytes = lane.due - request.count, lane.dueBytes - request.size
  end
  M.noteChange(lane)
  task.onExit(parked.resetIfEmpty)
end

-- Whether a request, at a place that `ids.find` gave, is still in its lane. If not, it is in a take.
function M.holds(place)
  if place.position then return parked.has(place.position) end
  return place.serial >= M.get(format.MAIN_BUFFER, place.tag).head
end

-- When the request at a place became ready, or will. That is not known once it has left a stream.
function M.readyAt(place)
  if place.position then return parked.parse(place.position).readyAt end
  return M.holds(place) and stream.entryWith(M.get(format.MAIN_BUFFER, place.tag), place.serial).readyAt or format.NEVER
end

-- Takes one request out of its lane, and gives it. A stream entry cannot change, so its other requests are parked,
-- where their times and serials keep them in order.
function M.remove(place)
  if place.position then
    local request = parked.single(place.position, place.serial)
    M.removeParked(request)
    return request
  end
  local lane, removed, others = M.get(format.MAIN_BUFFER, place.tag), nil, {}
  for _, request in ipairs(stream.removeEntry(lane, place.serial)) do
    if request.serial == place.serial then
      removed, request.lane = request, M.nameOf(lane)
    else
      others[#others + 1] = request
      ids.drop((line.header(request.line)))
    end
  end
  M.noteChange(lane)
  M.park(M.nameOf(lane), others)
  return removed
end

-- Moves up to `count` requests from the start of a lane's stream to `out`, stopping before a time and a serial.
function M.drainStream(lane, out, count, beforeAt, beforeSerial)
  local cursor = stream.open(lane, nil, count)
  stream.take(cursor, out, count, bulk.MOST_BYTES, true, beforeAt, beforeSerial)
  stream.close(cursor)
  M.noteChange(lane)
end

-- When the main lane's first counted request became ready; and the same, with retries at the age that they keep.
function M.oldest()
  local member = meta.due > 0 and parked.first(format.MAIN_LANE)
  local readyAt = math.min(stream.oldestAt(meta), member and parked.parse(member).readyAt or format.NEVER)
  return readyAt, math.min(readyAt, aging.oldestRetry(format.MAIN_LANE))
end

-- Starts reading about `expected` requests from a lane. The cursor must be closed.
function M.open(lane, consumer, expected)
  return {
    lane = lane,
    stream = (lane == meta or lane.streamed > 0) and stream.open(lane, consumer, expected),
    parked = lane.due > 0 and unpark.open(M.nameOf(lane), lane.due, lane.dueBytes, expected),
  }
end

local function merge(cursor, out, mostCount, mostBytes, isFirst)
  local count, bytes = 0, 0
  repeat
    local room = mostBytes - bytes
    local streamAt, streamSerial = stream.next(cursor.stream, room)
    local parkedAt, parkedSerial = unpark.next(cursor.parked, room)
    local more, moreBytes
    if parkedAt < streamAt or (parkedAt == streamAt and parkedSerial < streamSerial) then
      local beforeAt = streamAt < format.NEVER and streamAt or nil
      more, moreBytes = unpark.take(cursor.parked, out, mostCount - count, room, isFirst, beforeAt, streamSerial)
    else
      local beforeAt = parkedAt < format.NEVER and parkedAt or nil
      more, moreBytes = stream.take(cursor.stream, out, mostCount - count, room, isFirst, beforeAt, parkedSerial)
    end
    count, bytes, isFirst = count + more, bytes + moreBytes, false
  until more == 0 or count == mostCount
  return count, bytes
end

-- Adds requests to a take's text while they fit, and gives their count and size. `isFirst` is as for `stream.take`.
function M.read(cursor, out, mostCount, mostBytes, isFirst)
  local lane, read, source = cursor.lane, merge, cursor
  if not cursor.parked then
    read, source = stream.take, cursor.stream
  elseif not cursor.stream then
    read, source = unpark.take, cursor.parked
  end
  -- A cursor that was opened for one batch may be kept for more.
  if cursor.stream then cursor.stream.expected = math.max(cursor.stream.expected, mostCount) end
  if cursor.parked then cursor.parked.expected = math.max(cursor.parked.expected, mostCount) end
  local count, bytes = read(source, out, mostCount, mostBytes, isFirst)
  if cursor.parked then
    lane.due, lane.dueBytes = cursor.parked.left, cursor.parked.bytes
  end
  M.noteChange(lane)
  return count, bytes
end

function M.close(cursor)
  if cursor.stream then stream.close(cursor.stream) end
  if cursor.parked then unpark.close(cursor.parked) end
  if cursor.parked and cursor.lane.due == 0 then parked.resetIfEmpty() end
  M.noteChange(cursor.lane)
end

-- Moves a whole lane of a key to a take's text, and gives its count and size. That needs no measuring.
function M.takeAll(lane, out)
  local count, bytes = unpark.takeAll(M.nameOf(lane), out), lane.dueBytes
  lane.due, lane.dueBytes = 0, 0
  M.noteChange(lane)
  return count, bytes
end

return M
