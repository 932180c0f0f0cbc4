-- The only way out. A request that has left its lane ends here, whoever ends it: its worker, a recovery, a revoke, a
-- purge or a cancel. It owns results, dead letters, the removal of the id from the index, its claim, the outbox, and
-- the counts of the task and of the request's campaign.
--
-- An `ending` has a `code` (store/results.ts), a `value` or an `error`, and `keepsResult`. A failure also has what
-- `letters.add` takes.
local campaigns = require('campaigns')
local claims = require('claims')
local collapse = require('collapse')
local format = require('format')
local history = require('history')
local ids = require('ids')
local letters = require('letters')
local line = require('line')
local outbox = require('outbox')
local outcomes = require('outcomes')
local results = require('results')
local task = require('task')

local M = {}
local meta = task.meta

local COUNTED_AS = { S = 'succeeded', U = 'succeeded', F = 'failed', R = 'retried', X = 'revoked' }

-- The other system keeps an error for each request, so only the first of those that share a long one gets it whole.
local function relayedError(error)
  local json = error.wasRelayed and error.brief or error.json
  error.wasRelayed = true
  return json
end

-- Tells callers where a request stands. It is also for a retry, which is no end.
function M.publish(text, ending, resultMs)
  local id, flags = line.header(text)
  if ending.keepsResult then results.write(id, ending.code, ending.value, ending.error, resultMs) end
  if line.has(flags, format.RELAYED) then
    local body = ending.error and relayedError(ending.error) or ending.value or ''
    outbox.add(text, results.head(ending.code, resultMs) .. body)
  end
  history.add(COUNTED_AS[ending.code], 1)
end

-- Only a failure, and a request that is relayed whole, need more of `request.line` than its header.
function M.request(request, ending, resultMs)
  local id, flags = line.header(request.line)
  local campaign = request.lane and campaigns.ofLane(request.lane)
  ids.drop(id)
  local letterSerial, collapseKey = ending.code == 'F' and letters.add(request, ending), collapse.keyIn(flags)
  if collapseKey and not collapse.release(collapseKey, id, letterSerial) and letterSerial then
    letters.supersede({ id })
  end
  if campaign then
    outcomes.add(campaign, id, line.has(flags, format.OWN_ID), ending)
    if ending.keepsResult then results.noteMovedToCampaign(id) end
    campaigns.count(campaign, COUNTED_AS[ending.code], 1)
    return history.add(COUNTED_AS[ending.code], 1)
  end
  if line.has(flags, format.OWN_ID) then claims.add(id, resultMs) end
  M.publish(request.line, ending, resultMs)
end

-- Ends requests that succeeded, in bulk. store/bulk-outcomes.ts says what `run` has.
function M.successes(run, resultMs)
  if run.placed then ids.dropPlaced(run.placed) end
  if run.blocks then ids.dropFromBlocks(run.blocks) end
  for _, header in ipairs(run.collapsed or {}) do
    local id, flags = line.header(header)
    collapse.release(collapse.keyIn(flags), id)
  end
  if run.ownIds then
    ids.dropPlaced(run.ownIds)
    claims.addAll(run.ownIds, run.ownValues, resultMs)
    if run.hasOwnValues then results.announce(table.concat(run.ownIds, '\n')) end
  end
  for _, id in ipairs(run.outdated or {}) do
    results.deleteRecord(id)
  end
  if run.results then results.writeSuccesses(run.results, resultMs) end
  if run.relayed then outbox.addAll(run.relayed, results.head('S', resultMs)) end
  for _, part in ipairs(run.campaigns or {}) do
    local campaign = campaigns.get(part.number)
    outcomes.addAll(campaign, part)
    if part.groups ~= '' then results.announce(part.groups) end
    campaigns.count(campaign, 'succeeded', part.count)
  end
  history.add('succeeded', run.count)
end

-- Ends the campaigns whose last requests this script has ended. Gives true if a callback is to be delivered.
function M.endCampaigns()
  return meta.campaignCount > 0 and campaigns.save()
end

local function revokedError(why)
  return { json = '{"name":"RevokedError","message":"the request was ' .. why .. '"}' }
end

-- The ending of a request that `revoke()` ended. Its result is always kept, so that a second call agrees.
function M.revoked()
  return { code = 'X', error = revokedError('revoked'), keepsResult = true }
end

function M.cancelled()
  return { code = 'X', error = revokedError('cancelled with its campaign'), keepsResult = true }
end

function M.keepsResult(flags, ignoreResult)
  return line.has(flags, format.KEEPS_RESULT) or not (ignoreResult or line.has(flags, format.IGNORES_RESULT))
end

local function dropped(request, error, ignoreResult)
  local _, flags = line.header(request.line)
  return { code = 'X', error = error, keepsResult = M.keepsResult(flags, ignoreResult) }
end

-- Gives a function that gives the ending of a request which is found to have run before Redis went back in time. It
-- may still be running, in a take whose id Redis has lost. So its letter is provisional, and the true outcome can
-- replace it.
function M.ranBefore(ignoreResult)
  local why = 'this request was taken to run, and then Redis lost the record of that.'
  local error = { json = '{"name":"WorkerLostError","message":"' .. why .. '"}', group = 'WorkerLostError: ' .. why }
  return function(request)
    local _, flags = line.header(request.line)
    local keepsResult = M.keepsResult(flags, ignoreResult)
    return { code = 'F', error = error, mayHaveRun = true, lostIn = 'a forgotten take', keepsResult = keepsResult }
  end
end

-- Gives a function that gives the ending of each request of a purge.
function M.purged(ignoreResult)
  local error = revokedError('purged')
  return function(request)
    return dropped(request, error, ignoreResult)
  end
end

function M.superseded(request)
  local json = '{"name":"SupersededError","message":"a later request with the same collapseKey replaced this one"}'
  return dropped(request, { json = json }, (task.rule() or {}).ignoreResult)
end

-- Keeps a message that was never admitted as a dead letter. `caller` is a line under which the outbox says why.
function M.refuse(text, error, caller)
  letters.add({ line = text, readyAt = task.wall, offset = 0 }, { error = error })
  if caller then outbox.add(caller, results.head('F', 0) .. error.json) end
  history.add('failed', 1)
end

-- The inverse, for a replay or a corrected loss. The caller then admits the request, or ends it anew.
function M.undo(letter)
  letters.remove(letter)
  results.delete(letter.id)
  if letter.collapseKey and not letter.isSuperseded then collapse.set(letter.collapseKey, letter.id) end
  local campaign = campaigns.ofLane(letter.tag)
  if not campaign then return end
  outcomes.remove(campaign, letter.id)
  campaigns.count(campaign, 'failed', -1)
end

return M
