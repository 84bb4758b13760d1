"""`python -m bench.misses`: the memory of miss counting and recording, over many distinct prompts."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
from prometheus_client import Counter

from bench.meter import ProcessMeter
from extproc.observers.recorder import Recorder
from extproc.observers.trace_file import TraceFile
from extproc.pipeline.outcomes import Ending, Passed
from scorer import Prompt, Request
from scorer.conversations import Conversations
from scorer.misses import MissCounter

_PROMPT_TOKENS = 320
_READINGS = 10
_MOST_GROWTH = 0.03


@click.command()
@click.option("--prompts", type=click.IntRange(_READINGS), default=1_000_000, show_default=True)
def main(prompts: int) -> None:
    """Exits with 1 if the process grows by more than 3% in the second half of the run."""
    rng, meter, readings = np.random.default_rng(0), ProcessMeter(os.getpid()), []
    with TemporaryDirectory() as folder:
        file = TraceFile(Path(folder, "trace.jsonl"), Counter("records", "Trace records.", ["result"]))
        misses, recorder = MissCounter(), Recorder(file, Conversations())
        click.echo(f"{0:>9,} prompts: {meter.resident_bytes() / 1e6:.1f} MB")
        tokens = np.zeros(_PROMPT_TOKENS, np.uint32)
        for number in range(prompts):
            # Each prompt has a tenant of its own. Every tenth is the one before with another first token.
            if number % 10 == 9:
                tokens = tokens.copy()
                tokens[0] += 1
            else:
                tokens = rng.integers(0, 50_000, _PROMPT_TOKENS, np.uint32)
            request, tenant, now = Request("model", (Prompt(tokens),)), f"tenant-{number}", number / 1000
            miss = misses.add(request, 0, 0, 16, now, tenant, f"request-{number}")
            recorder.begin(0, request, miss, 0, tenant, now, 10, 1.0)
            recorder.on_passed(Passed(0, Ending.SEEN, 200, now))
            if (number + 1) % (prompts // _READINGS) == 0:
                readings.append(meter.resident_bytes())
                click.echo(f"{number + 1:>9,} prompts: {readings[-1] / 1e6:.1f} MB")
        file.close()
    sys.exit(readings[-1] > readings[_READINGS // 2 - 1] * (1 + _MOST_GROWTH))


if __name__ == "__main__":
    main()
