"""A process's peak memory."""

import resource
from pathlib import Path


def get_peak_resident_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage would also count the parent's size before this process started
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
