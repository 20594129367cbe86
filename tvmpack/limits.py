"""How large a recipe or a model may be. docs/security.md lists these."""

RECIPE_BYTES = 1 << 20
# These three count an alias each time that it is used.
RECIPE_VALUES = 200_000
RECIPE_CHARACTERS = 8 << 20
RECIPE_DEPTH = 32
TARGETS = 256
ENTRIES = 4096
# File systems allow 255, and a folder's name gets a prefix while it is written.
FILE_NAME_BYTES = 200
