# This machine's Clang. The library then needs this machine's glibc, or a newer one.
cc: clang
