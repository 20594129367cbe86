# This machine's GCC. The library then needs this machine's glibc, or a newer one.
cc: gcc
