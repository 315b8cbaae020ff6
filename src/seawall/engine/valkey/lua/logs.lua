-- Logs: a stream for each topic, and for each followed map's changes in this partition.
--
-- All that a call adds to a log is one entry, or a few if it is large. An entry's id is the number of its last event,
-- and its body is each event's key and value in MessagePack.

local LOG, ENTRY = '>dddddddddd', '>ddddd'
local ENTRY_BYTES, ECHO_BYTES, MAP_HISTORY_AGE = 384 * 1024, 1024 * 1024, 60 * 1000000
local STREAM_COST = 4500

-- The logs that this call has loaded, those that it has changed, and the new entries that it reports to the node.
local logs, touched, news = {}, {}, {}

local function is_topic(name)
  return name:byte() == 116 -- 't'
end

local function age_of(log)
  return is_topic(log.name) and history_age or MAP_HISTORY_AGE
end

-- The bytes of memory that a log takes. Valkey allocates 4 KB for a stream's first entry, however small that is.
local function cost_of(log)
  return log.head_offset - log.start_offset + (log.head > log.start and STREAM_COST or 0)
end

local function log_from(name, ...)
  local log = { name = name, count = 0, size = 0, bodies = {} }
  log.birth, log.head, log.head_offset, log.start, log.start_offset, log.start_era, log.start_stamp, log.used,
    log.visit, log.followers = ...
  log.held = cost_of(log)
  return log
end

local function find_log(name)
  local log = logs[name]
  if log == nil then
    local state = call('HGET', PREFIX .. 'logs', name)
    log = state and log_from(name, unpack_struct(LOG, state))
    logs[name] = log
  end
  return log
end

-- Marks the log to be saved when the call ends.
local function touch(log)
  if not log.touched then
    log.touched, touched[#touched + 1] = true, log
  end
end

-- Schedules the log's next visit, at which cleanup.lua trims or deletes it.
local function visit_at(log, stamp)
  touch(log)
  log.visit = stamp
  call('ZADD', PREFIX .. 'visits', stamp, log.name)
  cleanup_at(stamp)
end

local function ensure_log(name)
  local log = find_log(name)
  if not log then
    log = log_from(name, next_stamp(), 0, 0, 0, 0, 0, 0, last, 0, 0)
    logs[name] = log
    visit_at(log, now + age_of(log))
  end
  return log
end

local function write_entry(log)
  local stamp, body = next_stamp(), table.concat(log.bodies)
  local header = pack(ENTRY, log.head, log.head_offset, log.size, stamp, era)
  call('XADD', PREFIX .. 'log:' .. log.name, format('%d-0', log.head + log.count), 'h', header, 'b', body)
  if log.followers > 0 or pattern_nodes > 0 then
    local echo = #body <= ECHO_BYTES and body
    news[#news + 1] =
      { log.followers, log.name, log.birth, log.head, log.count, log.head_offset, log.size, stamp, echo }
    log.has_news = true
  end
  if log.head == log.start then
    call('ZADD', PREFIX .. 'spare', stamp, log.name) -- see room.lua
    if log.visit > stamp + age_of(log) then
      visit_at(log, stamp + age_of(log))
    end
  end
  log.head, log.head_offset, log.used = log.head + log.count, log.head_offset + log.size, stamp
  log.count, log.size, log.bodies = 0, 0, {}
end

local function add_events(log, count, size, body)
  touch(log)
  log.count, log.size, log.bodies[#log.bodies + 1] = log.count + count, log.size + size, body
  if log.size >= ENTRY_BYTES then
    write_entry(log)
  end
end

local function save_log(log)
  if log.count > 0 then
    write_entry(log)
  end
  local held = cost_of(log)
  log_bytes = log_bytes + held - log.held
  if select(2, math.frexp(held)) ~= select(2, math.frexp(log.held)) then
    call('ZADD', PREFIX .. 'sizes', held, log.name)
  end
  if log.head_offset - log.start_offset > history_bytes and log.visit > now + 1000000 then
    visit_at(log, now)
  end
  if log.has_news then
    call('ZADD', PREFIX .. 'recent', next_stamp(), log.name)
  end
  local state = pack(LOG, log.birth, log.head, log.head_offset, log.start, log.start_offset, log.start_era,
    log.start_stamp, log.used, log.visit, log.followers)
  call('HSET', PREFIX .. 'logs', log.name, state)
end

function steps.publish(at, stop)
  local log = ensure_log(ARGV[at])
  for i = at + 1, stop, 3 do
    add_events(log, tonumber(ARGV[i]), tonumber(ARGV[i + 1]), ARGV[i + 2])
  end
  return format('%x.%x-%d', log.birth, era, log.head + log.count)
end
