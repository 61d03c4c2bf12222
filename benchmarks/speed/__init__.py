"""Our side of the speed comparisons, and how both sides are timed."""
