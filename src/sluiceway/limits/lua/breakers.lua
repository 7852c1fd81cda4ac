-- The breakers that stand between a call and its provider. Follows provider.lua.
--
-- A breaker stops only whoever a fault belongs to, so there are three kinds:
--
--   state                  the provider's, which stops every call
--   state.dead_keys[key]   a dead key's, so that workers with another key go on
--   calls.accounts[name]   an account's, whose requests may be what makes its calls fail
--
-- A breaker is open while it has `open_until`. After that time, one call may probe it.
--
-- Errors come back sooner than answers, so the order in which calls end says little. A tally
-- therefore numbers calls as they begin. It has the numbers of the latest call that was `begun`, of
-- the latest that was `answered`, and of those after that one which `failed`. Each key has a tally.
-- An account has one too, from its first failure until it is answered again.

state.dead_keys, state.calls = state.dead_keys or {}, state.calls or {}
local calls = state.calls[given.key] or { begun = 0, answered = 0, failed = {}, accounts = {} }
state.calls[given.key], calls.at = calls, now

local shared = state.dead_keys[given.key] or state
local own = given.account and calls.accounts[given.account]

local function is_shut(breaker)
  return breaker ~= nil and breaker.open_until ~= nil and now < breaker.open_until
end

local function probe_in(breaker)
  return breaker.open_until and math.max(0, breaker.open_until - now)
end

local function throttled_too_long()
  return state.throttled_since ~= nil and now - state.throttled_since >= given.max_outage
end

-- Why no call may go now and the breaker that says so, or nil if one may.
local function open_cause()
  if is_shut(shared) then return shared.cause, shared end
  if is_shut(own) then return own.cause, own end
  if pause > 0 and throttled_too_long() then return 'rate_limit', shared end
  return nil
end
