# Plays the vendor, who ships libImp.so for each machine.
TRIPLES := $(shell uname -m)-linux-gnu aarch64-linux-gnu riscv64-linux-gnu

all: $(TRIPLES:%=dist/vendor/%/libImp.so)

dist/vendor/%/libImp.so: vendor/imp.c vendor/imp.h
	mkdir -p $(@D)
	$*-gcc -O3 -shared -fPIC -Wl,-soname,libImp.so $< -o $@
