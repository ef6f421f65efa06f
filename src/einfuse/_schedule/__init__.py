"""Schedules: replayable steps, and the one loop nest that they build."""
