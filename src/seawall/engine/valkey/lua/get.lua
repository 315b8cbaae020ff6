-- Reading entries. set.lua says how they are stored.

local function see(stamp)
  if stamp > seen then
    seen = stamp
  end
end

-- Returns the stored entry, whose value starts at byte 17, its version and its deadline. Returns nothing if the key is
-- absent or has expired.
local function find_entry(db, key)
  local entry = call('HGET', PREFIX .. 'entries:' .. db, key)
  if entry then
    local version, deadline = unpack_struct('>dd', entry)
    see(version) -- even if it has expired, it hides the value that it replaced
    if deadline == 0 or deadline > now_ms then
      return entry, version, deadline
    end
  end
  see(gone)
end

local NO_ROOM = { err = 'NOROOM for the reply' }

function steps.get(at, stop)
  local values = {}
  for i = at + 1, stop do
    if reply_room < 0 then
      return NO_ROOM
    end
    local entry = find_entry(ARGV[at], ARGV[i])
    reply_room = reply_room - (entry and #entry or 0)
    values[i - at] = entry and entry:sub(17) or false
  end
  return values
end
