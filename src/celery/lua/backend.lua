-- This runs on Celery's result backend.
local M = {}
local call = redis.call

-- Stores results, and wakes those who wait for them. A worker that froze may write a page long after later ones were
-- written, so each result starts with the stamp of its page, and an older one does not replace it. An end replaces a
-- RETRY regardless, so that no jump of a clock can leave a caller waiting.
function M.store(args)
  for i, key in ipairs(args.resultKeys) do
    local json = args.results[i]
    local oldStamp, oldState = call('GETRANGE', key, '0', '63'):match('^{"sheaf_stamp":(%d+),"status":"(%u+)"')
    local isStale = oldStamp and tonumber(oldStamp) > args.stamp
    if not isStale or (oldState == 'RETRY' and not json:find('^[^,]*,"status":"RETRY"')) then
      call('SET', key, json, 'PX', args.resultMs)
      call('PUBLISH', key, json)
    end
  end
end

-- A full Redis refuses any write that needs memory, even one that would change nothing.
function M.tryWriting(args)
  call('SET', args.absent, '', 'XX')
end

return M
