description: This machine's GCC
cc: gcc
