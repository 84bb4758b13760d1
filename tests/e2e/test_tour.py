"""`prefixroute demo --tour`, from shadow mode to a planted timestamp."""

import re
import subprocess
import sys


def test_the_simulation_predicts_the_routed_hit_rate_and_misses_finds_the_timestamp():
    done = subprocess.run([sys.executable, "-m", "extproc", "demo", "--tour"], capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    unrouted, simulated, measured = (
        float(re.search(rf"{words} ([\d.]+)%", done.stdout)[1])
        for words in ("servers report", "Simulated hit rate with routing:", "Measured hit rate with routing:")
    )
    assert abs(simulated - measured) <= 3
    assert measured > unrouted + 20
    assert re.search(
        r"the system message, near token [45]\d; about (1,9|2,0)\d\d tokens after it", done.stdout
    )
