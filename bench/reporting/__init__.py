"""Figures, HTML and W&B. It reads stored results and never trains."""
