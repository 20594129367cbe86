description: The Android NDK in $ANDROID_NDK_HOME
# {triple} ends in the API level: 24, unless the target has one, as in aarch64-linux-android29.
cc:
  - ${ANDROID_NDK_HOME}/toolchains/llvm/prebuilt/linux-x86_64/bin/clang
  - --target={triple}
