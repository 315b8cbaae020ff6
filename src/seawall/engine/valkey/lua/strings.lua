-- The less common writes that make a key's new value from its old one. The key keeps its TTL.
-- scripts.py defines the limits.

local appended_bytes = 0 -- what this call's appends have copied

-- The contract explains the budget. A call's share of it is in proportion to its share of the round's reply.
function steps.append(at)
  local db, key, suffix = ARGV[at], ARGV[at + 1], ARGV[at + 2]
  local copied = call('HSTRLEN', PREFIX .. 'entries:' .. db, key) + #suffix -- `find_entry` would itself copy it
  local share = copied <= SMALL_APPEND_BYTES and 2 or math.max(reply_room, 0) / MAX_REPLY_BYTES
  if appended_bytes > share * APPEND_BUDGET_BYTES then
    return { err = 'OVERLOADED 100 too many appends to large values at once: nothing was done' }
  end
  appended_bytes = appended_bytes + copied
  local entry, _, deadline = find_entry(db, key)
  local size = (entry and #entry - 16 or 0) + #suffix
  if size > MAX_VALUE_BYTES then
    return { err = 'INVALID string exceeds maximum allowed size (proto-max-bulk-len)' }
  end
  put(db, key, (entry and entry:sub(17) or '') .. suffix, deadline or 0)
  return size
end

-- Lua has no long double, so Valkey does the sum. It rejects 5 KiB or more, so no more of the value is copied.
function steps.incrementfloat(at)
  local db, key, scratch = ARGV[at], ARGV[at + 1], PREFIX .. 'sum'
  local entry, _, deadline = find_entry(db, key)
  call('SET', scratch, entry and entry:sub(17, 16 + 5 * 1024) or '0')
  local total = redis.pcall('INCRBYFLOAT', scratch, ARGV[at + 2])
  call('DEL', scratch)
  if type(total) == 'table' then
    return { err = 'INVALID ' .. total.err:gsub('^ERR ', '') }
  end
  put(db, key, total, deadline or 0)
  return total
end
