"""The kernels of decision trees."""
