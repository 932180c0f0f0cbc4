-- These run on Celery's result backend, beside Python workers that return other parts of the same chord. A part is a
-- member of a sorted set, scored by its index, and whoever adds the last one sends the body.
local M = {}
local call = redis.call

-- Without `result_chord_ordered`, Python keeps the parts in a list.
local function isUnordered(args)
  return type(redis.pcall('ZCARD', args.parts)) ~= 'number'
end

-- Celery counts members, so a second outcome for one id would count as another part. `start` is how a member of that
-- id begins.
local function isReturned(args, part)
  for _, member in ipairs(call('ZRANGE', args.parts, part.index, part.index, 'BYSCORE')) do
    if member:sub(1, #part.start) == part.start then return true end
  end
  return false
end

function M.hasPart(args)
  return { isReturned = not isUnordered(args) and isReturned(args, args) }
end

-- Adds parts, and gives the whole chord to the outcome that adds the last. `closer` keeps that outcome's name, so it
-- gets the chord again if it is dispatched again after a crash. A later outcome of the same request gets nothing.
function M.returnParts(args)
  local isList = isUnordered(args)
  local size = tonumber(call('GET', args.size))
  size = size and size + (tonumber(call('GET', args.added)) or 0)
  for _, part in ipairs(args.rows) do
    local isNew = not isList and not isReturned(args, part) and call('ZADD', args.parts, part.index, part.member)
    if isList or (isNew and call('ZCARD', args.parts) == size) then call('SET', args.closer, part.name, 'NX') end
  end
  -- The size key has Celery's `result_expires`. If that is longer than `keptMs`, or unlimited, all the keys get it.
  local sizeMs = call('PTTL', args.size)
  local keptMs = string.format('%d', math.max(args.keptMs, sizeMs))
  for _, key in ipairs({ args.parts, args.size, args.added, args.closer }) do
    if sizeMs == -1 then
      call('PERSIST', key)
    else
      call('PEXPIRE', key, keptMs)
    end
  end

  local closer = call('GET', args.closer)
  for _, part in ipairs(args.rows) do
    if part.name == closer then
      local members = isList and {} or call('ZRANGE', args.parts, '0', '-1')
      return { closer = closer, isUnordered = isList, tree = call('GET', args.tree), members = members }
    end
  end
  return {}
end

return M
