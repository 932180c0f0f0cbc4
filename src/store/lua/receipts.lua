-- Receipts make a call safe to send again: a copy gets the reply of the first, and changes nothing.
--
-- They, and the other keys that a promise rests on, have no expiry in Redis, whose eviction takes such keys when it is
-- full. A sorted set says when each may go instead.
local bulk = require('bulk')
local format = require('format')
local keys = require('keys')
local task = require('task')

local M = {}
local call = redis.call

-- A busy caller's receipt is given a new lifetime only this often.
local RENEWAL_MS = 600000

-- Removes some of the keys whose time has come, and gives true if there may be more.
function M.sweep(count)
  local names = call('ZRANGE', keys.expiries, '-inf', task.now, 'BYSCORE', 'LIMIT', '0', count)
  for _, name in ipairs(names) do
    call('UNLINK', keys.base .. name)
  end
  bulk.write('ZREM', keys.expiries, names)
  return #names == count
end

-- Has a key removed after this time, unless it is to be kept longer already.
function M.keepUntil(key, at)
  -- A task that has no worker is swept by those who add to it.
  if call('ZADD', keys.expiries, 'GT', bulk.digits(at), key:sub(#keys.base + 1)) == 1 then M.sweep(2) end
end

-- Gives the reply that `work(args, isFirstCall)` gives, or gave when it last ran for this caller and number. A caller
-- has one call in flight, so nobody waits for the reply to a lower number.
function M.once(args, work)
  local key = keys.receipt .. args.caller
  local last = call('GET', key)
  local keptUntil = 0
  if last then
    local number, lastKeptUntil, lastReply = cmsgpack.unpack(last)
    if args.number <= number then return lastReply end
    keptUntil = lastKeptUntil
  end
  local reply = work(args, not last)
  local isRenewed = keptUntil < task.now + format.RECEIPT_MS
  if isRenewed then keptUntil = task.now + format.RECEIPT_MS + RENEWAL_MS end
  call('SET', key, cmsgpack.pack(args.number, keptUntil, reply))
  if isRenewed then M.keepUntil(key, keptUntil) end
  return reply
end

return M
