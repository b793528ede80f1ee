"""The paper's predictors and bounds, and problems on which they are exact."""
