-- May this job call the provider now? If so, take its quota. Follows breakers.lua.
--
-- given.job, given.account, given.priority
-- given.amounts   what the call takes from each bucket
-- given.generous  what it would take with a larger cap, which it gets if the quota can spare that
-- given.may_owe   it gets the larger cap whenever no job waits, though that leaves a debt
-- given.chosen_cap  the cap that `amounts` is for, which the dispatcher assumes of other jobs
-- given.released  it has already waited in the backlog
-- given.reserve   it may take quota this many seconds ahead, and sleep until then
-- given.lease     how long its permit under max_concurrency lasts unless renewed
-- given.open_for  how long one probe keeps others from probing

state.chosen_cap = given.chosen_cap or state.chosen_cap

local cause, breaker = open_cause()
if cause then
  return answer({
    open = cause,
    answered = state.has_answered == true,
    down_for = now - (breaker.down_since or now),
    probing = breaker.open_until ~= nil and breaker.probing == true,
  })
end

local backlog = tonumber(waiting_priority or 99)
if backlog < given.priority or (backlog == given.priority and not given.released) then
  return answer({ throttled = 'turn' })
end
local others = max_concurrency and in_flight()
if max_concurrency and others >= max_concurrency then
  return answer({ throttled = 'max_concurrency' })
end

local amounts, typical_output = given.amounts, state.typical_output
local wait, binding, pace = pause, 'rate_limit', 0
for limit, rate in pairs(rates) do
  local until_enough = (needed(limit, amounts[limit]) - state[limit]) / rate
  if until_enough > wait + 1e-6 then wait, binding = until_enough, limit end
  pace = math.max(pace, amounts[limit] / rate)
end
if wait > given.reserve then
  return answer({ throttled = binding, wait = wait, pace = pace, typical_output = typical_output })
end

-- A rate learned from 429s may stand for a token quota that the provider does not state.
local function can_spare(generous)
  if state.learned and not rates.tpm and generous.tpm > amounts.tpm then return false end
  for limit, rate in pairs(rates) do
    if generous[limit] > amounts[limit] then
      local capacity = rate * given.burst
      local enough = math.min(generous[limit] + headroom(limit), math.max(generous[limit], capacity))
      local may_owe = given.may_owe and not waiting_priority
      if state[limit] < enough and not may_owe then return false end
    end
  end
  return true
end
local is_generous = given.generous and can_spare(given.generous)
if is_generous then amounts = given.generous end

for limit in pairs(rates) do state[limit] = state[limit] - amounts[limit] end
count('sent', 1, now)
if max_concurrency then
  redis.call('ZADD', KEYS[2], now + given.lease, given.job)
  redis.call('EXPIRE', KEYS[2], math.ceil(2 * given.lease))
end

-- Count the call in a tally, and return its number there.
local function begin(tally)
  tally.begun = tally.begun + 1
  return tally.begun
end

-- Whether the call probes this breaker. If so, no other may until it has had its time.
local function take_probe(each)
  if not (each and each.open_until) then return false end
  each.open_until, each.probing = now + given.open_for, true
  return true
end

local ticket = { number = begin(calls), probe = take_probe(shared), own_probe = take_probe(own) }
ticket.own_number = own and begin(own) or ticket.number
if now >= (state.overrun_until or 0) then state.overrun = nil end
return answer({
  at = now,
  wait = wait,
  probe = ticket.probe or ticket.own_probe,
  ticket = ticket,
  crowd = learned_from and { max_concurrency, others + 1 },
  is_generous = is_generous,
  typical_output = typical_output,
  overrun = state.overrun or {},
})
