"""Keeps a client from naming a host for a KV transfer, also while Envoy balances with no router.

A sidecar or a decoder dials whatever host its request names. So Envoy drops such headers as a request comes
in. The router takes such fields out of each body that it reads, and a Lua filter refuses them in any other.
"""

import json

from extproc.pipeline.screening import LOCAL_PARAMS
from extproc.proxy.bootstrap.nodes import Node, extension, typed
from extproc.proxy.names import SCREENED_NAMESPACE

_FILTER = "filters.http.lua"
_MESSAGE = "A request may not set KV transfer parameters."
_REFUSAL = {"error": {"message": _MESSAGE, "type": "invalid_request_error", "code": "transfer_parameters"}}

# Inside a JSON string every quote is escaped, so a prompt cannot look like one of these keys. The first
# two patterns find UTF-16 and UTF-32, which engines read and the others do not. Transfer parameters pass
# only if, without the local ones, they hold no string and so no host. A pattern takes milliseconds on a long
# prompt, so a plain search goes before each.
_SCRIPT = r"""function envoy_on_request(request)
  if request:streamInfo():dynamicMetadata():get("NAMESPACE") then return end
  local body = request:body()
  if not body then return end
  local text = body:getBytes(0, body:length())
  local function has(part) return text:find(part, 1, true) end
  if has("\\u005") or has("\\u006") or has("\\u007") then
    text = text:gsub("\\u00([5-7]%x)", function(code) return string.char(tonumber(code, 16)) end)
  end
  local refuse = text:find("^.?%z") or text:find("^[\254\255]")
    or has('bootstrap_host"') and text:find('"bootstrap_host"%s*:%s*["%[]')
    or has('kv_hints"') and text:find('"kv_hints"%s*:%s*{')
  for params in (has('_transfer_params"') and text or ""):gmatch('_transfer_params"%s*:%s*{([^}]*)') do
    for _, name in ipairs({LOCAL}) do params = params:gsub(name, "") end
    refuse = refuse or params:find('"', 1, true)
  end
  if refuse then
    request:respond({[":status"] = "400", ["content-type"] = "application/json"}, [[REFUSAL]])
  end
end
"""


def lua_filter() -> Node:
    """It goes after ext_proc."""
    script = _SCRIPT.replace("NAMESPACE", SCREENED_NAMESPACE).replace("REFUSAL", json.dumps(_REFUSAL))
    script = script.replace("LOCAL", ", ".join(f"'\"{name}\"'" for name in LOCAL_PARAMS))
    return extension(_FILTER, f"{_FILTER}.v3.Lua", default_source_code={"inline_string": script})


def turned_off() -> Node:
    """For a route's `typed_per_filter_config`."""
    return {f"envoy.{_FILTER}": typed(f"{_FILTER}.v3.LuaPerRoute", disabled=True)}
