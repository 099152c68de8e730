"""Checks that Hydra, which reads every verb's settings, can be imported."""

from importlib.metadata import PackageNotFoundError, requires, version

_PARSER = "antlr4-python3-runtime"


def hydra_fault() -> str | None:
    """Why Hydra cannot be used, and the way out. Other packages often bring another release of its parser."""
    try:
        import hydra.core.override_parser.overrides_parser  # noqa: F401
    except Exception as error:  # the parser raises a bare one
        cause = f"Hydra cannot be imported: {type(error).__name__}: {error}."
        try:
            found, wanted = version(_PARSER), [e for e in requires("hydra-core") or () if _PARSER in e]
        except PackageNotFoundError:
            return f"{cause} Run `pip install hydra-core`."
        needed = "".join(wanted[:1]).translate(str.maketrans("", "", " ()"))
        return (
            f'{cause} It needs {needed}, and {found} is installed. Run `pip install "{needed}"`. '
            "If another package needs this release, use `ckconf.apply` or a callback: they need no Hydra."
        )
    return None
