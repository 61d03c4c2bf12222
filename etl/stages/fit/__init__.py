"""The fit stage: merges the window's counts into an encoding, which it stores in the `vocabulary` table.

`stage.py` decides what is to be fitted and what is kept, and `vocabularies.py` has the tasks that fit.
"""

from clickcross.etl.stages.fit.stage import (
    FitPlan,
    FittedEncoding,
    apply_fit,
    current_encoding,
    fit,
    plan_fit,
)

__all__ = ["FitPlan", "FittedEncoding", "apply_fit", "current_encoding", "fit", "plan_fit"]
