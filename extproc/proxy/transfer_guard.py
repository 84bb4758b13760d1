"""Keeps a client from naming a host for a KV transfer, also while Envoy balances with no router.

A sidecar or a decoder dials whatever host its request names. So Envoy drops such headers as a request comes
in. The router takes such fields out of each body that it reads, and a Lua filter refuses them in any other.
"""

import json
from typing import Any

from extproc.proxy.names import DECISION_NAMESPACE, DESTINATION, LB_NAMESPACE

FILTER = "envoy.filters.http.lua"
_MESSAGE = "A request may not set KV transfer parameters."
_REFUSAL = {"error": {"message": _MESSAGE, "type": "invalid_request_error", "code": "transfer_parameters"}}

# Inside a JSON string every quote is escaped, so a prompt cannot look like one of these keys. A NUL among
# the first bytes marks UTF-16 or UTF-32, which engines read and these patterns do not.
_SCRIPT = r"""function envoy_on_request(request)
  local metadata = request:streamInfo():dynamicMetadata()
  if WAS_READ then return end
  local body = request:body()
  if not body then return end
  local text = body:getBytes(0, body:length())
  text = text:gsub("\\u00([5-7]%x)", function(code) return string.char(tonumber(code, 16)) end)
  if text:sub(1, 4):find("\0", 1, true)
    or text:find('_transfer_params"%s*:%s*{')
    or text:find('"bootstrap_host"%s*:%s*["%[]') then
    request:respond({[":status"] = "400", ["content-type"] = "application/json"}, [[REFUSAL]])
  end
end
"""


def lua_filter(is_direct: bool) -> dict[str, Any]:
    """It goes after ext_proc. In direct mode the router picks for no body that it has not read."""
    was_read = f'(metadata:get("{LB_NAMESPACE}") or {{}})["{DESTINATION}"]'
    if not is_direct:
        was_read += f' and (metadata:get("{DECISION_NAMESPACE}") or {{}}).reason ~= "overloaded"'
    script = _SCRIPT.replace("WAS_READ", was_read).replace("REFUSAL", json.dumps(_REFUSAL))
    return {"name": FILTER, "typed_config": _typed("Lua", default_source_code={"inline_string": script})}


def turned_off() -> dict[str, Any]:
    """For a route's `typed_per_filter_config`."""
    return {FILTER: _typed("LuaPerRoute", disabled=True)}


def _typed(message: str, **values: object) -> dict[str, Any]:
    return {"@type": f"type.googleapis.com/envoy.extensions.filters.http.lua.v3.{message}", **values}
