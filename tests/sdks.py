"""Folders laid out as vendors' SDKs are, around Debian's cross compilers."""

from support import require_program

# Like Poky's own, it refuses LD_LIBRARY_PATH, and does not quote the sysroot inside CC.
POKY_SCRIPT = """
if [ -n "${LD_LIBRARY_PATH:-}" ]; then
    echo "Your environment is misconfigured, you probably need to 'unset LD_LIBRARY_PATH'"
    return 1
fi
export SDKTARGETSYSROOT="@sdk@/sysroots/cortexa57-poky-linux"
export OECORE_NATIVE_SYSROOT="@sdk@/sysroots/x86_64-pokysdk-linux"
export PATH="$OECORE_NATIVE_SYSROOT/usr/bin/aarch64-poky-linux:$PATH"
flags="-mcpu=cortex-a57 -march=armv8-a+crc -fstack-protector-strong -O2 -D_FORTIFY_SOURCE=2"
flags="$flags -Wformat -Wformat-security -Werror=format-security --sysroot=$SDKTARGETSYSROOT"
export CC="aarch64-poky-linux-gcc $flags"
export CXX="aarch64-poky-linux-g++ $flags"
export CFLAGS=" -O2 -pipe -g -feliminate-unused-debug-types "
export LDFLAGS="-Wl,-O1 -Wl,--hash-style=gnu -Wl,--as-needed -Wl,-z,relro,-z,now"
export CPPFLAGS=""
echo "SDK environment now set up"
"""


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def sysroot(folder, triple):
    """Debian's linker scripts name /usr/<triple>/lib, which a linker looks for in the sysroot."""
    (folder / "usr").mkdir(parents=True)
    (folder / "usr" / triple).symlink_to(f"/usr/{triple}")
    (folder / "usr/include").symlink_to(f"/usr/{triple}/include")
    (folder / "lib").symlink_to(f"/usr/{triple}/lib")
    return folder


def poky(folder):
    gcc = require_program("aarch64-linux-gnu-gcc")
    root = sysroot(folder / "sysroots/cortexa57-poky-linux", "aarch64-linux-gnu")
    tools = folder / "sysroots/x86_64-pokysdk-linux/usr/bin/aarch64-poky-linux"
    # Poky's compiler has no default sysroot, and so fails without the one in CC.
    guard = f'case "$*" in *"--sysroot={root}"*) ;; *) echo no sysroot; exit 1;; esac'
    script(tools / "aarch64-poky-linux-gcc", f'{guard}\nexec {gcc} "$@"')
    setup = folder / "environment-setup-cortexa57-poky-linux"
    setup.write_text(POKY_SCRIPT.replace("@sdk@", str(folder)))
    return folder


def buildroot(folder):
    gcc = require_program("arm-linux-gnueabihf-gcc")
    root = sysroot(folder / "arm-buildroot-linux-gnueabihf/sysroot", "arm-linux-gnueabihf")
    script(folder / "bin/toolchain-wrapper", f'exec {gcc} --sysroot "{root}" "$@"')
    for name in ("arm-linux-gcc", "arm-buildroot-linux-gnueabihf-gcc"):
        (folder / "bin" / name).symlink_to("toolchain-wrapper")
    return folder


def ndk(folder):
    """Debian has no Bionic, so this Clang takes Android's target, and links with glibc instead."""
    clang = require_program("clang")
    require_program("ld.lld"), require_program("aarch64-linux-gnu-gcc")
    script(
        folder / "toolchains/llvm/prebuilt/linux-x86_64/bin/clang",
        '[ "$1" = --target=aarch64-linux-android29 ] || { echo "bad target $1"; exit 1; }\nshift\n'
        'case " $* " in *" -lpthread "*) echo "there is no libpthread"; exit 1;; esac\n'
        f"exec {clang} --target=aarch64-linux-gnu -fuse-ld=lld -Qunused-arguments "
        '-D__BIONIC__ "$@"',
    )
    return folder
