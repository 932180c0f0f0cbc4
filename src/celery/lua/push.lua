-- This runs on Celery's broker.
local M = {}
local call = redis.call

-- Adds each message to its list, unless its mark says that it was added before. Gives the positions, from 0, of those
-- whose list is a key of another type.
function M.once(args)
  local refused = {}
  for i, message in ipairs(args.messages) do
    local list, mark = args.listsAndMarks[2 * i - 1], args.listsAndMarks[2 * i]
    if type(redis.pcall('LLEN', list)) ~= 'number' then
      refused[#refused + 1] = i - 1
    elseif call('EXISTS', mark) == 0 then
      call('LPUSH', list, message)
      if args.listMs then call('PEXPIRE', list, args.listMs) end
      call('SET', mark, '', 'PX', args.markMs)
    end
  end
  return { refused = refused }
end

return M
