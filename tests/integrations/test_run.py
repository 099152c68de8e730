"""`ckconf run` on scripts that know nothing of ckconf, against the same scripts under `python`."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest

from ckconf import load_policy
from tests.cli.conftest import REPOSITORY, python, write
from tests.distributed.launching import ON_LOOPBACK

SCRIPTS = Path(__file__).with_name("scripts")
RUN = ("-m", "ckconf", "run")
TWO_RANKS = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
TOO_SMALL = "ckpt.validate.budget=1KiB"


@pytest.fixture
def start(tmp_path):
    return partial(python, cwd=tmp_path)


def printed(result):
    assert result.status == 0, result.err
    return json.loads(result.out.splitlines()[-1])


def said(result):
    return [line.removeprefix("ckconf: ") for line in result.err.splitlines() if line.startswith("ckconf: ")]


def summary(folder):
    return json.loads((folder / "out" / "summary.json").read_text())


WHO_AM_I = """
import sys, __main__
print(__name__, sys.argv, sys.path[0], __main__.__file__, "torch" in sys.modules)
def fail():
    raise KeyError("mine")
sys.exit(7) if "exit" in sys.argv else fail()
"""


@pytest.mark.parametrize(
    "command", [["app/me.py", "exit", "--", "a=b", "-h"], ["app/me.py"], ["-m", "app.me", "exit"]]
)
def test_arguments_main_status_and_traceback_are_as_under_python(start, tmp_path, command):
    write(tmp_path / "app/me.py", WHO_AM_I)
    assert start(*RUN, "ckpt=full", "--", *command) == start(*command)


def test_ctrl_c_is_as_under_python(tmp_path):
    script = write(tmp_path / "wait.py", "import time\nfor _ in print(flush=True), 0: time.sleep(60)")

    def interrupted(*launcher):
        with subprocess.Popen(
            [sys.executable, *launcher, script],
            env=os.environ | {"PYTHONPATH": str(REPOSITORY)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            lines = process.stderr.read().splitlines()
            return process.wait(), lines[:2], lines[-1]

    assert interrupted(*RUN, "--") == interrupted()


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["--", "-c", "pass"], 1, "no model was found"),
        (["lr=1", "--", "-c", "pass"], 2, "go after `--`"),
        (["ckpt=ful", "--", "-c", "pass"], 2, "full"),
        (["--", "trian.py"], 2, "neither a file nor a command"),
    ],
)
def test_a_run_that_applied_nothing_fails(start, words, status, cause):
    result = start(*RUN, *words)
    assert result.status == status and cause in result.err


@pytest.mark.slow
def test_a_plain_loop_with_a_teacher_and_an_average(start, tmp_path):
    script = SCRIPTS / "distil.py"
    plain, found = printed(start(script)), printed(start(*RUN, "ckpt=full", "out=out", "--", script))
    assert found == {"losses": plain["losses"], "calls": 2 * plain["calls"], "wrapped": ["student"]}
    figures = summary(tmp_path)
    assert figures["measured_peak_bytes"] < figures["baseline_peak_bytes"] and figures["other_models_bytes"]

    stopped = start(*RUN, "ckpt=full", TOO_SMALL, "--", script)
    assert (stopped.status, stopped.out) == (1, "") and "Traceback" not in stopped.err
    assert "over the budget" in said(stopped)[-1]


@pytest.mark.slow
def test_two_ranks_plan_for_a_budget_and_save_the_plan(start, tmp_path):
    result = start(*TWO_RANKS, *RUN, "budget=70%", "out=out", "--", SCRIPTS / "distil.py")
    assert len(printed(result)["losses"]) == 5
    assert result.err.splitlines() == [f"ckconf: {line}" for line in said(result)]
    plan, figures = load_policy(tmp_path / "out/policy.yaml"), summary(tmp_path)
    assert figures["measured_peak_bytes"] <= plan.validate.budget < figures["baseline_peak_bytes"]
    assert (tmp_path / "out/summary-rank1.json").exists()


GAN = """
import threading, torch
from torch import nn
first, second = (nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2, None, False) for _ in "12")
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()])
def train():
    second(first(torch.randn(4, 2, 8))).sum().backward()
    optimizer.step()
    print("forward" in vars(first.layers[0]), "forward" in vars(second.layers[0]))
threading.Timer(0.1, train).start()  # Python waits for it
"""


@pytest.mark.slow
def test_several_models_all_get_the_policy_unless_one_is_named(start):
    both = start(*RUN, "ckpt=full", "--", "-c", GAN)
    assert (both.status, both.out) == (0, "True True\n"), both.err
    chosen = start(*RUN, "ckpt=full", "model=second", "--", "-c", GAN)
    assert (chosen.status, chosen.out) == (0, "False True\n"), chosen.err


FROZEN = """
import sys, torch
from torch import nn
torch.manual_seed(0)
def network(depth, inner):
    layer = nn.TransformerEncoderLayer(32, 4, inner, batch_first=True)
    return nn.TransformerEncoder(layer, depth, None, False)
control, backbone, encoder, adapter = network(2, 32), network(4, 256), network(2, 32), nn.Linear(32, 32)
backbone.requires_grad_(False), encoder.requires_grad_(False)
optimizers = [torch.optim.AdamW(control.parameters()), torch.optim.SGD(adapter.parameters(), momentum=0.9)]
if "adapter" in sys.argv:
    backbone.layers[0].linear2.register_forward_hook(lambda module, args, output: adapter(output))
for step in range(4):
    x = encoder(torch.randn(4, 64, 32))
    loss = backbone(x if "adapter" in sys.argv else control(x)).square().mean()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step(), optimizer.zero_grad()
print(loss.item(), *("forward" in vars(each.layers[0]) for each in (control, backbone, encoder)))
if "fail" in sys.argv:
    raise torch.OutOfMemoryError
"""


@pytest.mark.slow
def test_a_frozen_backbone_gets_the_policy_and_a_plan_that_can_be_used_again(start, tmp_path):
    loss = start("-c", FROZEN).out.split()[0]
    planned = start(*RUN, "budget=50%", "out=out", "--", "-c", FROZEN)
    assert planned.status == 0 and planned.out.split()[0] == loss, planned.err
    figures = summary(tmp_path)
    assert figures["measured_peak_bytes"] <= figures["budget_bytes"] < 0.51 * figures["baseline_peak_bytes"]

    again = start(*RUN, "ckpt=out/policy.yaml", "strict=true", "out=out", "--", "-c", FROZEN)
    assert (again.status, again.out) == (0, planned.out), again.err
    assert summary(tmp_path)["estimated_peak_bytes"] == figures["estimated_peak_bytes"]
    assert figures["measured_step_bytes"] == pytest.approx(figures["estimated_peak_bytes"], rel=0.05)


@pytest.mark.slow
def test_a_frozen_model_with_outside_adapters_gets_it_and_a_failed_run_is_not_said_to_fit(start, tmp_path):
    result = start(
        *RUN, "ckpt=full", "ckpt.validate.fits=t4", "out=out", "--", "-c", FROZEN, "adapter", "fail"
    )
    assert result.out.split()[1:] == ["False", "True", "False"], result.err
    assert result.status == 1 and "it fits" not in result.err and summary(tmp_path)["fits"] is None


@pytest.mark.slow
@pytest.mark.parametrize(("script", "library"), [("trainer.py", "transformers"), ("fit.py", "lightning")])
def test_a_trainers_script_is_quiet_exact_and_predicted(start, tmp_path, script, library):
    pytest.importorskip(library)
    command = [SCRIPTS / script, *(["run"] if library == "transformers" else [])]
    result = start(*RUN, "ckpt=full", "ckpt.validate.fits=t4", "strict=true", "out=out", "--", *command)
    assert printed(result) == {"losses": printed(start(*command))["losses"], "calls": 2}
    figures = summary(tmp_path)
    assert figures["measured_peak_bytes"] == pytest.approx(figures["estimated_peak_bytes"], rel=0.05)
    assert (figures["status"], figures["card"], figures["fits"]) == ("completed", "t4", True)
    assert any(line.startswith("peak: estimated") for line in said(result))


@pytest.mark.slow
def test_trls_own_command_runs_with_one_line_and_no_warning(start, tmp_path):
    pytest.importorskip("trl")
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0, "a": 1, "b": 2}, unk_token="end"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(
        tmp_path / "m"
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    model.save_pretrained(tmp_path / "m")
    write(tmp_path / "data/train.jsonl", (json.dumps({"text": "a b " * 40}) + "\n") * 32)

    flags = "--model_name_or_path m --dataset_name data --use_cpu --bf16 false --max_steps 4 --output_dir o"
    result = start(*RUN, "ckpt=full", "strict=true", "out=out", "--", "-m", "trl.scripts.sft", *flags.split())
    assert result.status == 0 and result.err.count("own checkpointing") == 1, result.err
    figures = summary(tmp_path)
    assert figures["measured_peak_bytes"] == pytest.approx(figures["estimated_peak_bytes"], rel=0.05)


THROUGH_COPIES = """
import os, sys, torch
from torch import nn
model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU()) for _ in range(3)))
runs = []
model[0][0].register_forward_hook(lambda *_: runs.append(1))
if sys.argv[1] == "masters":
    optimizer = torch.optim.AdamW([nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach())])
    backward = torch.Tensor.backward
else:
    os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    import deepspeed, ckconf
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    zero = {"stage": int(sys.argv[1]), "reduce_bucket_size": 1000, "stage3_prefetch_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters())
    model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    optimizer, backward = model, model.backward
for _ in range(3):
    backward(model(torch.randn(4, 8)).sum())
    optimizer.step()
for root in () if sys.argv[1] == "masters" else (model, model.module):
    try:
        ckconf.estimate(root, ckconf.Step(torch.ones(4, 8), lambda model, x: model(x).sum()))
    except ckconf.CkconfError as error:
        assert str(error).startswith("no estimate follows DeepSpeed"), error
    else:
        sys.exit("it was estimated")
print(len(runs))
"""


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["masters", "3"])
def test_a_model_whose_optimizer_has_copies_of_its_weights_gets_the_policy(
    start, tmp_path, monkeypatch, stack
):
    if stack != "masters" and find_spec("deepspeed") is None:
        pytest.skip("needs deepspeed")
    for name, value in ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)
    script = write(tmp_path / "train.py", THROUGH_COPIES)
    result = start(*RUN, "ckpt=full", "ckpt.validate.budget=1GiB", "--", script, stack)
    assert result.status == 0 and "6" in result.out.splitlines(), result.err
    assert "no estimate follows" in result.err


LATECOMERS = """
import torch
from torch import nn
def network():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2, None, False)
def train(*pairs, rows=4):
    for model, optimizer in pairs:
        model(torch.randn(rows, 2, 8)).sum().backward()
        optimizer.step(), optimizer.zero_grad()
def trained(model):
    return model, torch.optim.SGD(model.parameters())
teacher, first = network().requires_grad_(False), trained(network())
train(first, first)
train(trained(nn.Linear(8, 8)))
second = trained(network())
train(first, second)
print("forward" in vars(second[0].layers[0]))
train(first, rows=2**16)
"""


@pytest.mark.slow
def test_later_optimizers_join_the_training_and_a_rule_must_match_in_some_model(start):
    result = start(*RUN, "ckpt=full", "ckpt.validate.budget=8MiB", "--", "-c", LATECOMERS)
    assert (result.status, result.out) == (1, "True\n") and "estimated peak" in said(result)[-1], result.err
    typo = start(*RUN, "ckpt=full", "ckpt.rules.typo.match.name=nothing", "--", "-c", LATECOMERS)
    assert typo.status == 2 and "'typo' matches no module" in typo.err


TUNED = """
import lightning, torch
from torch import nn
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    def training_step(self, batch):
        return self.net(batch).square().mean()
    test_step = training_step
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
def data(rows):
    return torch.utils.data.DataLoader(torch.randn(8).expand(8, rows, 8), batch_size=2)
trainer, task = lightning.Trainer(max_epochs=1, logger=False, accelerator="cpu"), Task()
lightning.pytorch.tuner.Tuner(trainer).lr_find(task, data(4), num_training=3, update_attr=False)
trainer.fit(task, data(4))
trainer.test(task, data(4))
trainer.test(task, data(2**16))
"""


@pytest.mark.slow
def test_lightnings_tuner_runs_and_a_test_is_held_to_the_limits(start):
    pytest.importorskip("lightning")
    result = start(*RUN, "ckpt=full", "ckpt.validate.budget=8MiB", "--", "-c", TUNED)
    assert result.status == 1 and "gradients off" in said(result)[-1], result.err
