"""The compiler: the only importer of TVM. It runs in a worker process."""
