-- What is stored of the fabric as a whole. Only partition 0 has it.

-- Gives it, after replacing it with the second argument if it is absent or is still the first.
function steps.fabric_config(at, stop)
  local key = PREFIX .. 'fabric'
  if at < stop and (call('GET', key) or ARGV[at]) == ARGV[at] then
    call('SET', key, ARGV[at + 1])
  end
  return call('GET', key)
end
