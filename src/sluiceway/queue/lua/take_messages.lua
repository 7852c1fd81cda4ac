-- Take waiting messages, and return each with the name of its queue.
--
-- KEYS     the queues, the most urgent first
-- ARGV[1]  the most to take
local taken, most = {}, tonumber(ARGV[1])

for _, queue in ipairs(KEYS) do
  if #taken == most then break end
  local oldest = redis.call('LRANGE', queue, #taken - most, -1)
  if #oldest > 0 then redis.call('LTRIM', queue, 0, -#oldest - 1) end
  for i = #oldest, 1, -1 do taken[#taken + 1] = { queue, oldest[i] } end
end
return taken
