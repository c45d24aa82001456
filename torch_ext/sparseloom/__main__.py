"""``python -m sparseloom`` is the executable, run inside Python."""

import ctypes
import os
import signal
import sys
from collections.abc import Sequence

from sparseloom._training import library


def main(arguments: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    argv = [b"sparseloom", *map(os.fsencode, arguments)]
    return library().sparseloom_main(len(argv), (ctypes.c_char_p * (len(argv) + 1))(*argv))


if __name__ == "__main__":
    # Python's own handler would not run until the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(main(sys.argv[1:]))
