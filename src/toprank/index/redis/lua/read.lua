-- Executes a batch of reads: the partition's `head_bytes`, the requests, and each request's list of items.
-- A request is {operation, period, segment, min_position, arguments...}.

local PLAYERS_PER_COMMAND = 1000 -- `unpack` is limited to about 8,000 values
local head_bytes, requests, item_lists = cmsgpack.unpack(ARGV[1])

-- Returns each player's value in the view's hash, or false.
local function get_values(view, players)
  local values = {}
  for first = 1, #players, PLAYERS_PER_COMMAND do
    local last = min(first + PLAYERS_PER_COMMAND - 1, #players)
    local chunk = view.size > 0 and call('HMGET', view.heads, unpack(players, first, last)) or {}
    if #chunk == #players then return chunk end
    for index = first, last do
      values[index] = chunk[index - first + 1] or false
    end
  end
  return values
end

local function count_before_probe(view, probe)
  return view.size > 0 and call('ZLEXCOUNT', view.keys, '-', '(' .. probe) or 0
end

local function build_slice(view, anchor, before_count, after_count, tie_bytes)
  local first, stop = max(anchor - before_count, 0), min(anchor + after_count, view.size)
  if first >= stop then return { view.size, anchor, 0, {} } end
  local keys = call('ZRANGE', view.keys, format_integer(first), format_integer(stop - 1))
  if tie_bytes > 0 and first > 0 then first = count_before_probe(view, sub(keys[1], 1, tie_bytes)) end
  return { view.size, anchor, first, keys }
end

local reads = {}

-- `get_values` and `find_players` return unprocessed values, because all servers share Redis's CPU.
reads.get_values = get_values

function reads.find_players(view, players, tie_bytes)
  -- `players` is overwritten with the counts, which avoids growing a new table.
  local values, sorted_set, counts = get_values(view, players), view.keys, players
  for index = 1, #players do
    local value = values[index]
    if not value then
      counts[index] = 0
    elseif tie_bytes > 0 then
      counts[index] = count_before_probe(view, sub(value, 1, tie_bytes))
    else
      counts[index] = call('ZRANK', sorted_set, get_head(value, head_bytes) .. players[index])
    end
  end
  return { view.size, values, counts }
end

function reads.count_keys_before(view, probes)
  local counts = {}
  for index = 1, #probes do
    counts[index] = count_before_probe(view, probes[index])
  end
  return { view.size, counts }
end

function reads.get_keys_at(view, offsets)
  local keys = {}
  for index, offset in ipairs(offsets) do
    keys[index] = offset < view.size
      and call('ZRANGE', view.keys, format_integer(offset), format_integer(offset))[1]
      or ''
  end
  return { view.size, keys }
end

function reads.get_slice(view, _, anchor, before_count, after_count, tie_bytes)
  local offset = type(anchor) == 'number' and min(anchor, view.size) or count_before_probe(view, anchor)
  return build_slice(view, offset, before_count, after_count, tie_bytes)
end

-- Returns a slice, or false, for each player.
function reads.get_slices_around(view, players, before_count, after_count, tie_bytes)
  local slices = get_values(view, players)
  for index = 1, #players do
    local value = slices[index]
    if value then
      local offset = call('ZRANK', view.keys, get_head(value, head_bytes) .. players[index])
      slices[index] = build_slice(view, offset, before_count, after_count, tie_bytes)
    end
  end
  return slices
end

local live = open_generation(LIVE)
local position = live and tonumber(live.position)

local function execute_read(items, operation, period, segment, min_position, ...)
  if not live or min_position > position then return STALE_INDEX end
  if min_position < live.min_readable_position then return STALE_READER end
  local read_error = get_read_error(live)
  if read_error then return read_error end
  local view = get_view(live, period, segment)
  return live.is_corrupt and STALE_INDEX or reads[operation](view, items, ...)
end

for index = 1, #requests do
  requests[index] = execute_read(item_lists[index], unpack(requests[index]))
end
return cmsgpack.pack(requests)
