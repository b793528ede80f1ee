"""Our speed beside each rival's, on the same work, precision and device. docs/performance.md has the figures."""
