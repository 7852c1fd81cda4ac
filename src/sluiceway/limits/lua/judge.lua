-- Open and close breakers by how a call went. Follows breakers.lua, and ends report.lua.
--
-- given.blame   whose fault a failure is, if any: see `blame` in calls/recovery.py
-- given.denied  the failure looks like a dead key's
-- given.ticket  from admit.lua: the call's number in each tally, and which breakers it probes
-- given.open_for

-- A tally is failing when its latest failures are two thirds of the calls begun along with them.
-- The more calls are in flight, the more failures come close together by chance, so more are needed.
local SHARE, FEWEST, MOST, IN_FLIGHT_PER_FAILURE = 2 / 3, 5, 15, 5
-- A firewall may block some of an account's prompts, and the rest should not be taken for them.
local DENIALS = 25
-- The provider is to blame when this many of the failures are not those of the worst account.
local WITNESSES = 3
local MAX_ACCOUNTS, FORGET_ACCOUNT_S, FORGET_KEY_S = 50, 600, 86400

local ticket, opened = given.ticket, nil

local function is_failing(tally, at_least)
  local failed = tally.failed
  local in_flight = math.max(0, tally.begun - tally.answered - #failed)
  local enough = math.min(MOST, FEWEST + math.floor(in_flight / IN_FLIGHT_PER_FAILURE))
  enough = math.max(enough, at_least or 0)
  if #failed < enough then return false end
  return enough >= SHARE * (failed[#failed].number - failed[#failed - enough + 1].number + 1)
end

local function has_witnesses()
  local counts, most = {}, 0
  for _, failure in ipairs(calls.failed) do
    if failure.account then
      counts[failure.account] = (counts[failure.account] or 0) + 1
      most = math.max(most, counts[failure.account])
    end
  end
  return #calls.failed - most >= WITNESSES
end

local function add_failure(tally, number, account)
  tally.begun = math.max(tally.begun, number) -- Redis may have come back empty since.
  if number <= tally.answered then return end
  table.insert(tally.failed, { number = number, account = account })
  table.sort(tally.failed, function(a, b) return a.number < b.number end)
  if #tally.failed > DENIALS then table.remove(tally.failed, 1) end
end

local function add_answer(tally, number)
  tally.begun, tally.answered = math.max(tally.begun, number), math.max(tally.answered, number)
  while tally.failed[1] and tally.failed[1].number <= number do table.remove(tally.failed, 1) end
end

-- Close the gap that a call leaves if it shows nothing, or it would count as one that did not fail.
local function leave_out(tally, number)
  for _, failure in ipairs(tally.failed) do
    if failure.number < number then failure.number = failure.number + 1 end
  end
end

-- Every call reads the whole state, so it keeps only the accounts that failed most lately.
local function forget_the_old()
  local count, oldest = 0, nil
  for name, account in pairs(calls.accounts) do
    if account.at < now - FORGET_ACCOUNT_S then
      calls.accounts[name] = nil
    else
      count = count + 1
      if not oldest or account.at < calls.accounts[oldest].at then oldest = name end
    end
  end
  if count > MAX_ACCOUNTS then calls.accounts[oldest] = nil end
  for key, tally in pairs(state.calls) do
    if tally.at < now - FORGET_KEY_S then state.calls[key], state.dead_keys[key] = nil, nil end
  end
end

local function open(breaker, is_probe)
  local is_new = not breaker.open_until
  if is_new then opened, breaker.down_since = breaker, now end
  if is_new or is_probe then breaker.open_until, breaker.cause = now + given.open_for, given.cause end
end

local function open_for_the_key()
  if shared == state then
    if ticket.probe then state.open_until = nil end -- The provider itself is back.
    shared = {}
    state.dead_keys[given.key] = shared
  end
  open(shared, ticket.probe)
end

local function blame_the_account()
  if not own then
    local answered = math.min(calls.answered, ticket.own_number - 1)
    own = { begun = calls.begun, answered = answered, failed = {} }
    calls.accounts[given.account] = own
  end
  own.at = now
  add_failure(own, ticket.own_number)
  local is_doubtful = given.denied and state.has_answered
  -- Calls that were in flight when the provider's breaker opened show nothing about their accounts.
  local is_telling = ticket.probe or not shared.open_until
  if ticket.own_probe or (is_telling and is_failing(own, is_doubtful and DENIALS or 0)) then
    open(own, ticket.own_probe)
    -- For this account's jobs, the outage began when the first of the two breakers opened.
    if shared.open_until then own.down_since = math.min(own.down_since, shared.down_since) end
  end
end

local function blame_the_provider()
  add_failure(calls, ticket.number, given.blame == 'account' and given.account or nil)
  local is_proven = is_failing(calls) and has_witnesses()
  if not given.denied then
    if is_proven or ticket.probe then open(shared, ticket.probe) end
  elseif is_proven or (ticket.probe and shared ~= state) then
    open_for_the_key()
  elseif ticket.probe then
    state.open_until = nil
  end
end

local function close_what_the_answer_disproves()
  add_answer(calls, ticket.number)
  -- An answer to a call that began before the failures does not show that they are over.
  local was_open = shared.open_until ~= nil
  if ticket.probe or not is_failing(calls) then state.open_until = nil end
  if ticket.probe then state.dead_keys[given.key], shared = nil, state end
  if was_open and not shared.open_until then -- The same outage may have opened accounts' breakers.
    for _, account in pairs(calls.accounts) do account.open_until = account.open_until and now end
  end
  if own then
    add_answer(own, ticket.own_number)
    if ticket.own_probe or not own.failed[1] then calls.accounts[given.account], own = nil, nil end
  end
  state.answered_at = math.max(state.answered_at or 0, given.at)
end

-- Let another call probe in place of this one.
local function pass_on_probe(breaker, is_probe)
  if is_probe and breaker and breaker.open_until then breaker.open_until = now end
end

if ticket.probe then shared.probing = nil end
if ticket.own_probe and own then own.probing = nil end
if result == 'served' or result == 'rejected' then
  close_what_the_answer_disproves()
elseif result ~= 'failed' then
  leave_out(calls, ticket.number)
  if own then leave_out(own, ticket.own_number) end
  pass_on_probe(shared, ticket.probe)
  pass_on_probe(own, ticket.own_probe)
elseif given.blame == 'key' then
  open_for_the_key()
elseif given.blame == 'provider' then
  blame_the_provider()
elseif own and own.open_until then -- This account is known to fail, so the provider may be well.
  blame_the_account()
  leave_out(calls, ticket.number)
  pass_on_probe(shared, ticket.probe)
else
  blame_the_provider()
  blame_the_account()
end
forget_the_old()

return answer({
  opened = opened ~= nil,
  account = opened and opened == own and given.account or nil,
  throttled_too_long = throttled_too_long(),
  is_key_dead = shared ~= state and is_shut(shared),
  probe_failed = (ticket.probe and is_shut(shared)) or (ticket.own_probe and is_shut(own)),
})
