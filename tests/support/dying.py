"""`python dying.py N SIGNAL ARGUMENTS...` converts, and signals itself at its Nth call to the disk.

With `replace:N` in place of N, only renames are counted.
"""

import itertools
import os
import signal
import sys

from ggufsmith.base import system
from ggufsmith.cli.main import convert_hf_to_gguf
from ggufsmith.writing import ledger

# In a tiny model's terms.
RECORD_EVERY_BYTES, MAX_UNRECORDED_BYTES = 500_000, 2_000_000


def counted(call, calls, fatal, sent):
    def wrapper(*arguments):
        if next(calls) == fatal:
            os.kill(os.getpid(), sent)
        return call(*arguments)

    return wrapper


if __name__ == "__main__":
    # A shell's background jobs start with interrupts ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ledger.RECORD_EVERY_BYTES, ledger.MAX_UNRECORDED_BYTES = RECORD_EVERY_BYTES, MAX_UNRECORDED_BYTES
    calls = itertools.count()
    only, _, fatal = sys.argv[1].rpartition(":")
    for module, name in ((system, "write_at"), (system, "sync"), (system, "reserve"), (os, "replace")):
        if only in ("", name):
            setattr(module, name, counted(getattr(module, name), calls, int(fatal), int(sys.argv[2])))
    status = convert_hf_to_gguf(sys.argv[3:])
    sys.stdout.write(f"{next(calls)}\n")
    sys.exit(status)
