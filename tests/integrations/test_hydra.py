import subprocess
import sys

import hydra
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

import ckconf
from tests import zoo

CONFIG = """
defaults:
  - optional ckpt: null
  - _self_
depth: 4
width: ${depth}
"""
MLPS = "rules: {mlps: {match: {role: mlp}, select: {first: 2}}}"


@pytest.fixture
def conf(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/ckpt").mkdir(parents=True)
    (tmp_path / "conf/ckpt/mlps.yaml").write_text(MLPS)
    (tmp_path / "conf/grouped.yaml").write_text(CONFIG)
    (tmp_path / "app").mkdir()  # beside a folder `ckpt`, Hydra takes `ckpt=` for a choice from that group
    (tmp_path / "app/plain.yaml").write_text("ckpt: full\ndepth: 4\nwidth: ${depth}")
    (tmp_path / "app/inline.yaml").write_text("ckpt: {defaults: [mlps], rules: {mlps: {select: {last: 1}}}}")
    return tmp_path


@pytest.mark.parametrize(
    ("config", "overrides", "taken"),
    [
        ("app/plain", [], "layers.{0-3}"),
        ("app/plain", ["ckpt=mlps"], "layers.{0-1}.mlp"),
        ("app/plain", ["ckpt=conf/ckpt/mlps.yaml"], "layers.{0-1}.mlp"),
        ("conf/grouped", ["ckpt=mlps", "ckpt.rules.mlps.select.first=3"], "layers.{0-2}.mlp"),
        ("app/inline", [], "layers.3.mlp"),
    ],
)
def test_the_config_may_hold_a_name_a_path_or_a_policy_and_nothing_is_disturbed(
    conf, config, overrides, taken
):
    folder, config = config.split("/")
    with hydra.initialize_config_dir(str(conf / folder), version_base="1.3"):
        cfg = hydra.compose(config, overrides)
        OmegaConf.set_readonly(cfg, True)

        def state():
            return OmegaConf.to_yaml(cfg), GlobalHydra.instance().hydra, ConfigStore.instance().list("")

        before = state()
        handle = ckconf.apply(zoo.GPT(), cfg.ckpt)
        assert f"    {taken}\n" in str(handle)
        assert state() == before
        assert hydra.compose(config, overrides) == cfg


APPLICATION = """
import logging
import hydra
from hydra.core.hydra_config import HydraConfig
from torch import nn
import ckconf

@hydra.main(config_path="app", config_name="plain", version_base="1.3")
def main(cfg):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), cfg.depth)
    handle = ckconf.apply(model, cfg.ckpt)
    logging.getLogger("mine").info("job %s, width %s, %s", HydraConfig.get().job.num, cfg.width, handle)

main()
"""


@pytest.mark.slow
def test_a_users_sweep_keeps_its_jobs_and_logs(conf, tmp_path):
    (tmp_path / "main.py").write_text(APPLICATION)
    sweep = ["--multirun", "ckpt=full,every_other", "hydra.sweep.dir=runs", "hydra.job.chdir=true"]
    subprocess.run([sys.executable, "main.py", *sweep], check=True, timeout=300)
    for job, regions in enumerate([4, 2]):
        log = (tmp_path / f"runs/{job}/main.log").read_text()
        assert f"job {job}, width 4" in log
        assert f"{regions} regions" in log
