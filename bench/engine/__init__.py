"""Training: one Task, or a Cohort of them that advance together."""
