-- Logs: a stream for each topic, and for each followed map's changes in this partition.
--
-- All that a call adds to a log is one entry, or a few if it is large. An entry's id is the number of its last event,
-- and its body is each event's key and value in MessagePack.

local LOG, ENTRY, NEWS = '>dddddddddd', '>ddddd', '>ddddddd'
local ENTRY_BYTES, ECHO_BYTES, MAP_HISTORY_AGE = 384 * 1024, 1024 * 1024, 60 * 1000000
local STREAM_COST, LEAST_UNLISTED = 4500, 4
local LOGS_KEY = PREFIX .. 'logs'

-- The logs that this call has loaded, and those that it has changed.
local logs, touched = {}, {}
-- What it reports to the node about logs that some node hears: three items for each new entry, and the logs trimmed.
local news, trimmed = {}, {}
local recent = {} -- the logs that are in either, maybe more than once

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

-- The constructor names every field, since a table that grows later is built again.
local function log_from(name, birth, head, head_offset, start, start_offset, start_era, start_stamp, used, visit,
  followers)
  local log = {
    name = name, birth = birth, head = head, head_offset = head_offset, start = start, start_offset = start_offset,
    start_era = start_era, start_stamp = start_stamp, used = used, visit = visit, followers = followers,
    held = 0, touched = false,
    count = 0, size = 0, bodies = false, -- the events that are not yet in an entry: one body, or a list of several
  }
  log.held = cost_of(log)
  return log
end

local function find_log(name)
  local log = logs[name]
  if log == nil then
    local state = call('HGET', LOGS_KEY, name)
    log = state and log_from(name, unpack_struct(LOG, state))
    logs[name] = log
  end
  return log
end

-- Reads the fields of a hash that every `stride`th item of a list names, with one command for many.
local function get_all(key, list, at, stop, stride)
  local values
  for first = at, stop, stride * MOST_ITEMS do
    local fields = {}
    for i = first, math.min(first + stride * MOST_ITEMS - 1, stop), stride do
      fields[#fields + 1] = list[i]
    end
    local more = call('HMGET', key, unpack(fields))
    for i = 1, values and #more or 0 do
      values[#values + 1] = more[i]
    end
    values = values or more
  end
  return values or {}
end

local function load_logs(list, at, stop, stride)
  local states = get_all(LOGS_KEY, list, at, stop, stride)
  for i = 1, #states do
    local name, state = list[at + (i - 1) * stride], states[i]
    if logs[name] == nil then
      logs[name] = state and log_from(name, unpack_struct(LOG, state))
    end
  end
end

-- A `Report` of entries.py.
local function report_of(log)
  return { log.name, log.birth, log.start, log.start_offset, log.head, log.head_offset }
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
  local stamp, bodies = next_stamp(), log.bodies
  local body = type(bodies) == 'table' and table.concat(bodies) or bodies
  local header = pack(ENTRY, log.head, log.head_offset, log.size, stamp, era)
  call('XADD', PREFIX .. 'log:' .. log.name, format('%d-0', log.head + log.count), 'h', header, 'b', body)
  if log.followers > 0 or pattern_nodes > 0 then
    local at = #news
    news[at + 1] = log.name
    news[at + 2] = pack(NEWS, log.followers, log.birth, log.head, log.count, log.head_offset, log.size, stamp)
    news[at + 3] = #body <= ECHO_BYTES and body
    recent[#recent + 1] = log
  end
  if log.head == log.start then
    call('ZADD', PREFIX .. 'spare', stamp, log.name) -- see room.lua
    if log.visit > stamp + age_of(log) then
      visit_at(log, stamp + age_of(log))
    end
  end
  log.head, log.head_offset, log.used = log.head + log.count, log.head_offset + log.size, stamp
  log.count, log.size, log.bodies = 0, 0, false
end

local function add_events(log, count, size, body)
  touch(log)
  log.count, log.size = log.count + count, log.size + size
  local bodies = log.bodies
  if not bodies then
    log.bodies = body
  elseif type(bodies) == 'table' then
    bodies[#bodies + 1] = body
  else
    log.bodies = { bodies, body }
  end
  if log.size >= ENTRY_BYTES then
    write_entry(log)
  end
end

local function write_entries()
  for i = 1, #touched do
    local log = touched[i]
    if log.count > 0 and not log.deleted then
      write_entry(log)
    end
  end
end

local function save_states()
  local states, sizes, frexp = {}, {}, math.frexp
  for i = 1, #touched do
    local log = touched[i]
    if not log.deleted then
      local held = cost_of(log)
      local _, magnitude = frexp(held)
      local _, old_magnitude = frexp(log.held)
      log_bytes = log_bytes + held - log.held
      if magnitude ~= old_magnitude then
        sizes[#sizes + 1], sizes[#sizes + 2] = held, log.name
      end
      if log.head_offset - log.start_offset > history_bytes and log.visit > now + 1000000 then
        visit_at(log, now)
      end
      local at = #states
      states[at + 1] = log.name
      states[at + 2] = pack(LOG, log.birth, log.head, log.head_offset, log.start, log.start_offset, log.start_era,
        log.start_stamp, log.used, log.visit, log.followers)
    end
  end
  call_with_all('HSET', LOGS_KEY, states)
  call_with_all('ZADD', PREFIX .. 'sizes', sizes)
end

-- Returns the stamp and the names that `save_recent` last set aside for this node. The names are still packed.
local function unlisted_logs()
  local packed = call('HGET', PREFIX .. 'unlisted', node)
  if packed then
    return unpack_struct('>d', packed), packed:sub(9)
  end
  return 0
end

-- Lists the changed logs in `recent`, for the nodes' polls.
--
-- A log that only this node hears needs that only if this call's reply is lost. So a call that has many sets their
-- names aside, in the node's own field of `unlisted`, where its poll looks too. The next such call replaces them, and
-- first lists them if the node did not get that reply. They last as long as the node's lease.
local function save_recent()
  local names, listed, stamp = {}, {}, next_stamp()
  for i = 1, #recent do
    if not recent[i].deleted then
      names[#names + 1] = recent[i].name
    end
  end
  if #names < LEAST_UNLISTED or pattern_nodes > 0 then
    listed = names
  else
    local earlier_stamp, earlier = unlisted_logs()
    if earlier and (earlier_stamp <= heard_after or earlier_stamp > heard_last) then
      for _, name in ipairs(cmsgpack.unpack(earlier)) do
        listed[#listed + 1] = find_log(name) and name or nil
      end
    end
    local unlisted, all_pins = {}, get_all(PREFIX .. 'followers', names, 1, #names, 1)
    local own_name = cmsgpack.pack(node)
    for i = 1, #names do
      local is_own = all_pins[i] and logs[names[i]].followers == 1 and all_pins[i]:find(own_name, 2, true) == 2
      local list = is_own and unlisted or listed
      list[#list + 1] = names[i]
    end
    call('HSET', PREFIX .. 'unlisted', node, pack('>d', stamp) .. cmsgpack.pack(unlisted))
  end
  local members, score = {}, format('%d', stamp)
  for i = 1, #listed do
    members[2 * i - 1] = score
    members[2 * i] = listed[i]
  end
  call_with_all('ZADD', PREFIX .. 'recent', members)
end

-- Stores what the call has changed, with one command for all logs wherever Valkey has one. Returns the new entries and
-- a report of each trimmed log, or false if there are neither. If a stream could not be written, also returns why.
function save_logs()
  if not touched[1] then
    return false
  end
  local written, failure = pcall(write_entries) -- one damaged stream must not leave the others ahead of their states
  save_states()
  if recent[1] then
    save_recent()
  end
  if not written then
    return false, failure
  end
  local reports = {}
  for log in pairs(trimmed) do
    if not log.deleted then
      reports[#reports + 1] = report_of(log)
    end
  end
  return recent[1] ~= nil and { news, reports }
end

-- The arguments are threes: a topic's log, the count and size of some messages, and their body. Returns the position
-- of the last message.
function steps.publish(at, stop)
  if stop > at + 2 then
    load_logs(ARGV, at, stop, 3)
  end
  local log
  for i = at, stop, 3 do
    local count, size = unpack_struct('>I4I4', ARGV[i + 1])
    log = logs[ARGV[i]] or ensure_log(ARGV[i])
    add_events(log, count, size, ARGV[i + 2])
  end
  return format('%x.%x-%d', log.birth, era, log.head + log.count)
end
