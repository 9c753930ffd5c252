"""Runs, checks and times the contenders."""
