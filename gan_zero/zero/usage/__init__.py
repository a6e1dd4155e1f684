"""Measuring one rank's memory."""
