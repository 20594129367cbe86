description: The Buildroot SDK, or output/host folder, in $BUILDROOT_SDK
# This is a wrapper, which adds the sysroot and the flags of the board.
cc: ["${BUILDROOT_SDK}/bin/{arch}-linux-gcc"]
