-- wrk script: each request has the next API key and, for each <N> in its path, a random number below N.
local requests, secrets, sent = {}, {}, 0
local method, path, prefix, post_body
local extra = {}

local function pick(count) return math.random(0, count - 1) end

local function build(secret, number)
  local headers, body = {["X-API-Key"] = secret}, nil
  for name, value in pairs(extra) do headers[name] = (value:gsub("<(%d+)>", pick)) end
  if method == "POST" then
    headers["Content-Type"], body = "application/json", post_body
    if prefix ~= "" then headers["Idempotency-Key"] = prefix .. number end
  end
  return wrk.format(method, (path:gsub("<(%d+)>", pick)), headers, body)
end

function init(args)
  method, path, prefix = args[2], args[3], args[4]
  post_body = io.open(args[5]):read("*a")
  for i = 6, #args, 2 do extra[args[i]] = args[i + 1] end
  math.randomseed(os.time())
  for secret in io.lines(args[1]) do secrets[#secrets + 1] = secret end
  for i = 1, math.max(#secrets, #post_body < 10000 and 5000 or 0) do requests[i] = build(secrets[(i - 1) % #secrets + 1], i) end
  sent = math.random(#requests)
end

function request()
  sent = sent + 1
  if prefix ~= "" then return build(secrets[sent % #secrets + 1], sent) end
  return requests[sent % #requests + 1]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"requests": %d, "seconds": %f, "p99": %d, "refused": %d, "broken": %d}',
    summary.requests, summary.duration / 1e6, latency:percentile(99), errors.status,
    errors.connect + errors.read + errors.write + errors.timeout))
end
