"""Runs compiled code: one arena, one thread pool, one native call a run. It knows neither IR."""
