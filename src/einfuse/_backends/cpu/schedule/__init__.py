"""The default schedule: an analytic choice of steps, from access patterns and the target alone."""
