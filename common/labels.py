"""What the warehouse and training agree on about labels."""

# The name of `source.label` among the labels.
CLICK = "click"
# A label's value in a row that does not say.
UNKNOWN = -1
