-- Parked requests are those that wait outside a stream: delayed, retried, handed back, or in the buffer of a key.
-- One sorted set holds them all, in the order of their text:
--
--     <lane><ready at><serial>[,<offset>,<age>,<wait>] <newline> <the request's line>
--
-- The first three parts are the request's position. The others are left out where they add nothing. `age` is when a
-- retry first became ready. `wait` is a countdown in milliseconds, or -1 for an eta. store/take.ts reads this too.
local bulk = require('bulk')
local format = require('format')
local keys = require('keys')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

M.STAMP_LENGTH = format.TIME_DIGITS + format.SERIAL_DIGITS
-- Sorts after a digit, a comma and a newline, and so after all members that start alike.
local LAST = ':'

M.ETA = -1
-- In the place of a wait: the request took over another's place under a key, and may belong under a different one.
M.UNSURE = -2

function M.position(lane, readyAt, serial)
  return lane .. string.format('%013d%016d', readyAt, serial)
end

-- What follows a request's position, up to its line.
function M.markEnd(request)
  local age, wait = request.age or request.readyAt, request.wait or 0
  if request.offset == 0 and age == request.readyAt and wait == 0 then return '\n' end
  return string.format(',%d,%d,%d\n', request.offset, age, wait)
end

function M.member(request)
  return M.position(request.lane, request.readyAt, request.serial) .. M.markEnd(request) .. request.line
end

-- Reads all but the line, which starts after `markLength`. The member may be its first line alone.
function M.parse(member)
  local lane, stampAt = member:match('^([^\n]*/)()%d')
  local readyAt = tonumber(member:sub(stampAt, stampAt + format.TIME_DIGITS - 1))
  local offset, age, wait, markEnd = member:match('^,(%d+),(%d+),(-?%d+)()', stampAt + M.STAMP_LENGTH)
  markEnd = markEnd or stampAt + M.STAMP_LENGTH
  return {
    member = member,
    lane = lane,
    readyAt = readyAt,
    serial = tonumber(member:sub(stampAt + format.TIME_DIGITS, stampAt + M.STAMP_LENGTH - 1)),
    offset = tonumber(offset) or 0,
    age = tonumber(age) or readyAt,
    wait = tonumber(wait) or 0,
    markLength = markEnd,
    size = #member - markEnd + 1,
  }
end

function M.parseWhole(member)
  local request = M.parse(member)
  request.line = member:sub(request.markLength + 1)
  return request
end

-- Counts the members from one on whose marks differ from a request's only in the serial, and gives their size too. That
-- is far quicker than parsing each. It counts no retries, since each of those has an age to be noted.
function M.countAlike(request, members, from)
  local serialAt, at, bytes, find = #request.lane + format.TIME_DIGITS + 1, from, 0, string.find
  local start, endAt = request.member:sub(1, serialAt - 1), serialAt + format.SERIAL_DIGITS
  local markEnd = request.member:sub(endAt, request.markLength)
  while request.age == request.readyAt and members[at] do
    local member = members[at]
    if find(member, start, 1, true) ~= 1 or find(member, markEnd, endAt, true) ~= endAt then break end
    at, bytes = at + 1, bytes + #member - request.markLength + 1
  end
  return at - from, bytes
end

-- Sorts after every member of a lane.
function M.endOf(lane)
  return lane .. LAST
end

-- When a delayed request is due. After Redis's clock has stepped back, the task's clock is ahead of it, and would run
-- an eta early. The same goes for a countdown, unless it began at a time that Redis's clock has not reached again.
function M.dueAt(request)
  if request.wait == 0 or request.wait == M.UNSURE or request.offset == meta.clockOffset then return request.readyAt end
  local wallDueAt = request.readyAt - request.offset
  if request.wait ~= M.ETA and task.wall < wallDueAt - request.wait then return request.readyAt end
  return wallDueAt + meta.clockOffset
end

function M.add(members)
  local values, largest = {}, meta.largestParked
  for i = 1, #members do
    local member = members[i]
    values[2 * i - 1], values[2 * i] = '0', member
    if #member > largest then largest = #member end
  end
  bulk.write('ZADD', keys.parked, values)
  meta.largestParked = largest
end

function M.remove(request)
  call('ZREM', keys.parked, request.member)
end

function M.has(position)
  return call('ZLEXCOUNT', keys.parked, '[' .. position, '(' .. position .. LAST) > 0
end

-- A lane's first member, or its first at or after a position.
function M.first(lane, position)
  return call('ZRANGEBYLEX', keys.parked, '[' .. (position or lane), '(' .. lane .. LAST, 'LIMIT', '0', '1')[1]
end

function M.at(position)
  return call('ZRANGEBYLEX', keys.parked, '[' .. position, '(' .. position .. LAST)[1]
end

-- Counts a lane's members from one position up to another.
function M.count(lane, from, before)
  return call('ZLEXCOUNT', keys.parked, '[' .. (from or lane), '(' .. (before or lane .. LAST))
end

-- Up to `count` members from a position on, or as many as are sure to fit in `room`. It gives one at least.
function M.page(from, before, count, room)
  count = math.max(1, math.min(count, math.floor(room / math.max(meta.largestParked, 1))))
  return call(
    'ZRANGEBYLEX',
    keys.parked,
    '[' .. from,
    before and '(' .. before or '+',
    'LIMIT',
    '0',
    bulk.digits(count)
  )
end

-- The position that follows a member, of which `length` is the position.
function M.after(member, length)
  return member:sub(1, length) .. LAST
end

-- A retry is older than its position shows. While it is ready, a second sorted set has its age.
function M.noteAge(request)
  if request.age == request.readyAt then return end
  meta.retried = meta.retried + call('ZADD', keys.retryAges, '0', M.position(request.lane, request.age, request.serial))
end

function M.forgetAge(request)
  if request.age == request.readyAt then return end
  meta.retried = meta.retried - call('ZREM', keys.retryAges, M.position(request.lane, request.age, request.serial))
end

function M.oldestRetryAge(lane)
  local first = meta.retried > 0
    and call('ZRANGEBYLEX', keys.retryAges, '[' .. lane, '(' .. lane .. LAST, 'LIMIT', '0', '1')[1]
  return first and tonumber(first:sub(#lane + 1, #lane + format.TIME_DIGITS)) or format.NEVER
end

-- The age of the oldest request in a lane that has some that are ready.
function M.oldestAge(lane)
  return math.min(M.parse(M.first(lane)).readyAt, M.oldestRetryAge(lane))
end

-- Starts reading about `expected` of a lane's first `count` members, which take `bytes`. The cursor must be closed.
function M.open(lane, count, bytes, expected)
  return { lane = lane, left = count, bytes = bytes, expected = expected, members = {}, at = 1, last = false }
end

local function peek(cursor, room)
  local member, lane = cursor.members[cursor.at], cursor.lane
  if member or cursor.left <= 0 then return member end
  local from = cursor.last and M.after(cursor.last, #lane + M.STAMP_LENGTH) or lane
  local count = math.min(cursor.expected, cursor.left)
  cursor.members, cursor.at = M.page(from, lane .. LAST, count, cursor.bytes <= room and format.NEVER or room), 1
  if not cursor.members[1] then
    cursor.left, cursor.bytes = 0, 0
  end
  return cursor.members[1]
end

-- When the next request became ready, and its serial.
function M.next(cursor, room)
  local member = peek(cursor, room)
  if not member then return format.NEVER, format.NEVER end
  local request = M.parse(member)
  return request.readyAt, request.serial
end

-- As `stream.take`.
function M.take(cursor, out, mostCount, room, isFirst, beforeAt, beforeSerial)
  local count, bytes, length, plainEnd, find = 0, 0, #out, #cursor.lane + M.STAMP_LENGTH + 1, string.find
  while count < mostCount do
    local member = cursor.members[cursor.at] or peek(cursor, room - bytes)
    if not member then break end
    if beforeAt then
      local readyAt, serial = M.next(cursor, room)
      if readyAt > beforeAt or (readyAt == beforeAt and serial >= beforeSerial) then break end
    end
    local markEnd = find(member, '\n', plainEnd, true)
    local size = #member - markEnd + 1
    if bytes + size > room and (count > 0 or not isFirst) then break end
    if markEnd > plainEnd and meta.retried > 0 then M.forgetAge(M.parse(member)) end
    count, bytes = count + 1, bytes + size
    out[length + count], cursor.last, cursor.at = member, member, cursor.at + 1
    cursor.left, cursor.bytes, cursor.expected = cursor.left - 1, cursor.bytes - size, cursor.expected - 1
  end
  return count, bytes
end

function M.close(cursor)
  if not cursor.last then return end
  call('ZREMRANGEBYLEX', keys.parked, '[' .. cursor.lane, '(' .. M.after(cursor.last, #cursor.lane + M.STAMP_LENGTH))
end

-- Moves a whole lane that has no retries to a take's text, and gives its count. That needs no measuring.
function M.takeAll(lane, out)
  local from, before, length = '[' .. lane, '(' .. lane .. LAST, #out
  local members = call('ZRANGEBYLEX', keys.parked, from, before)
  for i = 1, #members do
    out[length + i] = members[i]
  end
  call('ZREMRANGEBYLEX', keys.parked, from, before)
  return #members
end

-- Forgets the largest size and the latest time once nothing is parked.
function M.resetIfEmpty()
  if call('EXISTS', keys.parked) == 0 then
    meta.largestParked, meta.latestDueAt = 0, 0
  end
end

return M
