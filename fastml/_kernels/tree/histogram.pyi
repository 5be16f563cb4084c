# This module exports only C functions, which histogram.pxd declares.
