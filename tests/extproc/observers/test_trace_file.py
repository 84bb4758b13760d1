from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, Counter

from extproc.errors import ConfigError
from extproc.observers.trace_file import TraceFile
from tests.waiting import eventually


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


def test_lines_that_wait_for_the_disk_are_bounded_in_bytes(tmp_path, results):
    file = TraceFile(tmp_path / "trace", results)
    file.close()  # Nothing takes lines from now on, as when the disk hangs.
    for _ in range(100):
        file.append(b"x" * (1 << 20))
    assert count(results, "dropped") == 96


def test_a_missing_folder_stops_start_up(tmp_path, results):
    with pytest.raises(ConfigError, match=r"record: cannot write .*missing"):
        TraceFile(tmp_path / "missing" / "trace", results)


@pytest.mark.parametrize("name", ["trace", "link", "folder/../trace"])
@pytest.mark.parametrize("lines", [1, 4])
def test_a_second_router_is_refused_before_and_after_a_rotation(tmp_path, results, name, lines):
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to("trace")
    first = TraceFile(tmp_path / "link", results, max_bytes=12)
    for _ in range(lines):
        first.append(b"100\n")
    eventually(lambda: count(results, "written") == lines)
    with pytest.raises(ConfigError, match=r"another router records to it.*a file of its own"):
        TraceFile(tmp_path / name, results)
    first.close()
    assert "".join(path.read_text() for path in tmp_path.glob("trace*")).count("100\n") == lines
    assert (tmp_path / "link").is_symlink()


def test_rotation_does_not_replace_another_routers_file(tmp_path, results, caplog):
    files = [TraceFile(tmp_path / name, results, max_bytes=4) for name in ("trace", "trace.1")]
    for file, line in zip(files, (b"our\n", b"1\n"), strict=True):
        file.append(line)
    files[0].append(b"our\n")
    for file in files:
        file.close()
    assert [(tmp_path / name).read_text() for name in ("trace", "trace.1")] == ["our\nour\n", "1\n"]
    assert "the trace cannot be written" in caplog.text


def test_a_draining_router_lets_its_successor_start_and_rotates_no_more(tmp_path, results):
    old = TraceFile(tmp_path / "trace", results, max_bytes=4)
    old.hand_over()
    for _ in range(3):
        old.append(b"old\n")
    eventually(lambda: count(results, "written") == 3)
    new = TraceFile(tmp_path / "trace", results)
    for file, line in ((old, b"old\n"), (new, b"new\n")):
        file.append(line)
        file.close()
    assert (tmp_path / "trace").read_text().split() == ["old"] * 4 + ["new"]


def test_a_file_that_was_moved_away_is_made_again(tmp_path, results):
    file = TraceFile(tmp_path / "trace", results)
    (tmp_path / "trace").rename(tmp_path / "kept")
    file.append(b"{}\n")
    file.close()
    assert [(tmp_path / name).read_text() for name in ("kept", "trace")] == ["", "{}\n"]


@pytest.mark.parametrize("tail", [b"", b'{"vers', b"\0\0\0"])
def test_a_record_is_not_glued_to_a_torn_one(tmp_path, results, tail):
    (tmp_path / "trace").write_bytes(b"1\n" + tail)
    file = TraceFile(tmp_path / "trace", results)
    file.append(b"2\n")
    file.close()
    assert (tmp_path / "trace").read_bytes().splitlines() == list(filter(None, (b"1", tail, b"2")))
