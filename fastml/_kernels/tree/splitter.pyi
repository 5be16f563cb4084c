# This module exports only C functions, which splitter.pxd declares.
