"""Pipeline stages and schedules, as plain data."""
