description: A distribution's cross GCC, such as Debian's gcc-aarch64-linux-gnu
cc: "{triple}-gcc"
