-- How many new jobs may be published at once. The others go to their backlog.
--
-- KEYS[1]    the dispatcher's offer, a hash: the free slots under each priority's rank, and the
--            highest priority that waits under each backlog's name and each held account's
-- KEYS[2..4] the queues
-- ARGV[1]    how long a queue may grow while there is no dispatcher
-- ARGV[2..]  for each partition: its backlog, priority, account's field, and number of jobs
local granted, queued = {}, {}

for i = 2, #ARGV, 4 do
  local line, priority, wanted = ARGV[i], tonumber(ARGV[i + 1]), tonumber(ARGV[i + 3])
  local count = 0
  local free, waiting, held = unpack(redis.call('HMGET', KEYS[1], priority, line, ARGV[i + 2]))
  if free then
    if not held and tonumber(waiting or 99) > priority then
      count = math.max(0, math.min(wanted, tonumber(free)))
      if count > 0 then redis.call('HINCRBY', KEYS[1], priority, -count) end
    end
  else
    queued[priority] = queued[priority] or redis.call('LLEN', KEYS[2 + priority])
    count = math.max(0, math.min(wanted, ARGV[1] - queued[priority]))
    queued[priority] = queued[priority] + count
  end
  granted[#granted + 1] = count
end
return granted
