max_gb: 4.0  # data that would need more memory than this is refused before it is loaded
