-- Open takes, and the locks that they hold. A take is stored whole until it is settled, which is what keeps its
-- requests accounted for: the consumer group reads without acknowledgements.
--
-- Its text is a list of pieces, each of whole lines (store/take.ts). `takes` has its summary. Its state exists only
-- once it is partly settled, and has these fields:
--
--     done:<number>    the indexes that one of its settlements ended
--     ended:<index>    a request that was ended by itself, by whoever came first
--     isContested      a request was ended by itself, so all the rest must be too
--     alone            the index of the request that is running alone
--     lock, stalls     the lock that it holds; how often it was handed to another worker to partition
local bulk = require('bulk')
local format = require('format')
local keys = require('keys')
local line = require('line')
local parked = require('parked')
local task = require('task')
local wake = require('wake')

local M = {}
local call, meta = redis.call, task.meta

-- The name of the lock on the whole task.
M.WHOLE_TASK = format.MAIN_BUFFER

-- Up to so many pieces cost less to store and send than to join.
local FEW_PIECES = 40

-- What this script has read of each take: its text, and its open requests by serial.
local texts, openBySerial = {}, {}

-- Lua hashes every string that it makes, and a long join several times over, so only short pieces are joined, and only
-- up to the size of its buffer.
local function joinShort(out)
  local pieces, from, length = {}, 1, 0
  for i = 1, #out + 1 do
    local more = out[i] and #out[i] < 1000 and #out[i] + 1 or format.NEVER
    if length + more > 8000 and i > from then
      pieces[#pieces + 1] = i == from + 1 and out[from] or table.concat(out, '\n', from, i - 1)
      from, length = i, 0
    end
    length = length + more
  end
  return pieces
end

-- A summary has the `count` of open requests, when the `oldest` became ready, the take's `serial`, the two options that
-- decide how another worker ends it, and whether it `isLimited` by the task's or its key's rates.
function M.saveSummary(id, take)
  local options = (take.acksLate and 1 or 0) + (take.ignoreResult and 2 or 0) + (take.isLimited and 4 or 0)
  call('HSET', keys.takes, id, struct.pack(format.TAKE_RECORD, take.count, take.oldest, take.serial, options))
end

local function parseSummary(record)
  local count, oldest, serial, options = struct.unpack(format.TAKE_RECORD, record)
  return {
    count = count,
    oldest = oldest,
    serial = serial,
    acksLate = options % 2 == 1,
    ignoreResult = options % 4 >= 2,
    isLimited = options % 8 >= 4,
  }
end

-- Gives nothing once the take is closed.
function M.summary(id)
  local record = call('HGET', keys.takes, id)
  return record and parseSummary(record) or nil
end

-- The summary of each open take, by its id.
function M.all()
  local fields, all = call('HGETALL', keys.takes), {}
  for i = 1, #fields, 2 do
    all[fields[i]] = parseSummary(fields[i + 1])
  end
  return all
end

-- Gives the worker that a take belongs to, and its number among that worker's takes.
function M.ownerOf(id)
  local worker, number = id:match('^(.*)%.(%d+)$')
  return worker, tonumber(number)
end

-- Makes a summary into the take that a worker is sent.
function M.toReply(id, take, pieces)
  take.id, take.pieces, take.isPartition =
    id, pieces or call('LRANGE', keys.takeText .. id, '0', '-1'), meta.partition == id
  take.nowMs, take.clockOffsetMs, take.reportsVersion = task.now, meta.clockOffset, meta.reportsVersion
  return take
end

-- Stores a take that has its `id`, its text as `out`, its `count` and its `oldest`, and gives it for a worker.
function M.open(take, rule)
  local id = take.id
  take.serial, take.acksLate, take.ignoreResult, take.spentAtMs =
    task.serials(1), rule.acksLate, rule.ignoreResult, task.now
  if take.isPartition then
    meta.partition, meta.partitionAt = id, task.now
  end
  local pieces = #take.out > FEW_PIECES and joinShort(take.out) or take.out
  bulk.write('RPUSH', keys.takeText .. id, pieces)
  M.saveSummary(id, take)
  return M.toReply(id, take, pieces)
end

-- A worker that is getting on with the take that it partitions keeps it, however large the take is.
function M.notePartitioning()
  meta.partitionAt = task.now
end

function M.isLocked(name)
  return meta.lockCount > 0 and call('HEXISTS', keys.locks, name) == 1
end

function M.lock(id, name)
  -- Only a Redis that went back in time has an earlier holder, whose batch has ended.
  local earlier = meta.lockCount > 0 and call('HGET', keys.locks, name)
  if earlier then call('HDEL', keys.takeState .. earlier, 'lock') end
  meta.lockCount = meta.lockCount + call('HSET', keys.locks, name, id)
  call('HSET', keys.takeState .. id, 'lock', name)
end

function M.close(id)
  local lock = meta.lockCount > 0 and call('HGET', keys.takeState .. id, 'lock')
  if lock then meta.lockCount = meta.lockCount - call('HDEL', keys.locks, lock) end
  local wasPartition = meta.partition == id
  if wasPartition then meta.partition = nil end
  call('UNLINK', keys.takeState .. id, keys.takeText .. id)
  call('HDEL', keys.takes, id)
  call('ZREM', keys.orphans, id)
  wake.unblock(false)
  if lock or wasPartition then wake.announce(task.now) end
end

-- Leaves a take for any worker to recover.
function M.orphan(id)
  call('ZADD', keys.orphans, '0', id)
end

function M.isOrphan(id)
  return call('ZSCORE', keys.orphans, id) ~= false
end

-- Whether a take has the settlement of this number already, whether it is contested, and whether it is an orphan.
function M.standing(id, number)
  local state = keys.takeState .. id
  if call('EXISTS', state, keys.orphans) == 0 then return false, false, false end
  local isDone, isContested = unpack(call('HMGET', state, 'done:' .. number, 'isContested'))
  return isDone, isContested, M.isOrphan(id)
end

-- The indexes of a take's requests that have their outcome, as a set.
function M.settled(id)
  local fields, settled = call('HGETALL', keys.takeState .. id), {}
  for i = 1, #fields, 2 do
    local kind, number = fields[i]:match('^(%a+):(%d+)$')
    if kind == 'ended' then settled[tonumber(number)] = true end
    for from, to in (kind == 'done' and fields[i + 1] or ''):gmatch('(%d+)-(%d+)') do
      for index = tonumber(from), tonumber(to) do
        settled[index] = true
      end
    end
  end
  return settled
end

-- Reads what a mark in a take's text says of the request that follows it.
local function parseMark(mark)
  local serial, readyAt, offset, tag = mark:match('^(%d+)-(%d+),?(%d*),?(.*)')
  if not serial then return parked.parse(mark) end
  return {
    lane = format.MAIN_BUFFER .. (tag ~= '' and tag or format.PLAIN_TAG),
    serial = tonumber(serial),
    readyAt = tonumber(readyAt),
    age = tonumber(readyAt),
    offset = tonumber(offset) or 0,
  }
end

-- Gives the requests in a take's text, as `parked.member` takes them, each with its `index`.
function M.requestsIn(pieces)
  local requests, mark, serial = {}, nil, nil
  for _, piece in ipairs(pieces) do
    for _, text in ipairs(line.split(piece)) do
      if text:find('\t', 1, true) then
        requests[#requests + 1] = setmetatable({ line = text, serial = serial, index = #requests }, mark)
        serial = serial + 1
      elseif text:sub(1, 1) ~= format.BATCH_MARK then
        mark = { __index = parseMark(text) }
        serial = mark.__index.serial
      end
    end
  end
  return requests
end

local function textOf(takeId)
  texts[takeId] = texts[takeId] or call('LRANGE', keys.takeText .. takeId, '0', '-1')
  return texts[takeId]
end

-- Gives whether a take's text has a request with this id, and how many bytes it searched in vain.
function M.mentions(takeId, id)
  local start, bytes = id .. '\t', 0
  for _, piece in ipairs(textOf(takeId)) do
    if piece:sub(1, #start) == start or piece:find('\n' .. start, 1, true) then return true, bytes end
    bytes = bytes + #piece
  end
  return false, bytes
end

local function openIn(takeId)
  local open, settled = {}, M.settled(takeId)
  for _, request in ipairs(M.requestsIn(textOf(takeId))) do
    open[#open + 1] = not settled[request.index] and request or nil
  end
  return open
end

-- The open request of a take that has this id and serial, if any has.
function M.find(takeId, id, serial)
  if not openBySerial[takeId] then
    if not M.mentions(takeId, id) then return nil end
    openBySerial[takeId] = {}
    for _, request in ipairs(openIn(takeId)) do
      openBySerial[takeId][request.serial] = request
    end
  end
  return openBySerial[takeId][serial]
end

-- The requests that a worker is partitioning. No handler has them, so they count as waiting.
function M.beingPartitioned()
  return meta.partition ~= '' and openIn(meta.partition) or {}
end

function M.findPartitioned(id, serial)
  return meta.partition ~= '' and M.find(meta.partition, id, serial) or nil
end

-- Takes some open requests away from a take. Its worker finds that out when it settles.
function M.withdraw(takeId, requests)
  if #requests == 0 then return end
  local take = M.summary(takeId)
  for _, request in ipairs(requests) do
    call('HSET', keys.takeState .. takeId, 'ended:' .. request.index, '', 'isContested', '1')
    if openBySerial[takeId] then openBySerial[takeId][request.serial] = nil end
  end
  take.count = take.count - #requests
  M.saveSummary(takeId, take)
end

return M
