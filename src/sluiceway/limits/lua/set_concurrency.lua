-- Store a learned concurrency. Follows provider.lua.
--
-- given.limit, given.source

state.concurrency, state.concurrency_source = given.limit, given.source
return answer({})
