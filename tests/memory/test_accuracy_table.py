"""The command behind the tables in docs/accuracy.md."""

import json
import sys

import pytest
import torch


@pytest.mark.slow
def test_it_measures_what_is_missing_and_reports_the_saved_errors(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    from benchmarks.estimate_accuracy import main

    chosen = "--models t5 --policies full --precisions fp32 --columns measured estimated"
    monkeypatch.setattr(sys, "argv", ["estimate_accuracy", "--output", str(tmp_path), *chosen.split()])
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    main()
    path = tmp_path / "estimate_cpu" / "t5.json"
    saved = json.loads(path.read_text())
    row = saved["full fp32"]
    assert row["estimated"] == pytest.approx(row["measured"], rel=0.005)

    row.update(measured=[100, 200], estimated=[99, 206])
    path.write_text(json.dumps(saved))
    main()
    assert "| t5 | 2 | 2.00% | +3.00% |" in capsys.readouterr().out
