"""What each process under torchrun does: `-m tests.distributed.rank DEVICE DIRECTORY [NAME_PART]`."""

import contextlib
import datetime
import os
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import ckconf
from ckconf.runtime.offload import host
from tests.distributed.cases import CASES, POLICIES
from tests.distributed.models import MODELS, WIDTH
from tests.distributed.trials import CHECKS
from tests.offload.stand_ins import StandInLink

STEPS = 5


def distribute(model, case, mesh):
    if case.parallel == "ddp":
        flags = case.options & {"find_unused_parameters", "static_graph", "gradient_as_bucket_view"}
        return DistributedDataParallel(model, **dict.fromkeys(flags, True))
    dtype = torch.bfloat16 if case.option == "mixed_precision" else None
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
    return model


@contextlib.contextmanager
def without_sync(model):
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def link_for(case):
    """With the option `link`, the CPU stands in for a GPU, and offloaded weights are really copied."""
    link = StandInLink()
    return (
        mock.patch.object(host, "link_for", lambda device: link)
        if "link" in case.options
        else contextlib.nullcontext()
    )


def collectives_so_far():
    return dist.group.WORLD._get_sequence_number_for_group()


def train(model, case, batch, scratch):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    counts = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        before = collectives_so_far()
        if "no_sync" in case.options:
            with without_sync(model):
                model(batch()).backward()
        loss = model(batch())
        directories = {path.parent.name for path in scratch.glob(f"ckconf-{os.getpid()}-*/*")}
        loss.backward()
        optimizer.step()
        counts.append(collectives_so_far() - before)
    return {"collectives": counts[-1], "collectives_by_step": counts, "directories": directories}


def run(case, mesh, scratch):
    def batch():
        return torch.randn(8, 48, WIDTH, device=mesh.device_type)

    torch.manual_seed(0)
    model = MODELS[case.model]().to(mesh.device_type)
    torch.manual_seed(1 + dist.get_rank())
    step = ckconf.Step(batch(), lambda model, batch: model(batch), torch.optim.AdamW)
    policy, result = POLICIES.get(case.policy), {}
    if case.sized:
        ranks = {"world_size": dist.get_world_size(), "parallel": case.parallel}
        result["estimated_beforehand"] = ckconf.estimate(model, step, policy, **ranks).peak_bytes

    if policy and case.apply_first:
        ckconf.apply(model, policy, offload_dir=scratch)
    model = distribute(model, case, mesh)
    if policy and not case.apply_first:
        ckconf.apply(model, policy, offload_dir=scratch)

    if case.sized:
        result["estimated"] = ckconf.estimate(model, step).peak_bytes
        result["measured"] = ckconf.measure(model, step).peak_bytes
    result |= train(model, case, batch, scratch)
    state = model.state_dict()
    result["state"] = {k: (v.to_local() if isinstance(v, DTensor) else v).cpu() for k, v in state.items()}
    return result


def main(device, directory, name_part=""):
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=datetime.timedelta(seconds=60))
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    chosen = [case for case in CASES[device] if name_part in str(case)]
    results = {}
    for case in dict.fromkeys([*(case.baseline for case in chosen), *chosen]):
        print(case, file=sys.stderr)  # to tell which one took a process down
        with warnings.catch_warnings(record=True) as caught, link_for(case):
            warnings.simplefilter("always", ckconf.CkconfWarning)
            try:
                result = run(case, mesh, Path(directory) / "scratch")
            except Exception:  # it fails its own tests, and the other cases still run
                result = {"error": traceback.format_exc()}
        result["warnings"] = [str(w.message) for w in caught if w.category is ckconf.CkconfWarning]
        results[str(case)] = result
    for name, check in CHECKS.items():
        if device == "cpu" and name_part in f"check {name}":
            print(name, file=sys.stderr)
            try:
                check(mesh)
                results[name] = {}
            except (Exception, pytest.fail.Exception):
                results[name] = {"error": traceback.format_exc()}
    torch.save(results, Path(directory) / f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
