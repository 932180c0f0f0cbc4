-- Moves a lane's parked requests into a take's text, from its start. Its cursor is the counterpart of that of `stream`.
local aging = require('aging')
local format = require('format')
local keys = require('keys')
local parked = require('parked')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

-- Starts reading about `expected` of a lane's first `count` requests, which take `bytes`. The cursor must be closed.
function M.open(lane, count, bytes, expected)
  return { lane = lane, left = count, bytes = bytes, expected = expected, members = {}, at = 1, last = false }
end

-- The position that follows the last member which was taken.
local function afterLast(cursor)
  return parked.endOf(cursor.last:sub(1, #cursor.lane + parked.STAMP_LENGTH))
end

local function peek(cursor, room)
  local member, lane = cursor.members[cursor.at], cursor.lane
  if member or cursor.left <= 0 then return member end
  local from = cursor.last and afterLast(cursor) or lane
  local count = math.min(cursor.expected, cursor.left)
  cursor.members, cursor.at =
    parked.page(from, parked.endOf(lane), count, cursor.bytes <= room and format.NEVER or room), 1
  if not cursor.members[1] then
    cursor.left, cursor.bytes = 0, 0
  end
  return cursor.members[1]
end

-- When the next request became ready, and its serial.
function M.next(cursor, room)
  local member = peek(cursor, room)
  if not member then return format.NEVER, format.NEVER end
  local request = parked.parse(member)
  return request.readyAt, request.serial
end

-- As `stream.take`.
function M.take(cursor, out, mostCount, room, isFirst, beforeAt, beforeSerial)
  local count, bytes, length, plainEnd, find = 0, 0, #out, #cursor.lane + parked.STAMP_LENGTH + 1, string.find
  while count < mostCount do
    local member = cursor.members[cursor.at] or peek(cursor, room - bytes)
    if not member then break end
    if beforeAt then
      local readyAt, serial = M.next(cursor, room)
      if readyAt > beforeAt or (readyAt == beforeAt and serial >= beforeSerial) then break end
    end
    local markEnd = find(member, '\n', plainEnd, true)
    local size = #member - markEnd + 1
    local more = markEnd > plainEnd and member:sub(markEnd - 1, markEnd - 1) == format.PACK_MARK and format.PACK_COUNT
      or 1
    if more > 1 and (count + more > mostCount or bytes + size > room) then
      -- The pack does not fit whole, so the cursor goes on with its requests one by one.
      cursor.members, cursor.at = parked.unpack(parked.parse(member)), 1
    else
      if bytes + size > room and (count > 0 or not isFirst) then break end
      if markEnd > plainEnd and meta.retried > 0 then aging.forget(parked.parse(member)) end
      count, bytes, length = count + more, bytes + size, length + 1
      out[length], cursor.last, cursor.at = member, member, cursor.at + 1
      cursor.left, cursor.bytes, cursor.expected = cursor.left - more, cursor.bytes - size, cursor.expected - more
    end
  end
  return count, bytes
end

function M.close(cursor)
  if not cursor.last then return end
  local from, before = '[' .. cursor.lane, '(' .. afterLast(cursor)
  call('ZREMRANGEBYLEX', keys.parked, from, before)
  if meta.packs > 0 then meta.packs = meta.packs - call('ZREMRANGEBYLEX', keys.packs, from, before) end
end

-- Moves a key's whole lane that has no retries to a take's text, and gives its count. That needs no measuring.
function M.takeAll(lane, out)
  local key, from, before, length = keys.parked, '[' .. lane, '(' .. lane .. parked.LAST, #out
  local members = call('ZRANGEBYLEX', key, from, before)
  for i = 1, #members do
    out[length + i] = members[i]
  end
  call('ZREMRANGEBYLEX', key, from, before)
  return #members
end

return M
