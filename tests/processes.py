"""Real processes, forked from one server so that none spends seconds on the same imports."""

import gc
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["pytest", "ppl_callbacks.callbacks", "transformers.trainer"])


def start_in_child(log_name):
    """Sends all output to a file, and spares the collector the server's imports."""
    gc.freeze()
    with open(log_name, "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)


def _as_main(script, arguments):
    start_in_child("script.log")
    sys.argv = [str(script), *map(str, arguments)]
    sys.path.insert(0, str(script.parent))
    runpy.run_path(str(script), run_name="__main__")


def run_script(script, *arguments, timeout_s=250):
    """Its exit code, which is None after a hang, and all that it printed."""
    process = FORKS.Process(target=_as_main, args=(script, arguments))
    process.start()
    process.join(timeout_s)
    code = process.exitcode
    process.kill()
    return code, Path("script.log").read_text()
