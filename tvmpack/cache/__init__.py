"""The cache of whole bundles and of single kernels. Importing it brings in nothing else."""

# The folder inside the cache, whose name is the version of all its formats.
LAYOUT = "v1"
# It starts the key of what is cached with the kernels, but is not one.
ASIDE = "aside "
