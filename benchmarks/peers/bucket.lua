-- Takes quota from every bucket, and returns the seconds until it may be used.
-- KEYS: the buckets.
-- ARGV: 1 to reserve quota that is not there yet, or 0 to take nothing then; the burst in seconds;
--       and for each bucket, the seconds' worth of quota wanted.
-- A bucket is stored as the time at which it is full again.
local reserve, burst = ARGV[1] == "1", tonumber(ARGV[2])
local time = redis.call("TIME")
local now = time[1] + time[2] / 1e6

local wait, full_at = 0, {}
for i, key in ipairs(KEYS) do
  full_at[i] = math.max(now, tonumber(redis.call("GET", key)) or 0)
  -- More than the bucket holds goes when it is full, and leaves a debt.
  wait = math.max(wait, full_at[i] - now + math.min(tonumber(ARGV[i + 2]), burst) - burst)
end

if reserve or wait < 1e-6 then
  for i, key in ipairs(KEYS) do
    redis.call("SET", key, string.format("%.6f", full_at[i] + ARGV[i + 2]))
  end
end
return string.format("%.6f", wait < 1e-6 and 0 or wait)
