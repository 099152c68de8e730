"""The errors and the warning that ckconf raises."""


class CkconfError(Exception):
    """The base of every error of ckconf's."""


class PolicyError(CkconfError):
    """A policy is malformed, or does not fit the model."""


class BudgetError(CkconfError):
    """A `validate` key is not met, or no plan fits the budget."""


class RecomputeError(CkconfError):
    """A region cannot be recomputed exactly. `region` is its path, where that is known."""

    def __init__(self, message: str, *, region: str | None = None) -> None:
        super().__init__(message)
        self.region = region


class CkconfWarning(UserWarning):
    """Training is right, but some part of a policy does less than it says."""
