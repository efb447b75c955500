-- Reads or swaps one entry. There is no "#!lua" line: with one, a full server would refuse the reads too.
--
-- The value is "1", the version (16 bytes), the stamp (40), the time to live in ms (15 digits), then the data.
-- Returns 1 for a write, 0 for no entry, or {version, data, age in ms, doubtful}.
local detect_rollback, expected, version, data, ttl, claim, check_eviction = unpack(ARGV)

local function info(section)
  local text = redis.pcall('INFO', section)
  return type(text) == 'string' and text
end

-- The replication id changes whenever the server may have lost writes: on a restart, and on a promotion.
local stamp = string.rep('0', 40)
if detect_rollback == '1' then
  local replication = info('replication')
  if not replication then return redis.error_reply('MRTR_INFO denied') end
  if not string.find(replication, 'role:master', 1, true) then return redis.error_reply('READONLY replica') end
  stamp = string.match(replication, 'master_replid:(%x+)')
end

local value = redis.call('GET', KEYS[1])
if not value then
  if expected ~= '' then return 0 end  -- So does a read, which sends nothing to expect.
else
  local found, born = string.sub(value, 2, 17), string.sub(value, 18, 57)
  local doubtful = detect_rollback == '1' and born ~= stamp
  local matches = found == expected and not (doubtful and claim == '1')
  -- A retry writes again: after a script that wrote nothing, WAIT would confirm nothing.
  local retried = found == version and version ~= expected
  if not (matches or retried) or #value < 72 then
    local age = (tonumber(string.sub(value, 58, 72)) or 0) - redis.call('PTTL', KEYS[1])
    return {found, string.sub(value, 73), age, doubtful and 1 or 0}
  end
  stamp = born
end

if check_eviction == '1' then
  local memory = info('memory')
  if not memory then return redis.error_reply('MRTR_INFO denied') end
  if not (string.find(memory, '\nmaxmemory:0\r', 1, true) or string.find(memory, 'policy:noeviction', 1, true)) then
    return redis.error_reply('MRTR_EVICTS keys')
  end
end

if ttl == '0' then
  redis.call('DEL', KEYS[1])
else
  redis.call('SET', KEYS[1], '1' .. version .. stamp .. string.rep('0', 15 - #ttl) .. ttl .. data, 'PX', ttl)
end
return 1
