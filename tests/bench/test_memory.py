import subprocess
import sys


def test_a_run_that_fills_no_table_does_not_pass():
    command = [sys.executable, "-m", "bench.memory", "--requests", "200"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "filling: stored blocks" in done.stdout, done.stderr
    assert "next turn: " in done.stdout
    assert "MISSED the tables were full for too short a time" in done.stdout
    assert done.returncode == 1
