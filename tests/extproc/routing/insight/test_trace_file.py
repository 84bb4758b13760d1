from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, Counter

from extproc.errors import ConfigError
from extproc.routing.insight.trace_file import TraceFile


@pytest.fixture
def results():
    return Counter("records", "", ["result"], registry=CollectorRegistry())


def count(results, name):
    return results.labels(name)._value.get()


def test_the_file_rotates_and_stays_bounded(tmp_path, results):
    file = TraceFile(tmp_path / "trace", results, max_bytes=12)
    for number in range(100, 108):
        file.append(b"%d\n" % number)
    file.close()
    found = {path.name: path.read_text().split() for path in tmp_path.iterdir()}
    assert found == {"trace.1": ["103", "104", "105"], "trace": ["106", "107"]}
    assert (file.epoch, count(results, "written")) == (2, 8)


def test_a_full_disk_loses_records_and_says_so_once(results, caplog):
    file = TraceFile(Path("/dev/full"), results)
    for _ in range(10_000):
        file.append(b"{}\n")
    file.close()
    assert count(results, "failed") + count(results, "dropped") == 10_000
    assert caplog.text.count("the trace cannot be written") == 1


def test_a_missing_folder_stops_start_up(tmp_path, results):
    with pytest.raises(ConfigError, match=r"record: cannot write .*missing"):
        TraceFile(tmp_path / "missing" / "trace", results)
