"""`python -m tests.kubernetes.measure`: from a write to the API server to changed routing through Envoy."""

import statistics
import time
from collections import defaultdict

from tests.kubernetes.cluster import running_cluster
from tests.kubernetes.kubelet import RouterPod, chart_values
from tests.kubernetes.sources import Pool, Slices
from tests.kubernetes.traffic import ask, start_engine

STAYS, CHANGES = "192.0.2.10", "192.0.2.11"
ROUNDS = 10
_MISSES_IN_A_ROW = 30


def until_served(pod):
    while ask(pod) != CHANGES:
        pass
    return time.monotonic()


def until_left_out(pod):
    """When the first of a long run of requests that all went elsewhere was answered."""
    answers = []
    while len(answers) < _MISSES_IN_A_ROW:
        answers = [] if ask(pod) == CHANGES else [*answers, time.monotonic()]
    return answers[0]


def main():
    with running_cluster() as cluster:
        for ip in (STAYS, CHANGES):
            start_engine(cluster.stack, ip)
        for kind in (Slices, Pool):
            source = kind(cluster, cluster.new_namespace())
            source.add(STAYS)
            cluster.install_chart(source.namespace, chart_values(cluster.stack, source))
            pod = RouterPod(cluster, cluster.stack, source.namespace).wait_ready()
            steps = {
                "added": (source.add, (), until_served),
                "not ready": (source.set_ready, (False,), until_left_out),
                "ready again": (source.set_ready, (True,), until_served),
                "removed": (source.remove, (), until_left_out),
            }
            times = defaultdict(list)
            for _ in range(ROUNDS):
                for name, (change, arguments, wait) in steps.items():
                    started = time.monotonic()
                    change(CHANGES, *arguments)
                    times[name].append(1000 * (wait(pod) - started))
            for name, each in times.items():
                median = statistics.median(each)
                print(f"{kind.__name__}, {name}: median {median:.0f} ms, most {max(each):.0f} ms")
            pod.stop()


if __name__ == "__main__":
    main()
