-- Take waiting messages, and return each with the name of its queue.
--
-- KEYS     the queues, the most urgent first
-- ARGV[1]  the most to take
local taken, most = {}, tonumber(ARGV[1])

for _, queue in ipairs(KEYS) do
  while #taken < most do
    local message = redis.call('RPOP', queue)
    if not message then break end
    taken[#taken + 1] = { queue, message }
  end
end
return taken
