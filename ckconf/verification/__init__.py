"""Runs real steps with and without a policy, and compares all that they change."""

from ckconf.verification.steps import Verification, verify

__all__ = ["Verification", "verify"]
