"""Measures what each family's tokenizer costs, each in a new process.

python -m tests.scorer.prompts.formats.measure [FAMILY or FOLDER...]
"""

import gc
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from scorer import Unscorable
from scorer.prompts import Model, ModelSettings
from tests.scorer.prompts.formats.conversations import conversations
from tests.scorer.prompts.formats.families import FAMILIES, write_family
from tests.scorer.prompts.small_models import body


def cpu_ms(work):
    started = time.process_time()
    work()
    return (time.process_time() - started) * 1000


def measure(folder):
    before, started = psutil.Process().memory_info().rss, time.process_time()
    model = Model.load(ModelSettings(name="m", tokenizer=folder))
    seconds = time.process_time() - started
    gc.collect()
    grown = (psutil.Process().memory_info().rss - before) >> 20
    line = f"{Path(folder).name}: {grown} MiB, loaded in {seconds:.1f} s"
    api, fields = conversations(0, 3)[0]
    run = body(api, **fields)
    try:
        new, *again = (cpu_ms(lambda: model.read(run)) for _ in range(6))
        tokens = model.read(run).prompt_tokens
        line += f"; an agent's run of {tokens} tokens takes {new:.0f} ms new and {min(again):.1f} ms again"
    except Unscorable:
        line += "; it refuses the agent's run"
    print(line)


if __name__ == "__main__":
    if len(sys.argv) == 2 and sys.argv[1] not in FAMILIES:
        measure(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for name in sys.argv[1:] or FAMILIES:
                folder = write_family(name, Path(scratch, name)) if name in FAMILIES else name
                subprocess.run([sys.executable, "-m", __spec__.name, folder], check=True)
