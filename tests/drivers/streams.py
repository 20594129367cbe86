"""Call an entry on another stream than its handle's, which only the C API offers."""

from ctypes import c_char_p, c_int32, c_void_p

from tvmpack.loader import dlpack


def enqueue(library, name, tensors, stream):
    borrowed = [dlpack.borrow(tensor, False) for tensor in tensors]
    pointers = (c_void_p * len(tensors))(*(address for address, _ in borrowed))
    api = library._api
    function = api.function("enqueue", c_int32, c_void_p, c_char_p, c_void_p, c_int32, c_void_p)
    api.check(function(library._handle, name.encode(), pointers, len(tensors), stream))
