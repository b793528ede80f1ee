"""Update rules, each written once for a Task and a Cohort."""
