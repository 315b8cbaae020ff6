-- The less common writes that make a key's new value from its old one. The key keeps its TTL.

local MAX_VALUE_BYTES, MAX_LOGGED_APPEND_BYTES = 64 * 2 ^ 20, 128 * 2 ^ 20 -- as in base/limits.py and the contract
local logged_append_bytes = 0

function steps.append(at)
  local db, key, suffix = ARGV[at], ARGV[at + 1], ARGV[at + 2]
  local entry, _, deadline = find_entry(db, key)
  local size = (entry and #entry - 16 or 0) + #suffix
  if size > MAX_VALUE_BYTES then
    return { err = 'INVALID string exceeds maximum allowed size (proto-max-bulk-len)' }
  elseif watched > 0 and find_log(db .. ':' .. map_of(key)) then
    if logged_append_bytes + size > MAX_LOGGED_APPEND_BYTES then
      return { err = 'OVERLOADED 100 too many appends to large watched values at once: nothing was done' }
    end
    logged_append_bytes = logged_append_bytes + size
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
