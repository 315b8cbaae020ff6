-- Expiry and retention. Valkey's own expiry is late and leaves no entry in a log, so none of the data uses it.

local SWEEP_KEYS, VISIT_LOGS, DATABASES, SECOND = 1000, 100, 32, 1000000 -- 16 of data, and their leases

local MAP_GRACE = 5 * SECOND -- for its followers to read a change, since they pin nothing

local function trim_through(log, entry)
  touch(log)
  if entry.last == log.head then
    call('DEL', PREFIX .. 'log:' .. log.name)
  else
    call('XTRIM', PREFIX .. 'log:' .. log.name, 'MINID', format('%d', entry.last + 1))
  end
  log.floor, log.floor_offset = entry.last, entry.offset + entry.size
  log.floor_era, log.floor_stamp = entry.era, entry.stamp
  log.has_news = log.has_news or (log.followers > 0 and is_topic(log.name))
end

-- Drops the followers whose leases have ended, and gives the lowest pin of the rest.
local function lowest_pin(log)
  local pins, lowest, dropped = pins_of(log), NEVER, false
  for follower, pin in pairs(pins) do
    if call('HEXISTS', PREFIX .. 'nodes', follower) == 1 then
      lowest = math.min(lowest, pin)
    else
      pins[follower], dropped = nil, true
    end
  end
  if dropped then
    save_pins(log, pins)
  end
  return is_topic(log.name) and lowest or NEVER
end

-- A log keeps its history, what a node pins up to the spool's age, and what a stored cursor pins. An expired cursor
-- keeps only the log's extent, by which its number still has a meaning.
local function visit(log)
  local age, pin, cursor = age_of(log), lowest_pin(log), lowest_cursor(log)
  if log.deleted then
    return
  end
  local unwanted = last_entry_that(log, function(entry)
    local old = now - entry.stamp
    local fits = log.head_offset - entry.offset <= history_bytes or (not is_topic(log.name) and old < MAP_GRACE)
    local is_history = old < age and fits
    return not (is_history or entry.last > cursor or (entry.last > pin and old < spool_age))
  end)
  if unwanted then
    trim_through(log, unwanted)
  end
  local soon = now + math.max(SECOND, math.floor(age / 60))
  if log.head_offset - log.floor_offset > history_bytes then
    visit_at(log, now + SECOND)
  elseif log.head > log.floor then
    visit_at(log, math.max(soon, entry_at(log, log.floor + 1).stamp + age))
  elseif log.followers > 0 or cursor < NEVER or has_expired_cursors(log) then
    visit_at(log, now + (is_topic(log.name) and age or 10 * age) + SECOND)
  elseif log.count > 0 or now - log.used < age then
    visit_at(log, math.max(soon, log.used + age))
  else
    delete_log(log)
  end
end

local function first_score(key)
  return tonumber(call('ZRANGE', key, 0, 0, 'WITHSCORES')[2] or NEVER)
end

function steps.chores()
  due = NEVER
  local room = SWEEP_KEYS
  for number = 0, DATABASES - 1 do
    local db = tostring(number)
    local expiry = PREFIX .. 'expiry:' .. db
    if first_score(expiry) < NEVER then
      for _, key in ipairs(call('ZRANGEBYSCORE', expiry, 0, now_ms, 'LIMIT', 0, room)) do
        room = room - 1
        if find_entry(db, key) then
          call('ZREM', expiry, key) -- it was written again with no TTL
        else
          remove(db, key)
        end
      end
      chores_at(first_score(expiry) * 1000)
    end
  end
  local names = call('ZRANGEBYSCORE', PREFIX .. 'visits', 0, now, 'LIMIT', 0, VISIT_LOGS)
  for _, name in ipairs(names) do
    visit(find_log(name))
  end
  chores_at(first_score(PREFIX .. 'visits'))
  return (room == 0 or #names == VISIT_LOGS) and 1 or 0 -- whether there is more
end

-- Trims the largest logs, whatever pins them, toward a total for the partition.
function steps.shrink(at)
  local excess = log_bytes - tonumber(ARGV[at])
  for _, name in ipairs(excess > 0 and call('ZREVRANGE', PREFIX .. 'sizes', 0, VISIT_LOGS) or {}) do
    local log = find_log(name)
    if log and log.head > log.floor then
      local from, cost = log.floor_offset, cost_of(log)
      local to = from + math.min(excess, (log.head_offset - from) / 2 + 1)
      trim_through(log, last_entry_that(log, function(entry)
        return entry.offset < to
      end))
      excess = excess - (cost - cost_of(log))
      if excess <= 0 or log.floor_offset - from > 64 * 1024 then
        break
      end
    end
  end
  return 0
end
