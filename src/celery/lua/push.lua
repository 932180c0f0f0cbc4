-- This runs on Celery's broker.
local M = {}
local call = redis.call

-- Adds each message to its list, unless its mark says that it was added before.
function M.once(args)
  for i, message in ipairs(args.messages) do
    local list, mark = args.listsAndMarks[2 * i - 1], args.listsAndMarks[2 * i]
    if call('EXISTS', mark) == 0 then
      call('LPUSH', list, message)
      call('SET', mark, '', 'PX', args.markMs)
    end
  end
end

return M
