-- Find a job an answer, or a leader to follow, or make it the leader. Follows cache.lua.
--
-- ARGV[4]  1 if the job has waited for a leader
-- ARGV[5]  milliseconds for which a leader counts as alive unless it renews

local followers_answer = ARGV[4] == '1' and redis.call('GET', shared)
if followers_answer then return { 'shared', followers_answer } end

local reply, leading = unpack(redis.call('MGET', entry, leader))
if reply and ttl > 0 then
  local own, totals = read_details(entry)
  if own and now - own.at < ttl then
    own.hits, totals.hits = own.hits + 1, totals.hits + 1
    write_details(own, totals)
    return { 'cache', reply }
  end
end

if leading and leading ~= job then
  redis.call('SET', wanted, 1, 'EX', 900)
  redis.call('DEL', shared) -- An earlier leader's.
  return { 'follow' }
end
redis.call('SET', leader, job, 'PX', ARGV[5])
return { 'lead' }
