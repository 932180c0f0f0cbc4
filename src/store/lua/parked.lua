-- Parked requests are those that wait outside a stream: delayed, retried, handed back, or in the buffer of a key.
-- One sorted set holds them all, in the order of their text:
--
--     <lane><ready at><serial>[,<offset>,<age>,<wait>[<PACK_MARK>]] <newline> <the request's line>
--
-- The first three parts are the request's position. The others are left out where they add nothing. `age` is when a
-- retry first became ready. `wait` is a countdown in milliseconds, or -1 for an eta. store/take.ts reads this too.
--
-- A pack is a member with the lines of `PACK_COUNT` requests that were delayed together. Their serials follow its own,
-- so no other request sorts among them. It is unpacked when only some of them leave. `packs` has the position of each
-- pack, and since all have one size, two counts of members give a count of requests.
local bulk = require('bulk')
local format = require('format')
local ids = require('ids')
local keys = require('keys')
local line = require('line')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

M.STAMP_LENGTH = format.TIME_DIGITS + format.SERIAL_DIGITS
-- Sorts after a digit, a comma and a newline, and so after all members that start alike.
M.LAST = ':'

M.ETA = -1
-- In the place of a wait: the request took over another's place under a key, and may belong under a different one.
M.UNSURE = -2

function M.position(lane, readyAt, serial)
  return lane .. string.format('%013d%016d', readyAt, serial)
end

-- What follows a request's position, up to its line.
function M.markEnd(request, isPack)
  local age, wait = request.age or request.readyAt, request.wait or 0
  if request.offset == 0 and age == request.readyAt and wait == 0 then return '\n' end
  return string.format(',%d,%d,%d%s\n', request.offset, age, wait, isPack and format.PACK_MARK or '')
end

function M.member(request)
  return M.position(request.lane, request.readyAt, request.serial) .. M.markEnd(request) .. request.line
end

-- Reads all but the line, which starts after `markLength`. The member may be its first line alone. A pack is read as
-- its first request, with the `count` and the `size` of all.
function M.parse(member)
  local lane, stampAt = member:match('^([^\n]*/)()%d')
  local readyAt = tonumber(member:sub(stampAt, stampAt + format.TIME_DIGITS - 1))
  local offset, age, wait, pack, markEnd = member:match('^,(%d+),(%d+),(-?%d+)([^\n]?)()', stampAt + M.STAMP_LENGTH)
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
    count = pack == format.PACK_MARK and format.PACK_COUNT or 1,
    size = #member - markEnd + 1,
  }
end

-- Gives each request of a member that `parse` has read, with its `line`.
function M.requestsOf(parsed)
  local text = parsed.member:sub(parsed.markLength + 1)
  if parsed.count == 1 then
    parsed.line = text
    return { parsed }
  end
  local requests, markEnd = line.split(text), M.markEnd(parsed)
  for i, own in ipairs(requests) do
    requests[i] = M.parse(M.position(parsed.lane, parsed.readyAt, parsed.serial + i - 1) .. markEnd .. own)
    requests[i].line = own
  end
  return requests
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

-- Sorts after every member that starts with the name of a buffer or a lane, or with a position.
function M.endOf(start)
  return start .. M.LAST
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

-- Adds packs for as many of a run's `count` lines as fill them. `first` is the run's first request, as `member` takes
-- it. Gives how many requests it packed, and the offset after their lines.
function M.addPacks(first, text, count)
  local members, positions, markEnd, offset = {}, {}, M.markEnd(first, true), 0
  for i = 1, count / format.PACK_COUNT do
    local position = M.position(first.lane, first.readyAt, first.serial + (i - 1) * format.PACK_COUNT)
    local stop = line.fit(text, offset, format.PACK_COUNT, format.NEVER)
    members[i], offset = position .. markEnd .. text:sub(offset + 1, stop - 1), stop
    bulk.addPair(positions, '0', position)
  end
  M.add(members)
  bulk.write('ZADD', keys.packs, positions)
  meta.packs = meta.packs + #members
  return #members * format.PACK_COUNT, offset
end

-- Removes a member that `parse` has read.
function M.remove(parsed)
  call('ZREM', keys.parked, parsed.member)
  if parsed.count == 1 then return end
  meta.packs = meta.packs - call('ZREM', keys.packs, M.position(parsed.lane, parsed.readyAt, parsed.serial))
end

-- Gives each request of a pack that `parse` has read a member of its own, and gives those members.
function M.unpack(pack)
  local members, list = {}, {}
  for i, request in ipairs(M.requestsOf(pack)) do
    members[i], list[i] = request.member, (line.header(request.line))
    ids.drop(list[i])
  end
  M.remove(pack)
  M.add(members)
  ids.placeRun(list, pack.lane .. bulk.digits(pack.readyAt), pack.serial)
  return members
end

-- The position of the pack that has the request at a position, if one has.
local function packWith(position)
  local start = position:sub(1, -format.SERIAL_DIGITS - 1)
  local pack = meta.packs > 0
    and call('ZREVRANGEBYLEX', keys.packs, '[' .. position, '[' .. start, 'LIMIT', '0', '1')[1]
  return pack and position:sub(#start + 1) - pack:sub(#start + 1) < format.PACK_COUNT and pack
end

function M.has(position)
  return call('ZLEXCOUNT', keys.parked, '[' .. position, '(' .. position .. M.LAST) > 0 or packWith(position)
end

-- A lane's first member, or its first at or after a position.
function M.first(lane, position)
  return call('ZRANGEBYLEX', keys.parked, '[' .. (position or lane), '(' .. lane .. M.LAST, 'LIMIT', '0', '1')[1]
end

-- The member that has the request at a position, if one has.
function M.at(position)
  position = packWith(position) or position
  return call('ZRANGEBYLEX', keys.parked, '[' .. position, '(' .. position .. M.LAST)[1]
end

-- Gives the request at a position, in a member of its own.
function M.single(position, serial)
  local parsed = M.parse(M.at(position))
  if parsed.count > 1 then parsed = M.parse(M.unpack(parsed)[serial - parsed.serial + 1]) end
  return M.requestsOf(parsed)[1]
end

-- Counts a lane's requests from one position up to another. It also gives how many of them are in no pack.
function M.count(lane, from, before)
  local least, most = '[' .. (from or lane), '(' .. (before or lane .. M.LAST)
  local packs = meta.packs > 0 and call('ZLEXCOUNT', keys.packs, least, most) or 0
  local singles = call('ZLEXCOUNT', keys.parked, least, most) - packs
  return singles + packs * format.PACK_COUNT, singles
end

function M.countAll()
  return call('ZCARD', keys.parked) + meta.packs * (format.PACK_COUNT - 1)
end

function M.recount()
  meta.packs = call('ZCARD', keys.packs)
end

local function atRank(rank)
  return M.parse(call('ZRANGE', keys.parked, bulk.digits(rank), bulk.digits(rank))[1])
end

-- Reads the member with the request of a lane that is `later` places after a position, if the lane has so many.
function M.later(lane, from, later)
  local count, singles = M.count(lane, from)
  if count <= later then return nil end
  local firstRank = call('ZLEXCOUNT', keys.parked, '-', '(' .. from)
  if singles == count then return atRank(firstRank + later) end
  -- It has the lowest rank if only packs come before it, and the highest if all single requests do.
  local low, members = math.floor(later / format.PACK_COUNT), singles + (count - singles) / format.PACK_COUNT
  local high = math.min(later, members - 1, low + singles)
  while low < high do
    local middle = math.ceil((low + high) / 2)
    local parsed = atRank(firstRank + middle)
    if M.count(lane, from, M.position(lane, parsed.readyAt, parsed.serial)) <= later then
      low = middle
    else
      high = middle - 1
    end
  end
  return atRank(firstRank + low)
end

-- Members from a position on: one at least, and no more than could hold `count` requests and are sure to fit in `room`.
function M.page(from, before, count, room)
  if meta.packs > 0 and from:sub(1, 1) == format.MAIN_BUFFER then count = math.ceil(count / format.PACK_COUNT) end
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

-- Forgets the largest size and the latest time once nothing is parked.
function M.resetIfEmpty()
  if call('EXISTS', keys.parked) == 0 then
    meta.largestParked, meta.latestDueAt = 0, 0
  end
end

return M
