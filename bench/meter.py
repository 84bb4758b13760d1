"""Another process's CPU time and memory, as Linux accounts them."""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

_QUIET_LOOKS = 2


class ProcessMeter:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._folder = Path(f"/proc/{pid}")

    def cpu_seconds(self) -> float:
        """Return the user and system time of all threads, from a clock that counts nanoseconds."""
        # This is the id that clock_getcpuclockid(3) returns, which Python does not wrap.
        return time.clock_gettime(~self.pid << 3 | 2)

    def resident_bytes(self) -> int:
        return int((self._folder / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    async def idle(self) -> None:
        """Returns once no thread is running or waiting for a core."""
        quiet = 0
        while quiet < _QUIET_LOOKS:
            await asyncio.sleep(0.001)
            quiet = 0 if self._is_busy() else quiet + 1

    def _is_busy(self) -> bool:
        for thread in (self._folder / "task").iterdir():
            with suppress(OSError):
                if b") R " in (thread / "stat").read_bytes():
                    return True
        return False
