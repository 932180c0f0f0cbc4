-- The streams, through which new requests enter the lanes of the task's own buffer and leave them in order. That of the
-- main lane stays. Any other exists only while it has requests.
--
-- An entry holds a run of requests with consecutive serials. Its id is `<first serial>-<when they became ready>`. Its
-- one field is named for their count, followed by the clock's offset if there is one, and its value is their lines.
local bulk = require('bulk')
local format = require('format')
local keys = require('keys')
local line = require('line')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

local GROUP = 'workers'
-- The consumer for all but a worker that reads the main lane, so that nobody has to be removed from many streams.
local ANYONE = 'anyone'

local function keyOf(lane)
  return lane == meta and keys.stream or keys.laneStream .. lane.tag
end

-- Gives the first serial of the run.
function M.append(lane, count, lines, readyAt)
  local serial = task.serials(count)
  local field = meta.clockOffset == 0 and bulk.digits(count) or string.format('%d %d', count, meta.clockOffset)
  call('XADD', keyOf(lane), string.format('%d-%d', serial, readyAt), field, lines)
  if lane ~= meta and lane.streamed == 0 then lane.head = serial end
  lane.streamed, lane.streamedBytes = lane.streamed + count, lane.streamedBytes + #lines + 1
  if #lines >= lane.largestEntry then lane.largestEntry = #lines + 1 end
  return serial
end

-- Adds to an entry its first `serial`, its `readyAt`, its `count` and its `offset`.
local function describe(entry)
  if entry.serial then return entry end
  local id, field = entry[1], entry[2][1]
  entry.serial, entry.readyAt = tonumber(id:sub(1, format.SERIAL_DIGITS)), tonumber(id:sub(format.SERIAL_DIGITS + 2))
  entry.count, entry.offset = tonumber(field), 0
  if not entry.count then
    local count, offset = field:match('(%d+) (%d+)')
    entry.count, entry.offset = tonumber(count), tonumber(offset)
  end
  return entry
end

function M.oldestAt(lane)
  local entry = lane.streamed > 0 and call('XRANGE', keyOf(lane), '-', '+', 'COUNT', '1')[1]
  return entry and describe(entry).readyAt or format.NEVER
end

-- Starts reading about `expected` requests. The cursor must be closed.
function M.open(lane, consumer, expected)
  return {
    lane = lane,
    consumer = lane == meta and consumer or ANYONE,
    -- What ends each mark in the take's text.
    tail = lane ~= meta and ',' .. lane.tag,
    expected = expected,
    unread = call('XLEN', keyOf(lane)),
    entries = {},
    at = 1,
    emptied = false,
    cutAt = false,
  }
end

-- The stream holds only what is waiting, so the group always reads from its head, and needs no acknowledgements.
local function readGroup(lane, consumer, count)
  local reply =
    redis.pcall('XREADGROUP', 'GROUP', GROUP, consumer, 'COUNT', count, 'NOACK', 'STREAMS', keyOf(lane), '>')
  if reply and reply.err then
    call('XGROUP', 'CREATE', keyOf(lane), GROUP, '0')
    return readGroup(lane, consumer, count)
  end
  return reply and reply[1][2] or {}
end

-- Gives the next entry. It reads no more entries than look needed, nor than could fit, so large ones never hold Redis.
local function peek(cursor, room)
  local entry = cursor.entries[cursor.at]
  if entry or cursor.unread <= 0 then return entry end
  local lane, last, needed = cursor.lane, cursor.entries[#cursor.entries], 1
  if last then
    local perEntry = math.max(describe(last).count, lane.streamed / cursor.unread)
    needed = math.min(math.ceil(cursor.expected / perEntry), math.floor(room / math.max(lane.largestEntry, 1)))
  end
  cursor.entries, cursor.at = readGroup(lane, cursor.consumer, bulk.digits(math.max(needed, 1))), 1
  cursor.unread = #cursor.entries > 0 and cursor.unread - #cursor.entries or 0
  return cursor.entries[1]
end

-- When the next request became ready, and its serial.
function M.next(cursor, room)
  local entry = peek(cursor, room)
  if not entry then return format.NEVER, format.NEVER end
  return describe(entry).readyAt, math.max(entry.serial, cursor.lane.head)
end

-- Takes as many of an entry's lines as fit, and gives their count and size. The entry stays in the stream until
-- its last line is taken.
local function cut(cursor, entry, out, mostCount, room, isFirst)
  local lane = cursor.lane
  local text, from = entry[2][2], lane.headBytes
  local first = from > 0 and lane.head or describe(entry).serial
  local count, stop = describe(entry).count - (first - entry.serial), #text + 1
  if count > mostCount or stop - from > room then
    stop, count = line.fit(text, from, mostCount, room)
    if count == 0 and not isFirst then return 0, 0 end
    if count == 0 then
      stop, count = line.fit(text, from, 1, format.NEVER)
    end
  end
  -- If the batch before ended with this entry's earlier lines, their mark covers these too.
  local goesOn = from > 0 and isFirst and cursor.cutAt == #out - 1
  if not goesOn then
    out[#out + 1] = string.format('%d-%d,%d', first, entry.readyAt, entry.offset) .. (cursor.tail or '')
  end
  out[#out + 1] = text:sub(from + 1, stop - 1)
  lane.head, lane.headBytes, cursor.cutAt = first + count, stop, #out
  if stop > #text then
    lane.headBytes, cursor.emptied, cursor.at = 0, entry, cursor.at + 1
  end
  return count, stop - from
end

-- Adds requests to a take's text while they fit, and gives their count and size. A request above `room` is taken only
-- if it `isFirst` in its batch; the worker then fails it. With `beforeAt`, it stops at that time and serial.
function M.take(cursor, out, mostCount, room, isFirst, beforeAt, beforeSerial)
  local lane, tail = cursor.lane, cursor.tail and ',0' .. cursor.tail
  local count, bytes, length, isCut = 0, 0, #out, lane.headBytes > 0
  while count < mostCount do
    local entry = cursor.entries[cursor.at] or peek(cursor, room - bytes)
    if not entry then break end
    if beforeAt then
      local readyAt, serial = M.next(cursor, room)
      if readyAt > beforeAt or (readyAt == beforeAt and serial >= beforeSerial) then break end
    end
    local field, text = entry[2][1], entry[2][2]
    local more, moreBytes = field == '1' and 1 or tonumber(field), #text + 1
    if more and not isCut and count + more <= mostCount and bytes + moreBytes <= room then
      out[length + 1], out[length + 2], length = tail and entry[1] .. tail or entry[1], text, length + 2
      cursor.emptied, cursor.at = entry, cursor.at + 1
    else
      more, moreBytes = cut(cursor, entry, out, mostCount - count, room - bytes, isFirst and count == 0)
      if more == 0 then break end
      length, isCut = #out, lane.headBytes > 0
    end
    count, bytes, cursor.expected = count + more, bytes + moreBytes, cursor.expected - more
  end
  lane.streamed, lane.streamedBytes = lane.streamed - count, lane.streamedBytes - bytes
  return count, bytes
end

-- The counts are saved last, so an append-only file that was cut short inside a script can leave them wrong. They must
-- never say that a stream with entries is empty, or the reverse.
function M.recount(lane)
  local entries = call('XLEN', keyOf(lane))
  if entries == 0 then
    lane.streamed, lane.streamedBytes, lane.largestEntry, lane.headBytes = 0, 0, 0, 0
    if lane ~= meta then call('DEL', keyOf(lane)) end
  elseif lane.streamed < entries then
    lane.streamed, lane.streamedBytes = entries, math.max(lane.streamedBytes, entries)
  end
end

function M.close(cursor)
  local lane = cursor.lane
  if cursor.emptied then
    local entry = describe(cursor.emptied)
    call('XTRIM', keyOf(lane), 'MINID', bulk.digits(entry.serial + 1))
    lane.head = math.max(lane.head, entry.serial + entry.count)
  end
  if cursor.entries[cursor.at] then
    -- An entry that was read and not wholly taken is read again by the next take.
    call('XGROUP', 'SETID', keyOf(lane), GROUP, '0')
  end
  if lane == meta and cursor.consumer == ANYONE then M.forgetConsumer(ANYONE) end
  if lane.streamed <= 0 or (cursor.unread <= 0 and not cursor.entries[cursor.at]) then M.recount(lane) end
end

function M.entryWith(lane, serial)
  return describe(call('XREVRANGE', keyOf(lane), bulk.digits(serial), '-', 'COUNT', '1')[1])
end

-- Takes the entry that holds a serial out of the stream, and gives the requests that were still in it.
function M.removeEntry(lane, serial)
  local entry = M.entryWith(lane, serial)
  local first, readyAt, offset = entry.serial, entry.readyAt, entry.offset
  local requests = {}
  for i, text in ipairs(line.split(entry[2][2])) do
    if first + i > lane.head then
      requests[#requests + 1] = { line = text, serial = first + i - 1, readyAt = readyAt, offset = offset }
      lane.streamed, lane.streamedBytes = lane.streamed - 1, lane.streamedBytes - #text - 1
    end
  end
  if first < lane.head then lane.headBytes = 0 end
  call('XDEL', keyOf(lane), entry[1])
  if lane.streamed <= 0 then M.recount(lane) end
  return requests
end

function M.forgetConsumer(consumer)
  redis.pcall('XGROUP', 'DELCONSUMER', keys.stream, GROUP, consumer)
end

return M
