"""What only some releases of an engine have or need, through real Envoy."""

from fleetsim.stack import Stack
from tests.e2e.clients import chat, send
from tests.e2e.split_pools import ENGINE, start_pool
from tests.waiting import eventually


def test_an_old_sglang_prefiller_survives_the_probe_that_follows_an_error():
    settings = {"kind": "sglang", "connector": "bootstrap", "health_s": 0, "version": "0.5.23", **ENGINE}
    with Stack() as stack:
        (prefiller,) = stack.start_fakes(1, role="prefill", ranks=2, **settings)
        (decoder,) = stack.start_fakes(1, role="decode", **settings)
        envoy = start_pool(stack, decoder, [prefiller], disaggregation="direct").envoys["buffered"]
        send(prefiller, {}, "/fake/fault?kind=once&status=500")
        assert send(envoy, chat()).status == 503
        eventually(lambda: prefiller.stats()["requests"], what="the prefiller to accept a probe")
        assert send(envoy, chat()).status == 200
