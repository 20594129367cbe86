description: Clang and LLD, with a sysroot or a cross GCC's libraries
cc: [clang, "--target={triple}"]
ldflags: [-fuse-ld=lld]
