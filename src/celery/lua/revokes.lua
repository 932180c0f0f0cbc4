-- Ids that Python has revoked. A revoke may come before its message, so the task remembers as many as a Celery worker
-- does, and for as long.
--
-- A message whose id is in use becomes a *copy*, with the id `<id>#<number>`. `celeryCopies` lists those ids in
-- alphabetical order, so that a revoke finds the copies of its id.
local bulk = require('bulk')
local ids = require('ids')
local keys = require('keys')
local line = require('line')
local receipts = require('receipts')
local steer = require('steer')
local task = require('task')

local M = {}
local call = redis.call

local KEPT_COUNT, KEPT_MS = 50000, 3 * 3600000

function M.add(args)
  local values, endsAt = {}, task.now + KEPT_MS
  for _, id in ipairs(args.ids) do
    steer.revoke({ id = id, resultMs = args.resultMs })
    for _, copy in ipairs(call('ZRANGE', keys.celeryCopies, '[' .. id .. '#', '(' .. id .. '$', 'BYLEX')) do
      if copy:match('^(.*)#') == id then steer.revoke({ id = copy, resultMs = args.resultMs }) end
    end
    bulk.addPair(values, bulk.digits(endsAt), id)
  end
  bulk.write('ZADD', keys.celeryRevoked, values)
  call('ZREMRANGEBYRANK', keys.celeryRevoked, 0, -KEPT_COUNT - 1)
  receipts.keepUntil(keys.celeryRevoked, endsAt)
end

function M.noteCopy(id)
  call('ZADD', keys.celeryCopies, 0, id)
end

-- Looks at `count` copies at random, and forgets those that have ended.
function M.sweepCopies(count)
  local copies, ended = call('ZRANDMEMBER', keys.celeryCopies, count), {}
  if #copies == 0 then return end
  local areHeld = ids.findAll(copies)
  for i, copy in ipairs(copies) do
    if not areHeld[i] then ended[#ended + 1] = copy end
  end
  bulk.write('ZREM', keys.celeryCopies, ended)
end

-- The set of positions of the lines whose ids are revoked.
function M.among(lines)
  local isRevoked = {}
  if call('EXISTS', keys.celeryRevoked) == 0 then return isRevoked end
  for i, endsAt in ipairs(bulk.read('ZMSCORE', keys.celeryRevoked, line.ids(lines))) do
    if endsAt and tonumber(endsAt) > task.now then isRevoked[i] = true end
  end
  return isRevoked
end

return M
