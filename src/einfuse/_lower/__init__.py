"""Lowering: from a scheduled loop nest to the loop IR."""
