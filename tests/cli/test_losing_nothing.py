"""What training keeps when it is terminated or its disk is full, and the files that it reads."""

import json
import os
import resource
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckconf import CkconfError
from ckconf.jobs.corpus import read_text
from ckconf.jobs.trainer import Trainer
from tests.cli.conftest import write
from tests.offload.test_disk import files_limited_to

SMALL = ("model.args.layers=1", "model.args.width=16", "data.seq_len=16", "ckpt=none")


def in_step(monkeypatch, number, action):
    step = Trainer.step

    def stepping(trainer):
        if trainer._steps_taken + 1 == number:
            action()
        return step(trainer)

    monkeypatch.setattr(Trainer, "step", stepping)


def test_sigterm_leaves_a_summary_and_the_weights_of_a_whole_step(train, monkeypatch):
    train(*SMALL, "train.steps=2", "train.save=weights.pt")
    earlier = Path("weights.pt").read_bytes()
    in_step(monkeypatch, 2, lambda: os.kill(os.getpid(), signal.SIGTERM))

    summary = train(*SMALL, "train.steps=9", "train.save=weights.pt", status=143)
    assert (summary["status"], len(summary["losses"])) == ("interrupted", 2)
    assert Path("weights.pt").read_bytes() == earlier and summary["weights"].endswith("weights-step2.pt")
    torch.testing.assert_close(torch.load(summary["weights"]), torch.load("weights.pt"), rtol=0, atol=0)

    summary = train(*SMALL, "train.steps=9", status=143)
    assert (summary["error"], len(summary["losses"])) == ("SIGTERM.", 1)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.parametrize("name", ["weights.pt", "weights.safetensors"])
def test_a_failed_write_names_its_cause_and_keeps_the_earlier_file(train, monkeypatch, name):
    pytest.importorskip("safetensors")
    from ckconf.jobs import saving

    earlier, real = write(f"models/{name}", "earlier"), saving._write

    def cramped(weights, file):
        with files_limited_to(10_000 if "models" in file.parts else resource.RLIM_INFINITY):
            real(weights, file)

    monkeypatch.setattr(saving, "_write", cramped)
    summary = train(*SMALL, "train.steps=1", f"train.save={earlier}", status=2)
    assert str(earlier) in summary["error"] and "File too large" in summary["error"]
    assert earlier.read_text() == "earlier" and os.listdir("models") == [name]
    assert "head.weight" in torch.load(summary["weights"])


@settings(max_examples=30)
@given(
    texts=st.lists(st.text('aé \n\r"\\\u2028\U0001f600'), min_size=1, max_size=4),
    options=st.fixed_dictionaries({"ensure_ascii": st.booleans(), "indent": st.sampled_from([None, 2])}),
    between=st.sampled_from(["\n", "\r\n", "\n\n", None]),
)
def test_records_give_their_text_however_they_are_laid_out(tmp_path_factory, texts, options, between):
    records = [{"id": number, "text": text} for number, text in enumerate(texts)]
    lines = [json.dumps(record, **options) for record in records]
    file = tmp_path_factory.getbasetemp() / "records.JSONL"
    file.write_bytes((between.join(lines) if between else json.dumps(records, **options)).encode("utf-8-sig"))
    assert read_text(str(file), "text") == "\n\n".join(texts)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ('{"id": "7", "content": "a long text"}', "no field 'text'; it has id, content.*data.field=content"),
        ('{"messages": []}', "ckconf run"),
        ('{"text": null}', "'text' is 'null'"),
        ('"words"', "where a record"),
        ('{"text": "cut off', "not JSON"),
    ],
)
def test_a_faulty_record_is_named_by_its_line(tmp_path, second, cause):
    with pytest.raises(CkconfError, match=f"a.jsonl:2: .*{cause}"):
        read_text(str(write(tmp_path / "a.jsonl", f'{{"text": "a"}}\n{second}')), "text")


def test_json_lines_train_as_their_text_does(train):
    write("a.jsonl", '{"body": "first record"}\n{"body": "second record"}\n')
    write("a.txt", "first record\n\nsecond record")
    found = train(*SMALL, "data.path=a.jsonl", "data.field=body")["losses"]
    assert found == train(*SMALL, "data.path=a.txt")["losses"]
