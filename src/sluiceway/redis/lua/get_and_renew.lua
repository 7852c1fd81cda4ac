-- Return the value of each key, or nil, and keep those that exist for longer.
--
-- ARGV[1]  seconds to keep them

local values = {}
for index, key in ipairs(KEYS) do
  values[index] = redis.call('GETEX', key, 'EX', ARGV[1])
end
return values
