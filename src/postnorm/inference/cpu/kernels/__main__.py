"""Compile the entry points into one object file, and write it to stdout. library.compile_kernels runs this."""

from . import network, products
from .linker import link_entry_points, write_object_file

if __name__ == "__main__":
    write_object_file(link_entry_points([network.encode_sources, network.decode_step, products.serve_products]))
