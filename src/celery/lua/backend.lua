-- This runs on Celery's result backend.
local M = {}
local call = redis.call

-- Stores results, and wakes those who wait for them. A worker that froze may write a page of results long after later
-- pages were written. So each result starts with its page's stamp, and does not replace a result with a later stamp.
-- A final result always replaces a RETRY, so that a clock that steps back cannot leave a caller waiting.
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
