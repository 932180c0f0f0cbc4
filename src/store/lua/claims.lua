-- An own id stays taken for a while after its request has ended. That is its claim. Redis does not expire claims
-- itself, because its eviction takes keys that have an expiry.
--
-- A claim has the form of a result's record (store/results.ts), and ends when that would expire. It holds the result
-- too if that is short, which saves a key. Otherwise its code is `NO_RESULT`.
local bulk = require('bulk')
local format = require('format')
local ids = require('ids')
local keys = require('keys')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

local NO_RESULT = '-'
local CLAIMS_PER_RUN = 500

-- Single claims are written as the script ends, and `isNew` has their ids until then.
local newIds, isNew, newForMs = nil, nil, nil

-- When a claim ends, or a record expires.
function M.endOf(record)
  return tonumber(record:sub(2, 1 + format.TIME_DIGITS))
end

-- For each own id, whether it is taken: its request is held, or ended lately.
function M.areTaken(list)
  local taken, claims = ids.findAll(list), bulk.read('HMGET', keys.claims, list)
  local hasOldClaims = meta.hasOldClaims == 1
  for i, id in ipairs(list) do
    taken[i] = taken[i]
      or (isNew and isNew[id])
      or (claims[i] and M.endOf(claims[i]) > task.wall)
      or (hasOldClaims and call('EXISTS', keys.oldClaim .. id) == 1)
  end
  return taken
end

-- Removes some of the claims that have run out, and gives true if there may be more.
function M.sweep(runCount)
  local runs = call('ZRANGE', keys.claimEnds, '-inf', task.wall, 'BYSCORE', 'LIMIT', '0', runCount)
  for _, run in ipairs(runs) do
    local list, ended = {}, {}
    for id in run:gmatch('\n([^\n]+)') do
      list[#list + 1] = id
    end
    for i, claim in ipairs(bulk.read('HMGET', keys.claims, list)) do
      ended[#ended + 1] = claim and M.endOf(claim) <= task.wall and list[i] or nil
    end
    bulk.write('HDEL', keys.claims, ended)
  end
  bulk.write('ZREM', keys.claimEnds, runs)
  return #runs == runCount
end

-- Claims some ids. Where `values` has text, that is the value of the id's success.
function M.addAll(list, values, forMs)
  local endsAt, fields = string.format('%013d', task.wall + forMs), {}
  local bare, success = NO_RESULT .. endsAt, 'S' .. endsAt
  for i = 1, #list do
    fields[2 * i - 1], fields[2 * i] = list[i], values[i] and success .. values[i] or bare
  end
  bulk.write('HSET', keys.claims, fields)
  for from = 1, #list, CLAIMS_PER_RUN do
    local run = table.concat(list, '\n', from, math.min(from + CLAIMS_PER_RUN - 1, #list))
    call('ZADD', keys.claimEnds, endsAt, endsAt .. '\n' .. run)
    -- Sweeping faster than claiming keeps the count bounded at any rate.
    M.sweep(2)
  end
end

local function saveNew()
  M.addAll(newIds, {}, newForMs)
end

function M.add(id, forMs)
  newIds, isNew, newForMs = newIds or {}, isNew or {}, forMs
  newIds[#newIds + 1], isNew[id] = id, true
  task.onExit(saveNew)
end

-- The record of the result that an id's claim holds, if it holds one that has not expired.
function M.result(id)
  local claim = call('HGET', keys.claims, id)
  return claim and claim:sub(1, 1) ~= NO_RESULT and M.endOf(claim) > task.wall and claim
end

function M.dropResult(id)
  local claim = M.result(id)
  if claim then call('HSET', keys.claims, id, NO_RESULT .. claim:sub(2, 1 + format.TIME_DIGITS)) end
end

return M
