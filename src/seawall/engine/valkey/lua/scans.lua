-- Steps on a whole map or database, and on sizes.

-- The range of a map's scores in the scan order. With no map, the range of the whole database.
local function places_of(map)
  if not map then
    return 0, NEVER
  end
  local first = first_place(map)
  return first, first + 2 ^ 28 - 1
end

function steps.count(at, stop)
  see(math.max(born, gone))
  if at == stop then
    return call('HLEN', PREFIX .. 'entries:' .. ARGV[at])
  end
  return tonumber(call('HGET', PREFIX .. 'counts:' .. ARGV[at], ARGV[at + 1]) or 0)
end

function steps.measure(at)
  local size = call('HSTRLEN', PREFIX .. 'entries:' .. ARGV[at], ARGV[at + 1])
  return size > 0 and size - 16
end

local SMALL_ENTRY_BYTES = 4096

-- The size of a key's value, or nothing if it is absent or has expired. A large value is not copied to find that out.
local function size_of_value(db, key)
  local size = call('HSTRLEN', PREFIX .. 'entries:' .. db, key)
  if size > SMALL_ENTRY_BYTES and tonumber(call('ZSCORE', PREFIX .. 'expiry:' .. db, key) or NEVER) > now_ms then
    see(last) -- its version was not read, so it may be the newest write
    return size - 16
  end
  return find_entry(db, key) and size - 16
end

-- Returns the place to go on from (-1 at the end), the head of the map's log, and then keys and values in turn.
--   cut          a stamp that makes it a snapshot: entries written later are left out
--   whole        return all of the partition's entries, or nothing if they do not fit
--   with_values  if false, return each value's size in its place
function steps.scan(at, stop)
  local db, whole, with_values = ARGV[at], ARGV[at + 5] == '1', ARGV[at + 6] == '1'
  local map = at + 7 == stop and ARGV[stop]
  local from, count = tonumber(ARGV[at + 1]), tonumber(ARGV[at + 2])
  local room, cut = tonumber(ARGV[at + 3]), tonumber(ARGV[at + 4])
  local order, entries = PREFIX .. 'order:' .. db, PREFIX .. 'entries:' .. db
  local low, high = places_of(map)
  low = math.max(low, from)
  if whole and call('ZCOUNT', order, low, high) > count then
    return false
  end
  local log = cut and find_log(db .. ':' .. map)
  see(log and log.used or gone)
  local page, visited, previous = { -1, log and log.head or 0 }, 0, nil
  repeat
    local rows = call('ZRANGEBYSCORE', order, low, high, 'WITHSCORES', 'LIMIT', visited, count + 1)
    for i = 1, #rows, 2 do
      local key, place = rows[i], tonumber(rows[i + 1])
      if whole and (with_values and call('HSTRLEN', entries, key) or 0) + #key >= room then
        return false
      elseif place ~= previous and (visited >= count or room <= 0) then
        page[1] = place
        return page
      end
      visited, previous = visited + 1, place
      local is_wanted = not map or map_of(key) == map
      if is_wanted and not with_values then
        local size = size_of_value(db, key)
        if size then
          page[#page + 1], page[#page + 2], room = key, size, room - #key
        end
      elseif is_wanted then
        local entry, version = find_entry(db, key)
        if entry and version <= (cut or NEVER) then
          page[#page + 1] = cut and own_key(map, key) or key
          page[#page + 1] = entry:sub(17)
          room = room - #key - #entry
        end
      end
    end
  until #rows < 2 * (count + 1)
  return page
end

function steps.clear(at, stop)
  local followed = watched > 0 and call('SMEMBERS', PREFIX .. 'watched') or {}
  for i = at, stop do
    local db = ARGV[i]
    for _, name in ipairs(followed) do
      local map = name:match('^' .. db .. ':(.*)$')
      for _, key in ipairs(map and call('ZRANGEBYSCORE', PREFIX .. 'order:' .. db, places_of(map)) or {}) do
        if map_of(key) == map then
          log_change(db, key, nil)
        end
      end
    end
    call('UNLINK', PREFIX .. 'entries:' .. db, PREFIX .. 'order:' .. db, PREFIX .. 'counts:' .. db,
      PREFIX .. 'expiry:' .. db, PREFIX .. 'used:' .. db)
  end
  gone = next_stamp()
  return 0
end
