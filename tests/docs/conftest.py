from tests.cli.conftest import ckconf  # noqa: F401
