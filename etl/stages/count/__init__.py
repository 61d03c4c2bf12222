"""The count stage: each day's impressions and clicks by value, into the `counts` table.

`stage.py` decides which features of which days are due, `tasks.py` counts them, and `files.py` lays them out.
`labels.py` totals the further labels.
"""

from clickcross.etl.stages.count.features import CountedFeature, counted_features
from clickcross.etl.stages.count.stage import CountStage

__all__ = ["CountStage", "CountedFeature", "counted_features"]
