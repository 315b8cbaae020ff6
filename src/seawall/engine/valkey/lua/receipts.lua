-- Receipts: the results of steps that may be sent again, by a client through any node, or by a node after a failover.
-- Each sender has a hash of them, which Valkey drops some minutes after its last write here.
--
-- A refused step must not be applied when it is sent again, if the steps behind it were. A node's steps all reach this
-- script, so their refusals are stored as results. A client's may not, so its hash also holds its latest request for
-- each order key: see engine/ordering.py.

-- A sender's lowest open request, its highest request, the results held, the count at which to prune, and when the
-- hash's TTL was renewed.
local SUMMARY = '>ddddd'
local KEPT_MS, RENEW_MS, MAX_RESULTS = 660000, 60000, 100000
local UNORDERED = 0
-- The field of an order key's latest request. It starts with NEVER, so that no node prunes it as an old result.
local LATEST = '>dI4'

local senders = {}

local function sender_of(name)
  local sender = senders[name]
  if not sender then
    local key = PREFIX .. 'receipts:' .. name
    local summary = call('HGET', key, '') or pack(SUMMARY, 0, 0, 0, 16, 0)
    sender = { key = key, fields = {}, results = {}, latest = {} }
    sender.lowest_open, sender.highest, sender.count, sender.prune_at, sender.renewed = unpack_struct(SUMMARY, summary)
    senders[name] = sender
  end
  return sender
end

local function prune(sender)
  local old, old_latest = {}, {}
  for _, field in ipairs(call('HKEYS', sender.key)) do
    if #field == 8 and unpack_struct('>d', field) < sender.lowest_open then
      old[#old + 1] = field
    elseif #field > 8 and unpack_struct('>d', call('HGET', sender.key, field)) < sender.lowest_open then
      old_latest[#old_latest + 1] = field
    end
  end
  call_with_all('HDEL', sender.key, old)
  call_with_all('HDEL', sender.key, old_latest)
  sender.count = sender.count - #old
  sender.prune_at = math.min(16 + 2 * sender.count, MAX_RESULTS)
end

local function latest_request(sender, order)
  if sender.latest[order] then
    return sender.latest[order]
  end
  local packed = call('HGET', sender.key, pack(LATEST, NEVER, order))
  return packed and unpack_struct('>d', packed) or 0
end

-- Runs a step, unless this sender's request has a receipt. Returns the step's result, or the stored one.
local function once(name, request, lowest_open, order, step, at, stop)
  local sender, field = sender_of(name), pack('>d', request)
  if request <= sender.highest then
    local earlier = sender.results[field] or call('HGET', sender.key, field)
    if earlier and request >= sender.lowest_open then
      return cmsgpack.unpack(earlier)
    end
  end
  if lowest_open > sender.lowest_open then
    sender.lowest_open = lowest_open
    if sender.count >= sender.prune_at then
      prune(sender)
    end
  end
  if request < sender.lowest_open then
    return { err = format('INVALID request %d is below the floor that its client gave in SW.DONE', request) }
  elseif request < sender.highest and order ~= UNORDERED and request < latest_request(sender, order) then
    local cause = "this client's later write to the same map or topic was applied first"
    return { err = 'OVERLOADED 100 ' .. cause .. ': nothing was done' }
  elseif name ~= node and sender.count >= MAX_RESULTS then
    return { err = 'OVERLOADED 100 too many writes are waiting to be confirmed by their client' }
  end
  local result = step(at, stop)
  if name == node or type(result) ~= 'table' or not result.err then
    local packed, fields = cmsgpack.pack(result), sender.fields
    sender.results[field], fields[#fields + 1], fields[#fields + 2] = packed, field, packed
    sender.highest, sender.count = math.max(sender.highest, request), sender.count + 1
    if order ~= UNORDERED and request > sender.lowest_open then -- the lowest open request cannot have overtaken one
      sender.latest[order] = request
    end
    if #packed > 1024 then
      sender.prune_at = 0
    end
  end
  return result
end

local function save_receipts(sender)
  local fields, renew = sender.fields, now_ms - sender.renewed > RENEW_MS
  for order, request in pairs(sender.latest) do
    fields[#fields + 1], fields[#fields + 2] = pack(LATEST, NEVER, order), pack('>d', request)
  end
  fields[#fields + 1] = ''
  fields[#fields + 1] =
    pack(SUMMARY, sender.lowest_open, sender.highest, sender.count, sender.prune_at, renew and now_ms or sender.renewed)
  call_with_all('HSET', sender.key, fields)
  if renew then
    call('PEXPIRE', sender.key, KEPT_MS)
  end
end
