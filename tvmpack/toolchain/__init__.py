"""C toolchains: the bundled one and users' own."""
