"""Networks that fit themselves to a `Spec`. Data of the wrong kind raises ValueError."""
