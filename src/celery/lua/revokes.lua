-- Ids that Python has revoked. A revoke may come before its message, so the task remembers as many as a Celery worker
-- does, and for as long.
local bulk = require('bulk')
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
    bulk.addPair(values, bulk.digits(endsAt), id)
  end
  bulk.write('ZADD', keys.celeryRevoked, values)
  call('ZREMRANGEBYRANK', keys.celeryRevoked, 0, -KEPT_COUNT - 1)
  receipts.keepUntil(keys.celeryRevoked, endsAt)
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
