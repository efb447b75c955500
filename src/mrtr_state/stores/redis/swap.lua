-- Reads or swaps one entry. There is no "#!lua" line: with one, a full server would refuse the reads too.
--
-- The value is "1", the version (16 bytes), the stamp (40), the time to live in ms (15 digits), then the data.
-- Returns 1 for a write, 0 for no entry, or {version, data, age in ms, doubtful}.
-- `stamps` begins with that of a new entry, and lists all that are beyond doubt. It is empty if rollbacks are ignored.
local stamps, expected, version, data, ttl, claim = unpack(ARGV)
local stamp = stamps == '' and string.rep('0', 40) or string.sub(stamps, 1, 40)

local value = redis.call('GET', KEYS[1])
if not value then
  if expected ~= '' then return 0 end  -- So does a read, which sends nothing to expect.
else
  local found, born = string.sub(value, 2, 17), string.sub(value, 18, 57)
  local doubtful = stamps ~= '' and not (#born == 40 and string.find(stamps, born, 1, true))
  local matches = found == expected and not (doubtful and claim == '1')
  -- A retry writes again: after a script that wrote nothing, WAIT would confirm nothing.
  local retried = found == version and version ~= expected
  if not (matches or retried) or #value < 72 then
    local age = (tonumber(string.sub(value, 58, 72)) or 0) - redis.call('PTTL', KEYS[1])
    return {found, string.sub(value, 73), age, doubtful and 1 or 0}
  end
  stamp = born
end

if ttl == '0' then
  redis.call('DEL', KEYS[1])
  return 1
end
local new = '1' .. version .. stamp .. string.rep('0', 15 - #ttl) .. ttl .. data
local written = redis.pcall('SET', KEYS[1], new, 'PX', ttl)
if not written.err then return 1 end
-- A full server lets a script go on once it has written. So a flow that is under way can finish, if it grows little.
if not (value and string.find(written.err, 'OOM', 1, true) and #new <= #value + 16384) then return written end
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], new, 'PX', ttl)
return 1
