-- Runs the steps, stores what they changed, and replies. In ARGV, each step is its name, a header, and its
-- arguments. Its function gets the indexes of its first and last argument. scripts.py defines WRITES.

local function refuse()
  return { err = NO_MEMORY }
end

local results, at, argument_count = {}, 2, #ARGV
while at <= argument_count do
  local name, header = ARGV[at], ARGV[at + 1]
  if not steps[name] then
    define_other_steps()
  end
  local count, refused_from, request, lowest_open, order_at = unpack_struct('>I4Bdd', header)
  local step = fullness >= refused_from and refuse or steps[name]
  local first, stop = at + 2, at + 1 + count
  if request == 0 then
    results[#results + 1] = step(first, stop)
  elseif order_at > #header then
    results[#results + 1] = once(node, request, node_lowest_open, UNORDERED, step, first, stop)
  else
    local order, client_at = unpack_struct('>I4', header, order_at)
    results[#results + 1] = once('client:' .. header:sub(client_at), request, lowest_open, order, step, first, stop)
  end
  at = stop + 1
end

if WRITES then
  for _, log in ipairs(touched) do
    if not log.deleted then
      save_log(log)
    end
  end
  for _, sender in pairs(senders) do
    save_receipts(sender)
  end
  -- Written even if nothing else was: a WAIT covers what came before only on a connection that has just written.
  local state = pack(STATE, last, born, gone, safe, era, era_run, due, log_bytes, watched, pattern_nodes, cursor_count)
  call('SET', PREFIX .. 'state', state)
  seen = last
elseif seen <= safe then
  seen = 0
end
local trailer = pack('>ddddddddBB', now, seen, era, last, due, log_bytes, pattern_nodes, reply_room, lost and 1 or 0,
  hollow and 1 or 0)
return { results, news, trailer }
