"""Flags that several commands share."""

import argparse


def add_type_arguments(parser: argparse.ArgumentParser) -> None:
    """Each is stored under the name of its field in `Options`."""
    add = parser.add_argument_group("tensor types").add_argument
    add("--pure", action="store_true", help="give every matrix the same type")
    add(
        "--tensor-type",
        dest="tensor_types",
        action="append",
        default=[],
        metavar="PATTERN=TYPE",
        help="the type of the tensors whose names match; may be repeated",
    )
    add("--output-tensor-type", metavar="TYPE", help="the type of the output head")
    add("--token-embedding-type", metavar="TYPE", help="the type of the token embedding")
    add("--recipe", metavar="FILE", help="a recipe file, or a GGUF whose types to copy")
    add("--imatrix", metavar="FILE", help="an importance matrix, in either of llama.cpp's forms")
