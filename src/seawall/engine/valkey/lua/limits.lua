-- Shared limits: for each limiter, a sorted set of its callers by when their debts will be paid. A set that is full
-- forgives the smallest debt.
--
-- A score is whole microseconds since 1970, which leaves a double no room for a fraction. So a caller's fraction of a
-- microsecond, if it has one, is in a hash beside the set. That hash also holds the limiter's clock, which never goes
-- back: `time` is its reading at the last charge, and `lead` is how far it is ahead of the server's clock.

local MAX_CALLERS = 8192
local ROUNDING_US = 0.2 -- how far a debt may pass its ceiling, as in admission/rate/buckets.py

local function forgive_callers(key, details, moment)
  local paid = math.min(call('ZCOUNT', key, 0, moment - 1), 100)
  local excess = math.max(paid, call('ZCARD', key) + 1 - MAX_CALLERS)
  if excess > 0 then
    call('HDEL', details, unpack(call('ZRANGE', key, 0, excess - 1)))
    call('ZREMRANGEBYRANK', key, 0, excess - 1)
  end
end

function steps.take(at)
  local key, details = PREFIX .. 'limits:' .. ARGV[at], PREFIX .. 'limit-details:' .. ARGV[at]
  local caller = redis.sha1hex(ARGV[at + 1]):sub(1, 14)
  local charge, ceiling = tonumber(ARGV[at + 2]), tonumber(ARGV[at + 3])
  local last_moment, lead, stored_fraction = unpack(call('HMGET', details, 'time', 'lead', caller))
  local moment = now + (lead or 0)
  if last_moment and moment < tonumber(last_moment) then -- the clock was set back, or is a new primary's
    moment = tonumber(last_moment)
    call('HSET', details, 'lead', moment - now)
  end
  local paid_at = tonumber(call('ZSCORE', key, caller))
  if RESERVE_LOW and not paid_at then
    return { err = NO_MEMORY }
  end
  local owes = paid_at and paid_at >= moment
  local debt, fraction = owes and paid_at - moment or 0, owes and tonumber(stored_fraction) or 0
  if debt + fraction + charge > ceiling + ROUNDING_US then
    return { 0, debt }
  end
  if not owes then
    forgive_callers(key, details, moment)
  end
  fraction = fraction + charge % 1
  debt, fraction = debt + math.floor(charge) + math.floor(fraction), fraction % 1
  call('ZADD', key, moment + debt, caller)
  if fraction > 0 or stored_fraction then
    call('HSET', details, 'time', moment, caller, fraction)
  else
    call('HSET', details, 'time', moment)
  end
  local ttl_ms = call('PTTL', key)
  if ttl_ms < debt / 1000 + 1 or not last_moment then
    ttl_ms = math.max(ttl_ms, math.ceil(debt / 1000) + 1000)
    call('PEXPIRE', key, ttl_ms)
    call('PEXPIRE', details, ttl_ms)
  end
  return { 1, debt }
end
