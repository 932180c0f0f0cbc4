-- The only way out. A request that has left its lane ends here, whoever ends it: its worker, a recovery, a revoke or a
-- purge. It owns results, dead letters, the removal of the id from the index, its claim, the outbox and the counts.
--
-- An `ending` has a `code` (store/results.ts), a `value` or an `error`, and `keepsResult`. A failure also has what
-- `letters.add` takes.
local format = require('format')
local history = require('history')
local ids = require('ids')
local letters = require('letters')
local line = require('line')
local outbox = require('outbox')
local results = require('results')
local task = require('task')

local M = {}

local COUNTED_AS = { S = 'succeeded', U = 'succeeded', F = 'failed', R = 'retried', X = 'revoked' }

local function relay(id, flags, record)
  outbox.add(line.has(flags, format.RENAMED) and id:match('^(.*)#') or id, record)
end

-- The other system keeps an error for each request, so only the first of those that share a long one gets it whole.
local function relayedError(error)
  local json = error.wasRelayed and error.brief or error.json
  error.wasRelayed = true
  return json
end

-- Tells callers where a request stands. It is also for a retry, which is no end.
function M.publish(id, flags, ending, resultMs)
  if ending.keepsResult then results.write(id, ending.code, ending.value, ending.error, resultMs) end
  if line.has(flags, format.RELAYED) then
    relay(
      id,
      flags,
      results.head(ending.code, resultMs) .. (ending.error and relayedError(ending.error) or ending.value or '')
    )
  end
  history.add(COUNTED_AS[ending.code], 1)
end

-- Only a failure needs more of `request.line` than its header.
function M.request(request, ending, resultMs)
  local id, flags = line.header(request.line)
  ids.drop(id)
  if line.has(flags, format.OWN_ID) then ids.claim(id, resultMs) end
  if ending.code == 'F' then letters.add(request, ending) end
  M.publish(id, flags, ending, resultMs)
end

-- Ends requests that succeeded, in bulk. store/bulk-outcomes.ts says what `run` has.
function M.successes(run, resultMs)
  ids.dropAll(run.placed, run.blocks)
  for _, id in ipairs(run.ownIds) do
    ids.claim(id, resultMs)
  end
  local head = results.head('S', resultMs)
  for _, group in ipairs(run.results) do
    local values = group[2]
    for i = 2, #values, 2 do
      values[i] = head .. values[i]
    end
    results.writeGroup(group[1], values, resultMs)
  end
  for _, relayed in ipairs(run.relayed) do
    local id, flags = line.header(relayed[1])
    relay(id, flags, head .. relayed[2])
  end
  history.add('succeeded', run.count)
end

local function revokedError(why)
  return { json = '{"name":"RevokedError","message":"the request was ' .. why .. '"}' }
end

-- The ending of a request that `revoke()` ended. Its result is always kept, so that a second call agrees.
function M.revoked()
  return { code = 'X', error = revokedError('revoked'), keepsResult = true }
end

function M.keepsResult(flags, ignoreResult)
  return line.has(flags, format.KEEPS_RESULT) or not (ignoreResult or line.has(flags, format.IGNORES_RESULT))
end

function M.purge(request, ignoreResult, resultMs)
  local _, flags = line.header(request.line)
  local ending = { code = 'X', error = revokedError('purged'), keepsResult = M.keepsResult(flags, ignoreResult) }
  M.request(request, ending, resultMs)
end

-- Keeps a message that was never admitted as a dead letter, and tells its callers outside Sheaf why.
function M.refuse(text, error, callers)
  letters.add({ line = text, readyAt = task.wall, offset = 0 }, { error = error })
  for _, caller in ipairs(callers) do
    outbox.add(caller, results.head('F', 0) .. error.json)
  end
  history.add('failed', 1)
end

-- The inverse, for a replay or a corrected loss. The caller then admits the request, or ends it anew.
function M.undo(letter)
  letters.remove(letter)
  results.delete(letter.id)
end

return M
