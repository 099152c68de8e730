"""The JSON Schema for editors. `python -m ckconf.policy.json_schema` rewrites the shipped copy."""

import json
from pathlib import Path

from ckconf.policy.layer import FILE

SCHEMA_FILE = Path(__file__).with_name("policy.schema.json")


def json_schema_text() -> str:
    # Draft 7 is the newest that the YAML language server reads in full.
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "ckconf policy"}
    return json.dumps(header | FILE.json_schema(), indent=2) + "\n"


if __name__ == "__main__":
    SCHEMA_FILE.write_text(json_schema_text())
