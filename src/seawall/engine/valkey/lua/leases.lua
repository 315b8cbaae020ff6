-- Leases. The lease on a key is that key's entry in the database 16 above, so the two share a partition. Its version is
-- its token, and its value is empty until a second caller tries to take it and so may be waiting.

local function leases_of(db)
  return format('%d', db + 16)
end

-- Returns the token if somebody may be waiting for the lease, and otherwise 0.
local function end_lease(leases, key, entry, token)
  remove(leases, key)
  return #entry > 16 and token or 0
end

function steps.acquire(at)
  local leases, key, expect = leases_of(ARGV[at]), ARGV[at + 1], tonumber(ARGV[at + 2])
  local _, version = find_entry(ARGV[at], key)
  if expect ~= ANY and expect ~= (version or 0) then
    return 0
  end
  local entry, token, deadline = find_entry(leases, key)
  if entry then
    store(leases, key, 'awaited', token, deadline)
    return -token
  end
  return RESERVE_SPENT and { err = NO_MEMORY } or put(leases, key, '', now_ms + ARGV[at + 3])
end

function steps.renew(at, stop)
  local leases, key, length = leases_of(ARGV[at]), ARGV[at + 1], tonumber(ARGV[at + 3])
  local entry, token = find_entry(leases, key)
  if token ~= tonumber(ARGV[at + 2]) then
    return { 0, 0 }
  end
  if stop > at + 3 then
    local is_job_state = ARGV[at + 6] == '1'
    if RESERVE_SPENT or (FULL and not is_job_state) then
      return { err = NO_MEMORY }
    end
    local ttl = tonumber(ARGV[at + 4])
    put(ARGV[at], key, ARGV[at + 5], ttl > 0 and now_ms + ttl or 0)
  end
  if length == 0 then
    return { 1, end_lease(leases, key, entry, token) }
  end
  store(leases, key, entry:sub(17), token, now_ms + length)
  return { 1, 0 }
end

function steps.revoke(at)
  local leases, key = leases_of(ARGV[at]), ARGV[at + 1]
  local entry, token = find_entry(leases, key)
  return { steps.delete(at, at + 1), entry and end_lease(leases, key, entry, token) or 0 }
end
