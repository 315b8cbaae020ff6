-- Shared limits: for each limiter, a sorted set of its callers by when their debts are paid. A full one forgives the
-- smallest debt.
--
-- A score is whole microseconds since 1970, which leaves a double no room for a fraction. So a caller's fraction of a
-- microsecond, if it has one, is in a hash beside the set.

local MAX_CALLERS = 8192
local ROUNDING_US = 0.2 -- how far a debt may pass its ceiling, as in admission/buckets.py

local function forgive_callers(key, fractions)
  local paid = math.min(call('ZCOUNT', key, 0, now - 1), 100)
  local excess = math.max(paid, call('ZCARD', key) + 1 - MAX_CALLERS)
  if excess > 0 then
    call('HDEL', fractions, unpack(call('ZRANGE', key, 0, excess - 1)))
    call('ZREMRANGEBYRANK', key, 0, excess - 1)
  end
end

function steps.take(at)
  if FULL then
    return { err = NO_MEMORY }
  end
  local key, fractions = PREFIX .. 'limits:' .. ARGV[at], PREFIX .. 'fractions:' .. ARGV[at]
  local caller = redis.sha1hex(ARGV[at + 1]):sub(1, 14)
  local charge, ceiling = tonumber(ARGV[at + 2]), tonumber(ARGV[at + 3])
  local paid_at = tonumber(call('ZSCORE', key, caller))
  local stored_fraction = paid_at and tonumber(call('HGET', fractions, caller))
  local owes = paid_at and paid_at >= now
  local debt, fraction = owes and paid_at - now or 0, owes and stored_fraction or 0
  if debt + fraction + charge > ceiling + ROUNDING_US then
    return { 0, debt }
  end
  if not owes then
    forgive_callers(key, fractions)
  end
  fraction = fraction + charge % 1
  debt, fraction = debt + math.floor(charge) + math.floor(fraction), fraction % 1
  call('ZADD', key, now + debt, caller)
  local extends = call('PTTL', key) < debt / 1000 + 1
  if extends then
    call('PEXPIRE', key, math.ceil(debt / 1000) + 1000)
  end
  local added = 0
  if fraction > 0 then
    added = call('HSET', fractions, caller, fraction)
  elseif stored_fraction then
    call('HDEL', fractions, caller)
  end
  if extends or added == 1 then
    call('PEXPIRE', fractions, call('PTTL', key))
  end
  return { 1, debt }
end
