-- Find the job that answers a request, and record that its caller is on this server.
--
-- ARGV[2]  this server
-- ARGV[3]  the id for a new job
--
-- Returns the id of a job whose caller has gone, else of a job that has just failed, else the new id.

local server, new_job = ARGV[2], ARGV[3]

local function first(low, high)
  return unpack(redis.call('ZRANGEBYSCORE', jobs, low, high, 'WITHSCORES', 'LIMIT', 0, 1))
end

-- Looks at one job of each server, so a thousand identical requests cost no more than one.
local function job_of_lost_server()
  local job, its_server = first('(0', '+inf')
  while job and is_listening(its_server) do
    job, its_server = first('(' .. its_server, '+inf')
  end
  return job
end

-- Workers would take this server's callers to have gone, so its job is left out of the registry.
if not is_listening(server) then
  return new_job
end

local job = first('-inf', '(-' .. now) or job_of_lost_server() or redis.call('GET', failed) or new_job
put(job, server)
return job
