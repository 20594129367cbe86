description: This machine's Clang
cc: clang
