"""Call a bundle from Python. Nothing here imports the compiler, so a wheel can carry a copy."""
