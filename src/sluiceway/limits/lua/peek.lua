-- Read the provider's state without changing it. Follows breakers.lua.

local buckets = {}
for name, rate in pairs(rates) do
  buckets[name] = {
    rate = rate,
    level = state[name],
    capacity = rate * given.burst,
    floor = needed(name, name == 'rpm' and 1 or 0),
  }
end

local accounts = {}
for name, own in pairs(calls.accounts) do
  if own.open_until then
    accounts[name] = {
      cause = own.cause,
      probe_in = probe_in(own),
      are_others_answered = (state.answered_at or 0) > own.down_since,
    }
  end
end

return cjson.encode({
  accounts = accounts,
  buckets = buckets,
  typical_output = state.typical_output,
  chosen_cap = state.chosen_cap,
  open_cause = (open_cause()),
  probe_in = probe_in(shared),
  pause = pause,
  overrun = now < (state.overrun_until or 0) and state.overrun or {},
  has_answered = state.has_answered,
  max_concurrency = max_concurrency,
  learned_from = learned_from,
  in_flight = max_concurrency and in_flight(),
})
