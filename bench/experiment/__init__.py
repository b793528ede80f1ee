"""Studies: conditions, tuning, comparison, the verdict, and launching."""
