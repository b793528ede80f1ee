"""The paper's predictors, its upper bounds and its lower bound. docs/theory.md maps them to the paper."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bench.theory.adversary import Replay, replay
    from bench.theory.bounds import (
        Constants,
        adagrad_bound,
        adagrad_bound_terms,
        adagrad_step_size,
        descent_budget,
        log_h,
        sgd_bound,
        sgd_l1_bound,
        sgd_step_size,
        sgd_tuned_bound,
    )
    from bench.theory.hard_function import HardFunction
    from bench.theory.predictors import adagrad_terms, c1, c2, density, peak_density, predicted_ratio, r1, r2, regime
    from bench.theory.queries import query_bound

__all__ = [
    "Constants",
    "HardFunction",
    "Replay",
    "adagrad_bound",
    "adagrad_bound_terms",
    "adagrad_step_size",
    "adagrad_terms",
    "c1",
    "c2",
    "density",
    "descent_budget",
    "log_h",
    "peak_density",
    "predicted_ratio",
    "query_bound",
    "r1",
    "r2",
    "regime",
    "replay",
    "sgd_bound",
    "sgd_l1_bound",
    "sgd_step_size",
    "sgd_tuned_bound",
]


def __getattr__(name: str) -> Any:
    """Most of these bring in torch, which a command that only checks its arguments must not wait for."""
    if name not in __all__:
        raise AttributeError(name)
    modules = (import_module(f"{__name__}.{module}") for module in ("queries", "predictors", "bounds", "adversary"))
    return next(getattr(module, name) for module in modules if hasattr(module, name))
