-- The fabric config: the settings that all nodes share. It is stored in partition 0.

-- Returns the config. With two arguments it first does a compare-and-set: it stores the second if the config is absent
-- or equals the first.
function steps.fabric_config(at, stop)
  local key = PREFIX .. 'fabric'
  if at < stop and (call('GET', key) or ARGV[at]) == ARGV[at] then
    call('SET', key, ARGV[at + 1])
  end
  return call('GET', key)
end
