import sys
import textwrap
from pathlib import Path

import pytest

from ckconf import PolicyError, load_policy


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write():
    def write_file(name, text):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return path

    return write_file


@pytest.fixture
def load(write):
    return lambda text: load_policy(write("team.yaml", text))


@pytest.fixture
def refusal(load):
    def message(text):
        with pytest.raises(PolicyError) as caught:
            load(text)
        return str(caught.value)

    return message


@pytest.fixture
def install_pack(write, tmp_path, monkeypatch):
    """Lays a pack out as pip would. Importing it raises."""
    (tmp_path / "site").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *sys.path])

    def install(pack, policies, target=None):
        package = f"{pack}_pack"
        write(f"site/{package}/__init__.py", "raise SystemExit('the pack was imported')")
        for name, text in policies.items():
            write(f"site/{package}/policies/{name}.yaml", text)
        info = f"site/{package}-1.2.dist-info"
        write(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
        write(f"{info}/entry_points.txt", f"[ckconf.policies]\n{pack} = {target or package + '.policies'}\n")

    return install
