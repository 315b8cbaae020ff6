-- Stored cursors: a hash for each topic that has durable receivers.

local CURSOR, MAX_CURSORS = '>dddd', 100000 -- number, claim, TTL, and when it expires
local TAKEN_OVER = { err = 'TAKENOVER the durable receiver was taken over by a newer subscription, or removed' }

local function find_cursor(log_name, name)
  local cursor = call('HGET', PREFIX .. 'cursors:' .. log_name, name)
  if cursor and select(4, unpack_struct(CURSOR, cursor)) > now then
    return unpack_struct(CURSOR, cursor)
  end
end

local function delete_cursor(log_name, name)
  cursor_count = cursor_count - call('HDEL', PREFIX .. 'cursors:' .. log_name, name)
  if call('EXISTS', PREFIX .. 'cursors:' .. log_name) == 0 then
    call('SREM', PREFIX .. 'durable', log_name)
  end
end

local function report_of(log, name, number, claim, expires)
  return { log.name, name, format('%x.%x', log.birth, era), number, log.head + log.count, claim, expires }
end

-- The number after which stored cursors keep the log's events. Those that have expired are deleted.
local function lowest_cursor(log)
  local lowest, cursors = NEVER, cursor_count > 0 and call('HGETALL', PREFIX .. 'cursors:' .. log.name) or {}
  for i = 1, #cursors, 2 do
    local number, _, _, expires = unpack_struct(CURSOR, cursors[i + 1])
    if expires > now then
      lowest = math.min(lowest, number)
    else
      delete_cursor(log.name, cursors[i])
    end
  end
  return lowest
end

function steps.claim(at)
  local name, ttl, wanted = ARGV[at + 1], ARGV[at + 2] * 1000, tonumber(ARGV[at + 3])
  local number, claim = find_cursor(ARGV[at], name)
  if wanted > 0 and wanted ~= claim then
    return TAKEN_OVER
  elseif not claim and cursor_count >= MAX_CURSORS then
    return { err = 'FULL the topic shares a partition with 100,000 durable receivers: remove some' }
  end
  local log = ensure_log(ARGV[at])
  number, claim = number or log.head + log.count, wanted > 0 and wanted or next_stamp()
  local cursor = pack(CURSOR, number, claim, ttl, now + ttl)
  cursor_count = cursor_count + call('HSET', PREFIX .. 'cursors:' .. log.name, name, cursor)
  call('SADD', PREFIX .. 'durable', log.name)
  return report_of(log, name, number, claim, now + ttl)
end

function steps.save(at)
  local log, name = find_log(ARGV[at]), ARGV[at + 1]
  local number, claim, ttl = find_cursor(ARGV[at], name)
  if not log or claim ~= tonumber(ARGV[at + 2]) then
    return TAKEN_OVER
  end
  number = math.min(tonumber(ARGV[at + 3]) or number, log.head + log.count)
  call('HSET', PREFIX .. 'cursors:' .. log.name, name, pack(CURSOR, number, claim, ttl, now + ttl))
  return 1
end

function steps.drop(at)
  local was_there = find_cursor(ARGV[at], ARGV[at + 1])
  delete_cursor(ARGV[at], ARGV[at + 1])
  return was_there and 1 or 0
end

function steps.cursors()
  local found = {}
  for _, log_name in ipairs(call('SMEMBERS', PREFIX .. 'durable')) do
    local cursors = call('HGETALL', PREFIX .. 'cursors:' .. log_name)
    for i = 1, #cursors, 2 do
      local number, claim, _, expires = unpack_struct(CURSOR, cursors[i + 1])
      if expires > now then
        found[#found + 1] = report_of(find_log(log_name), cursors[i], number, claim, expires)
      end
    end
  end
  return found
end
