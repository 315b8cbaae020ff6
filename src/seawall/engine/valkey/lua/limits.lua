-- Shared limits: for each limiter, a sorted set of its callers by when their debts are paid. A full one forgives the
-- smallest debt.

local MAX_CALLERS = 8192

function steps.take(at)
  if FULL then
    return { err = NO_MEMORY }
  end
  local key, caller = PREFIX .. 'limits:' .. ARGV[at], redis.sha1hex(ARGV[at + 1]):sub(1, 14)
  local charge, ceiling = tonumber(ARGV[at + 2]), tonumber(ARGV[at + 3])
  local debt = math.max(0, tonumber(call('ZSCORE', key, caller) or 0) - now)
  if debt + charge > ceiling then
    return { 0, debt }
  end
  if debt == 0 then
    local paid = math.min(call('ZCOUNT', key, 0, now), 100)
    local excess = math.max(paid, call('ZCARD', key) + 1 - MAX_CALLERS)
    if excess > 0 then
      call('ZREMRANGEBYRANK', key, 0, excess - 1)
    end
  end
  debt = debt + charge
  call('ZADD', key, now + debt, caller)
  if call('PTTL', key) < debt / 1000 then
    call('PEXPIRE', key, math.ceil(debt / 1000) + 1000)
  end
  return { 1, debt }
end
