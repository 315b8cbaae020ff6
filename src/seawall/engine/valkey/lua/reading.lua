-- Reading a log, by number or by time.

-- The entry that has this event, or else the first after it.
local function entry_at(log, number)
  local row = call('XRANGE', PREFIX .. 'log:' .. log.name, format('%d', number), '+', 'COUNT', 1)[1]
  if row then
    local entry = { last = tonumber(row[1]:match('%d+')), body = row[2][4] }
    entry.after, entry.offset, entry.size, entry.stamp, entry.era = unpack_struct(ENTRY, row[2][2])
    return entry
  end
end

-- Binary search for the last entry that passes a test. All entries that pass must come before all that do not.
local function last_entry_that(log, passes)
  local found, low, high, middle = nil, log.start + 1, log.head, log.start + 1
  while low <= high do
    local entry = entry_at(log, middle)
    if passes(entry) then
      found, low = entry, entry.last + 1
    else
      high = entry.after
    end
    middle = math.floor((low + high) / 2)
  end
  return found
end

-- Whether a position still means the same event of this log. After two faults an event may have been lost and its
-- number used again, but only in a later era than the position's.
local function holds(log, birth, position_era, number)
  if not log or log.birth ~= birth or number > log.head then
    return false
  elseif position_era >= era then
    return true
  elseif number > log.start then
    return entry_at(log, number).era <= position_era
  end
  return number < log.start or log.start_era <= position_era
end

-- Returns a report of the log, the era, and about `room` bytes of entries after a position and up to number `up_to`.
function steps.read(at)
  local log, birth, position_era = find_log(ARGV[at]), tonumber(ARGV[at + 1]), tonumber(ARGV[at + 2])
  local after, up_to, room = tonumber(ARGV[at + 3]), tonumber(ARGV[at + 4]), tonumber(ARGV[at + 5])
  if not holds(log, birth or (log and log.birth), position_era or era, after) then
    return false
  end
  local found, wanted = { report_of(log), era }, 1
  up_to = math.min(up_to or NEVER, log.head)
  while after >= log.start and after < up_to and room > 0 do
    local rows = call('XRANGE', PREFIX .. 'log:' .. log.name, format('%d', after + 1), '+', 'COUNT', wanted)
    for _, row in ipairs(rows) do
      if after < up_to and room > 0 then
        local first, offset, size, stamp = unpack_struct(ENTRY, row[2][2])
        after, room = tonumber(row[1]:match('%d+')), room - size
        found[#found + 1] = { first, after - first, offset, size, stamp, row[2][4] }
        see(stamp)
        wanted = math.min(4 * #rows, 256, math.ceil(room / size))
      end
    end
  end
  return found
end

function steps.locate(at)
  local log, number = find_log(ARGV[at]), tonumber(ARGV[at + 3])
  if not holds(log, tonumber(ARGV[at + 1]), tonumber(ARGV[at + 2]), number) then
    return false
  end
  local entry = entry_at(log, number + 1)
  see(entry and entry.stamp or log.used)
  return { entry and entry.offset or log.head_offset, entry and entry.stamp or now }
end

-- Returns the number and offset that the log had reached at a stamp, or nothing if later events have been trimmed.
function steps.seek(at)
  local log, stamp = find_log(ARGV[at]), tonumber(ARGV[at + 1])
  if not log or log.start_stamp > stamp then
    return false
  end
  local entry = last_entry_that(log, function(each)
    return each.stamp <= stamp
  end)
  see(log.used)
  local number, offset = entry and entry.last or log.start, entry and entry.offset + entry.size or log.start_offset
  return { report_of(log), era, number, offset }
end
