# The names that `__init__.py` finds on first use, for type checkers. Python never runs these imports.

from typing import Any

from fedveil.errors import FedveilError as FedveilError
from fedveil.job.guarantee import Guarantee as Guarantee
from fedveil.job.guarantee import JobGuarantee as JobGuarantee
from fedveil.models.loading import load_model as load_model
from fedveil.plugin.estimate import Estimate as Estimate

# A task's names. For their types, import them from the task's own module.
def __getattr__(name: str) -> Any: ...
