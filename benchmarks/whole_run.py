"""Whether a run that `ckconf run` accepts ever runs out of memory: unedited scripts, near the edge.

    tests/cuda_stub/run python -m benchmarks.whole_run [JOB ...]

On the stub's device, a job is held to `validate.fits` of a capacity that the device really has. A job that
needs values runs on the CPU, held to `validate.budget`, and torch's profiler says what it took in all.
Each job's losses on the CPU are also compared with those under `python`.
"""

import contextlib
import gc
import importlib
import io
import json
import logging
import multiprocessing
import runpy
import sys
import tempfile
from collections import Counter
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks import saved
from ckconf import cli
from tests import cuda_stub

SCRIPTS = Path(__file__).with_name("scripts")
RESULTS = Path(__file__).with_name("results") / "whole_run.json"
JOBS = {  # the script with its arguments, its device, and its policies
    "sft": (["language.py", "sft"], "cuda", ["full", "long_context"]),
    "dpo": (["language.py", "dpo"], "cuda", ["full", "selective"]),
    "grpo": (["language.py", "grpo"], "cpu", ["full", "selective"]),
    "lightning": (["encoder.py"], "cuda", ["full", "chunked_loss"]),
    "controlnet": (["controlnet.py"], "cuda", ["full", "selective"]),
}
ATTEMPTS = 7
_AMPLE = 40 * 2**30


def run(command, settings=None, *, capacity=None, profiles=False):
    """Runs a script in this process, under `ckconf run` if there are settings."""
    command = [str(SCRIPTS / command[0]), *command[1:]]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        out, err = (
            stack.enter_context(to(io.StringIO()))
            for to in (contextlib.redirect_stdout, contextlib.redirect_stderr)
        )
        if capacity:
            stack.enter_context(cuda_stub.capacity(capacity))
        if profiles:
            activities = [torch.profiler.ProfilerActivity.CPU]
            profile = stack.enter_context(torch.profiler.profile(profile_memory=True, activities=activities))
        if settings is None:
            sys.argv, summary = command, {}
            runpy.run_path(command[0], run_name="__main__")
        else:
            cli.main(["run", *settings, f"out={folder}", "--", *command])
            summary = json.loads(Path(folder, "summary.json").read_text())
    if profiles:
        events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
        summary["truth"] = max(
            accumulate(each.nbytes() for each in sorted(events, key=lambda e: e.start_ns()))
        )
    return summary | {"printed": out.getvalue().splitlines()[-1:], "said": err.getvalue()}


def forked(*arguments, **keywords):
    """Each run has an allocator of its own, and imports nothing again."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(run(*arguments, **keywords)))
    process.start()
    sender.close()
    found = receiver.recv()
    process.join()
    return found


def is_exact(job):
    command = [*JOBS[job][0], "cpu"]
    plain, under = forked(command), forked(command, ["ckpt=full"])
    assert under["status"] == "completed", under["said"]
    return plain["printed"] == under["printed"]


def sweep(job, policy, attempts=ATTEMPTS):
    """Closes in on the least room that is accepted. A run is "completed", "refused", or "over" its room."""
    script, device, _ = JOBS[job]
    command, key = [*script, device], "fits" if device == "cuda" else "budget"

    def within(room):
        settings = [f"ckpt={policy}", f"ckpt.validate.{key}={room}B"]
        return forked(command, settings, capacity=room if device == "cuda" else None)

    ample = within(_AMPLE)
    assert ample["status"] == "completed", ample["said"]
    truth = forked(command, [f"ckpt={policy}"], profiles=True)["truth"] if device == "cpu" else 0
    room, refused, accepted = _AMPLE - ample["spare_bytes"], None, None
    for _ in range(attempts):
        found = within(room)
        if found["status"] == "completed":
            outcome = "over" if truth > room else "completed"
        elif f"validate.{key}" in found["error"]:
            outcome = "refused"
        else:
            assert "out of memory" in found["error"], found["said"]
            outcome = "over"
            print(found["said"][-4000:], file=sys.stderr)
        yield {"policy": policy, "device": device, "room": room, "outcome": outcome}
        refused, accepted = (room, accepted) if outcome == "refused" else (refused, room)
        room = (refused + accepted) // 2 if refused and accepted else int(room * (1.12 if refused else 0.9))


def import_once(jobs):
    libraries = {
        "language.py": ["trl.trainer.sft_trainer", "trl.trainer.dpo_trainer", "trl.trainer.grpo_trainer"],
        "encoder.py": ["lightning"],
        "controlnet.py": ["diffusers.models.controlnets.controlnet"],
    }
    names = [each for job in jobs for each in libraries[JOBS[job][0][0]]]
    with patch.object(torch.cuda, "is_available", lambda: False):  # a fork cannot take over a started CUDA
        for name in ["ckconf.integrations.scripts.loop", "torch._dynamo", *names]:
            importlib.import_module(name)
    logging.disable(logging.INFO)
    gc.freeze()


def main(jobs):
    import_once(jobs)
    results = saved.load(RESULTS)
    for job in jobs:
        pairs = []
        for policy in JOBS[job][2]:
            for pair in sweep(job, policy):
                print(job, *pair.values(), flush=True)
                pairs.append(pair)
        results[job] = {"is_exact": is_exact(job), "pairs": pairs}
        print(
            job,
            "is exact" if results[job]["is_exact"] else "DIFFERS",
            Counter(each["outcome"] for each in pairs),
        )
        saved.save(RESULTS, results)
    pairs = [pair for job in jobs for pair in results[job]["pairs"]]
    return any(each["outcome"] == "over" for each in pairs) or not all(
        results[job]["is_exact"] for job in jobs
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(JOBS)))
